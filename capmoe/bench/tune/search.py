"""Times a short list of tiles for each matmul kernel, and saves the winners."""

import functools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from statistics import geometric_mean
from typing import Any

import torch
import triton

from capmoe.bench import dry_run, timing
from capmoe.bench.layer.cases import TOLERANCE, Settings, relative_error
from capmoe.bench.shapes import Shape
from capmoe.bench.tune.candidates import candidates
from capmoe.bench.tune.stages import FORWARD_STAGES, Stages
from capmoe.core.files import write_atomically
from capmoe.kernels import tiles
from capmoe.kernels.device import current_gpu
from capmoe.kernels.tiles import files
from capmoe.kernels.tiles.matmul import MatmulTiles, Problem, Tile

# A challenger must win by more than the noise.
MARGIN = 0.99
# A spill this small is usually outside the main loop, and can be worth a larger tile.
MOST_SPILLED_BYTES = 256
MOST_WORKERS = 16
DECODING_REPEATS = 10
Screened = dict[Tile, Future[str | None] | None]  # each with why it is not worth timing, if so
_launches: list[dry_run.Compiled] = []


def objection(kernel: dry_run.Compiled) -> str | None:
    """Why a compiled candidate is not worth timing."""
    if not kernel.fits:
        return f"needs {kernel.shared_bytes} bytes of shared memory"
    if kernel.racing_writes:
        return "writes registers that a wgmma may be reading"
    if kernel.spilled_bytes > MOST_SPILLED_BYTES:
        return f"spills {kernel.spilled_bytes} bytes"
    return None


def _start_worker(arch: int, shared_limit: int) -> None:
    global _launches
    _launches = dry_run.compile_only(arch, shared_limit)


def _compile(shape: Shape, dtype: torch.dtype, stage: str, tile: Tile) -> str | None:
    """Compiles a candidate into Triton's disk cache, and returns the objection to it."""
    try:
        stages = Stages(shape, torch.device("cpu"), dtype, fill=False)
        stages.run(stage, tile._replace(grouped_mm=False))
    except (RuntimeError, triton.TritonError) as error:
        return f"does not compile: {str(error).strip().splitlines()[-1][:100]}"
    return objection(_launches.pop())


def _by_problem(shapes: Sequence[Shape], dtype: torch.dtype) -> dict[Problem, list[Shape]]:
    """Shapes that would share an entry in the file, such as decoding steps, are tuned together."""
    groups: dict[Problem, list[Shape]] = {}
    for shape in dict.fromkeys(shapes):
        problem = Stages(shape, torch.device("meta"), dtype, fill=False).problem
        groups.setdefault(problem, []).append(shape)
    return groups


def _screen(
    pool: ProcessPoolExecutor | None, problem: Problem, shapes: list[Shape], dtype: torch.dtype
) -> dict[str, Screened]:
    """The candidates of each stage that these shapes run, the default first."""
    largest = max(shapes)
    return {
        stage: {
            tile: pool.submit(_compile, largest, dtype, stage, tile) if pool else None
            for tile in candidates(problem, stage)
        }
        for stage in (FORWARD_STAGES if largest.decoding else MatmulTiles._fields)
    }


def _require_same_results(stages: Stages, stage: str, tried: list[Tile]) -> None:
    uneven = stages.uneven()
    expected = uneven.results(stage, tried[0])
    for tile in tried[1:]:
        errors = map(relative_error, uneven.results(stage, tile), expected)
        if not all(error <= TOLERANCE[stages.x.dtype] for error in errors):
            raise RuntimeError(f"{stage} gives different results with {tile} and {tried[0]}")


def _why_no_graph(call: timing.Call) -> str | None:
    """`grouped_mm` is torch's, and another version of it may sync with the host."""
    try:
        call()
        timing.graphed(call)
    except RuntimeError as error:
        return f"cannot run in a CUDA graph: {str(error).splitlines()[0][:100]}"
    return None


def _milliseconds(
    stages: Stages, stage: str, tried: list[Tile], settings: Settings
) -> dict[Tile, float]:
    repeats = DECODING_REPEATS if stages.shape.decoding and settings.device.type == "cuda" else 1
    calls: dict[Tile, timing.Call] = {}
    for tile in tried:
        call = functools.partial(stages.run, stage, tile)
        call()
        calls[tile] = timing.graphed(call, repeats) if repeats > 1 else call
    times = timing.interleaved(calls, settings.rounds, settings.device)
    return {tile: time.median_ms / repeats for tile, time in times.items()}


def _time_stage(
    operands: list[Stages], stage: str, screened: Screened, settings: Settings
) -> list[dict[str, Any]]:
    """A row for each candidate, the default first. Its time is the geometric mean over shapes."""
    default, *others = screened
    reasons = {tile: future.result() for tile in others if (future := screened[tile])}
    for tile in others:
        if tile.grouped_mm and settings.device.type == "cuda":
            reasons[tile] = _why_no_graph(functools.partial(operands[0].run, stage, tile))
    rejected = {tile: reason for tile, reason in reasons.items() if reason}
    tried = [default, *(tile for tile in others if tile not in rejected)]
    times = []
    for stages in operands:
        _require_same_results(stages, stage, tried)
        times.append(_milliseconds(stages, stage, tried, settings))
    return [
        *({"tile": tile, "median_ms": geometric_mean(ms[tile] for ms in times)} for tile in tried),
        *({"tile": tile, "rejected": reason} for tile, reason in rejected.items()),
    ]


def _winner(rows: list[dict[str, Any]]) -> Tile:
    best = min((row for row in rows if "median_ms" in row), key=lambda row: row["median_ms"])
    return best["tile"] if best["median_ms"] < MARGIN * rows[0]["median_ms"] else rows[0]["tile"]


def _save(problem: Problem, winners: dict[str, Tile]) -> MatmulTiles:
    """Stages that were not timed keep the tiles that they have."""
    path = files.user_file()
    files.read.cache_clear()
    tiles.matmul_tiles.cache_clear()
    entry = tiles.matmul_tiles(problem)._replace(**winners)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, files.dumps(files.read(path) | {problem: entry}).encode())
    files.read.cache_clear()
    tiles.matmul_tiles.cache_clear()
    return entry


def _compilers() -> ProcessPoolExecutor:
    """Compiling takes far longer than timing, so other processes do it, side by side."""
    return ProcessPoolExecutor(
        min(os.cpu_count() or 1, MOST_WORKERS),
        multiprocessing.get_context("spawn"),
        _start_worker,
        (current_gpu().arch, dry_run.shared_limit(torch.cuda.current_device())),
    )


def tune(shapes: Sequence[Shape], settings: Settings) -> Iterator[dict[str, Any]]:
    """Yields the measurements for each entry of the file, having saved its winners."""
    if settings.device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError("--tune times Triton kernels, so it needs a CUDA GPU; torch finds none")
    files.read(files.user_file())  # a file that cannot be read is refused now, not overwritten
    groups = _by_problem(shapes, settings.dtype)
    pool = _compilers() if settings.device.type == "cuda" else None
    try:
        screens = {key: _screen(pool, key, group, settings.dtype) for key, group in groups.items()}
        for problem, group in groups.items():
            operands = [Stages(shape, settings.device, settings.dtype, True) for shape in group]
            rows = {
                stage: _time_stage(operands, stage, screened, settings)
                for stage, screened in screens[problem].items()
            }
            del operands
            entry = _save(problem, {stage: _winner(found) for stage, found in rows.items()})
            yield {
                "shape": max(group)._asdict(),
                "tokens": [shape.tokens for shape in group],
                "winners": entry._asdict(),
                "candidates": rows,
            }
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
