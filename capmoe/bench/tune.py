"""Times a short list of tiles for each matmul kernel, and saves the winners."""

import functools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from capmoe.bench import dry_run, timing
from capmoe.bench.candidates import candidates
from capmoe.bench.cases import TOLERANCE, Settings, relative_error
from capmoe.bench.shapes import Shape
from capmoe.bench.stages import Stages
from capmoe.kernels import tiles, tuned
from capmoe.kernels.device import current_gpu
from capmoe.kernels.tiling import MatmulTiles, Tile
from capmoe.sweep.store import write_atomically

# A challenger must win by more than the noise.
MARGIN = 0.99
MOST_WORKERS = 16
_launches: list[dry_run.Compiled] = []


def _start_worker(arch: int, shared_limit: int) -> None:
    global _launches
    _launches = dry_run.compile_only(arch, shared_limit)


def _unfit(shape: Shape, dtype: torch.dtype, stage: str, tile: Tile) -> str | None:
    """Compiles a candidate into Triton's disk cache, and says why it is not worth timing."""
    try:
        Stages(shape, torch.device("cpu"), dtype, fill=False).run(stage, tile)
    except (RuntimeError, triton.TritonError) as error:
        return f"does not compile: {str(error).strip().splitlines()[-1][:100]}"
    compiled = _launches.pop()
    if not compiled.fits:
        return f"needs {compiled.shared_bytes} bytes of shared memory"
    return f"spills {compiled.spilled_bytes} bytes" if compiled.spilled_bytes else None


def _screen(
    pool: ProcessPoolExecutor | None, shape: Shape, dtype: torch.dtype
) -> dict[str, dict[Tile, Any]]:
    """Each stage's candidates, the default first, with a future of `_unfit` if there is a pool."""
    problem = Stages(shape, torch.device("meta"), dtype, fill=False).problem
    return {
        stage: {
            tile: pool and pool.submit(_unfit, shape, dtype, stage, tile)
            for tile in candidates(problem, stage)
        }
        for stage in MatmulTiles._fields
    }


def _comparable(outputs: list[Tensor]) -> list[Tensor]:
    """The parts of the gates' gradient, the only fp32 output, depend on the tile; their sum not."""
    return [*outputs[:2], *(parts.sum(1) for parts in outputs[2:])]


def _time_stage(
    stages: Stages, stage: str, screened: dict[Tile, Any], shape: Shape, settings: Settings
) -> list[dict[str, Any]]:
    default = next(iter(screened))
    expected = _comparable(stages.run(stage, default))
    calls: dict[Tile, timing.Call] = {}
    rejected = {}
    repeats = 10 if shape.decoding and settings.device.type == "cuda" else 1
    for tile, future in screened.items():
        if tile != default and future and future.result():
            rejected[tile] = future.result()
            continue
        call = functools.partial(stages.run, stage, tile)
        errors = map(relative_error, _comparable(call()), expected)
        if not all(error <= TOLERANCE[settings.dtype] for error in errors):
            raise RuntimeError(f"{stage} gives different results with {tile} and {default}")
        calls[tile] = timing.graphed(call, repeats) if repeats > 1 else call
    times = timing.interleaved(calls, settings.rounds, settings.device)
    return [
        *({"tile": tile, "median_ms": time.median_ms / repeats} for tile, time in times.items()),
        *({"tile": tile, "rejected": reason} for tile, reason in rejected.items()),
    ]


def _winner(rows: list[dict[str, Any]]) -> Tile:
    best = min((row for row in rows if "median_ms" in row), key=lambda row: row["median_ms"])
    return best["tile"] if best["median_ms"] < MARGIN * rows[0]["median_ms"] else rows[0]["tile"]


def tune(shapes: Sequence[Shape], settings: Settings) -> Iterator[dict[str, Any]]:
    """Yields each shape's measurements, having saved its winners."""
    if settings.device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError("--tune times Triton kernels, so it needs a CUDA GPU; torch finds none")
    path = tuned.user_file()
    tuned.read(path)  # a file that cannot be read is refused now, not overwritten later
    pool = None
    if settings.device.type == "cuda":
        # Compiling takes far longer than timing, so other processes do it, side by side.
        limit = dry_run.shared_limit(torch.cuda.current_device())
        pool = ProcessPoolExecutor(
            min(os.cpu_count() or 1, MOST_WORKERS),
            multiprocessing.get_context("spawn"),
            _start_worker,
            (current_gpu().arch, limit),
        )
    try:
        for shape, screened in [(shape, _screen(pool, shape, settings.dtype)) for shape in shapes]:
            stages = Stages(shape, settings.device, settings.dtype, fill=True)
            rows = {
                stage: _time_stage(stages, stage, screened[stage], shape, settings)
                for stage in screened
            }
            winners = MatmulTiles(**{stage: _winner(found) for stage, found in rows.items()})
            tuned.read.cache_clear()
            path.parent.mkdir(parents=True, exist_ok=True)
            table = tuned.read(path) | {stages.problem: winners}
            write_atomically(path, tuned.dumps(table).encode())
            tuned.read.cache_clear()
            tiles.matmul_tiles.cache_clear()
            del stages
            yield {"shape": shape._asdict(), "winners": winners._asdict(), "candidates": rows}
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
