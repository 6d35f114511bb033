"""Times a short list of tiles for each matmul kernel, and saves the winners."""

import functools
import math
import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

import torch
import triton

from capmoe.bench import dry_run, timing
from capmoe.bench.isolation import Lost, each_alone
from capmoe.bench.layer.cases import TOLERANCE, Row, Settings, relative_error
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
COMPILE_SECONDS = 120


def objection(kernel: dry_run.Compiled) -> str | None:
    """Why a compiled candidate is not worth timing."""
    if not kernel.fits:
        return f"needs {kernel.shared_bytes} bytes of shared memory"
    if kernel.racing_writes:
        return "writes registers that a wgmma may be reading"
    if kernel.spilled_bytes > MOST_SPILLED_BYTES:
        return f"spills {kernel.spilled_bytes} bytes"
    return None


def _compile(
    gpu: tuple[int, int], shape: Shape, dtype: torch.dtype, stage: str, tile: Tile
) -> str | None:
    """Compiles a candidate into Triton's disk cache, and returns the objection to it."""
    launches = dry_run.compile_only(*gpu)
    try:
        stages = Stages(shape, torch.device("cpu"), dtype, fill=False)
        stages.run(stage, tile._replace(grouped_mm=False))
    except (RuntimeError, triton.TritonError) as error:
        return f"does not compile: {str(error).strip().splitlines()[-1][:100]}"
    return objection(launches.pop())


def _by_problem(shapes: Sequence[Shape], dtype: torch.dtype) -> dict[Problem, list[Shape]]:
    """Shapes that would share an entry in the file, such as decoding steps, are tuned together."""
    groups: dict[Problem, list[Shape]] = {}
    for shape in dict.fromkeys(shapes):
        problem = Stages(shape, torch.device("meta"), dtype, fill=False).problem
        groups.setdefault(problem, []).append(shape)
    return groups


def _compiled(
    tried: list[tuple[str, Tile]], shape: Shape, settings: Settings
) -> Iterable[str | Lost | None]:
    """Compiling takes far longer than timing, so other processes do it, side by side."""
    if settings.device.type != "cuda":
        return [None] * len(tried)
    gpu = current_gpu().arch, dry_run.shared_limit(torch.cuda.current_device())
    calls = [functools.partial(_compile, gpu, shape, settings.dtype, *each) for each in tried]
    multiprocessing.set_forkserver_preload([__name__])
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    return each_alone(calls, COMPILE_SECONDS, workers, "forkserver")


def _screen(problem: Problem, shape: Shape, settings: Settings) -> dict[str, list[Row]]:
    """A row for each candidate of each stage that the shape runs, the default first."""
    stages = FORWARD_STAGES if shape.decoding else MatmulTiles._fields
    tried = [(stage, tile) for stage in stages for tile in candidates(problem, stage)]
    rows: dict[str, list[Row]] = {stage: [] for stage in stages}
    for (stage, tile), found in zip(tried, _compiled(tried, shape, settings), strict=True):
        if isinstance(found, Lost):
            rows[stage].append({"tile": tile, "failed": f"its compiler {found.reason}"})
        else:
            rows[stage].append({"tile": tile} | ({"rejected": found} if found else {}))
    return rows


def _usable(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not row.keys() & {"rejected", "failed"}]


def _mark_wrong_results(stages: Stages, stage: str, rows: list[Row]) -> None:
    uneven = stages.uneven()
    expected = uneven.expected(stage)
    for row in _usable(rows):
        try:
            errors = list(map(relative_error, uneven.results(stage, row["tile"]), expected))
        except (RuntimeError, triton.TritonError) as error:
            row["failed"] = f"raises {error!r}"[:200]
            continue
        if wrong := [error for error in errors if not error <= TOLERANCE[stages.x.dtype]]:
            row["failed"] = f"gives wrong results, off by {wrong[0]:.2g}"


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


def _time_stage(operands: list[Stages], stage: str, rows: list[Row], settings: Settings) -> None:
    """Gives each row that is right its time, the geometric mean over shapes."""
    for row in _usable(rows):
        if row["tile"].grouped_mm and settings.device.type == "cuda":
            reason = _why_no_graph(functools.partial(operands[0].run, stage, row["tile"]))
            row |= {"rejected": reason} if reason else {}
    for stages in operands:
        _mark_wrong_results(stages, stage, rows)
    tried = [row["tile"] for row in _usable(rows)]
    times = [_milliseconds(stages, stage, tried, settings) for stages in operands]
    for row in _usable(rows):
        row["median_ms"] = geometric_mean(ms[row["tile"]] for ms in times)


def _winner(rows: list[Row]) -> Tile:
    """The default, which is first, unless it was not timed or is clearly beaten."""
    default, best = rows[0], min(_usable(rows), key=lambda row: row["median_ms"])
    beaten = best["median_ms"] < MARGIN * default.get("median_ms", math.inf)
    return best["tile"] if beaten else default["tile"]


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


def tune(shapes: Sequence[Shape], settings: Settings) -> Iterator[dict[str, Any]]:
    """Yields the measurements for each entry of the file, having saved its winners."""
    if settings.device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError("--tune times Triton kernels, so it needs a CUDA GPU; torch finds none")
    if files.wants_portable():
        raise ValueError(f"--tune saves to CAPMOE_TILES, so that cannot be {files.PORTABLE!r}")
    files.read(files.user_file())  # a file that cannot be read is refused now, not overwritten
    for problem, group in _by_problem(shapes, settings.dtype).items():
        found = _screen(problem, max(group), settings)
        operands = [Stages(shape, settings.device, settings.dtype, True) for shape in group]
        for stage, rows in found.items():
            _time_stage(operands, stage, rows, settings)
        del operands
        winners = {stage: _winner(rows) for stage, rows in found.items() if _usable(rows)}
        yield {
            "shape": max(group)._asdict(),
            "tokens": [shape.tokens for shape in group],
            "winners": _save(problem, winners)._asdict(),
            "candidates": found,
        }
