"""`capmoe bench --tune`: time candidate tiles for each matmul kernel, and save the winners."""

import functools
import math
import multiprocessing
import os
from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import NotRequired, TypedDict

import torch
import triton

from capmoe.bench import dry_run, timing
from capmoe.bench.agreement import BENCH_TOLERANCE, relative_error
from capmoe.bench.dry_run import SHARED_BYTES
from capmoe.bench.isolation import Failure, run_isolated
from capmoe.bench.report import Report, print_table
from capmoe.bench.shapes import Settings, Shape
from capmoe.bench.stages import FORWARD_STAGES, Stages
from capmoe.core.files import write_atomically
from capmoe.kernels import tiles
from capmoe.kernels.device import current_gpu
from capmoe.kernels.tiles import default_tiles, files, shrink_to, tma
from capmoe.kernels.tiles.matmul import MOST_ROWS, MatmulTiles, Problem, Tile

# A candidate replaces the default only if it takes less than this share of the default's time.
MARGIN = 0.99
# A spill this small is usually outside the main loop, and can be worth a larger tile.
MAX_SPILLED_BYTES = 256
MAX_WORKERS = 16
DECODING_REPEATS = 10
COMPILE_SECONDS = 120
# Hopper and data-centre Blackwell have 227 kB of shared memory, which the TMA tiles need.
HAS_227_KB = range(90, 120)
# These stages have no activation to fuse.
PLAIN_STAGES = ("down", "input_grad", "up_grad", "down_grad")

_ROWS_TMA = [
    tma(128, 256, 64, 8, 3, 1, 1),
    tma(128, 256, 64, 8, 4, 2, 1),
    tma(128, 256, 64, 8, 4, 4, 1),
    tma(128, 256, 64, 8, 3, 2, 1),
    tma(128, 256, 64, 8, 4, 2, 0),
    tma(256, 128, 64, 8, 4, 2, 1),
    tma(256, 128, 64, 8, 3, 1, 1),
    tma(128, 128, 64, 4, 3, 1, 0),
    tma(128, 128, 64, 4, 3, 2, 2),
    tma(128, 128, 64, 8, 3, 1, 0),
    tma(128, 128, 64, 8, 5, 1, 1),
    tma(128, 256, 32, 8, 6, 1, 1),
    tma(128, 256, 64, 8, 4, 4, 1)._replace(group=16),
    tma(128, 256, 64, 8, 4, 4, 1)._replace(group=1),
    tma(128, 256, 64, 8, 4, 2, 1)._replace(tma_stores=False),
]
_HIDDEN_TMA = [
    tma(128, 128, 64, 8, 4, 2, 0),
    tma(128, 128, 64, 8, 4, 2, 0)._replace(load_early=True),
    tma(64, 128, 64, 4, 3, 2, 0)._replace(load_early=True),
    tma(128, 128, 64, 8, 5, 2, 1),
    tma(128, 128, 64, 8, 5, 4, 1),
    tma(128, 128, 64, 4, 3, 4, 0),
    tma(128, 128, 64, 4, 3, 8, 0),
    tma(128, 128, 64, 4, 3, 8, 0)._replace(pipeline_epilogue=True),
    tma(128, 128, 64, 8, 3, 8, 0),
    tma(128, 256, 64, 8, 4, 4, 0),
    tma(128, 256, 64, 8, 4, 8, 0),
    tma(128, 256, 64, 8, 4, 8, 1),
    tma(64, 128, 64, 4, 4, 2, 0),
    tma(64, 128, 64, 4, 3, 2, 0),
    tma(64, 256, 32, 4, 5, 8, 0),
    tma(128, 128, 64, 8, 4, 2, 0)._replace(tma_stores=False),
    tma(128, 128, 64, 4, 3, 8, 0)._replace(tma_stores=False),
    tma(128, 256, 64, 8, 4, 8, 0)._replace(tma_stores=False),
]
_WEIGHTS_TMA = [
    tma(128, 256, 64, 8, 4, 2, 1),
    tma(256, 128, 64, 8, 4, 2, 1),
    tma(128, 256, 64, 8, 4),
    tma(256, 128, 64, 8, 4),
    tma(128, 256, 64, 8, 3),
    tma(128, 128, 64, 4, 3),
    tma(128, 128, 64, 8, 3),
    tma(128, 128, 32, 4, 5),
    tma(128, 256, 32, 8, 7),
    tma(256, 128, 32, 8, 7),
    tma(128, 128, 128, 8, 3),
    tma(128, 256, 64, 8, 4)._replace(group=16),
    tma(256, 128, 64, 8, 4)._replace(group=4),
]
_POINTERS = [
    Tile(128, 128, 64, 8, 3, 2),
    Tile(128, 128, 32, 4, 4, 2),
    Tile(128, 256, 32, 8, 3, 4),
    Tile(128, 256, 64, 8, 3, 4),
    Tile(64, 128, 64, 4, 3, 2),
    Tile(64, 128, 32, 4, 4, 2),
]
# These fit the 99 kB of shared memory that sm_86, sm_89 and sm_120 have.
_SMALL_POINTERS = [
    Tile(128, 128, 32, 4, 4, 2),
    Tile(128, 128, 32, 8, 5, 2),
    Tile(128, 256, 32, 8, 3, 4),
    Tile(128, 64, 64, 4, 3),
    Tile(64, 128, 64, 4, 3, 2),
    Tile(64, 128, 32, 4, 4, 2),
]
_FEW_ROWS = [
    Tile(64, 32, 128, 4, 4),
    Tile(64, 32, 256, 4, 3),
    Tile(64, 64, 128, 4, 3),
    Tile(64, 64, 256, 4, 3),
    Tile(64, 128, 128, 4, 3),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 64, 4, 5),
    Tile(64, 64, 128, 4, 4, tma_loads=True),
    Tile(64, 128, 64, 4, 4, tma_loads=True),
]


def candidates(problem: Problem, stage: str) -> list[Tile]:
    """The tiles to try, the default first. `_screen` rejects those that do not fit or spill."""
    is_weight_grad = stage in ("up_grad", "down_grad")
    has_227_kb = problem.arch in HAS_227_KB
    if problem.rows <= 64 and not is_weight_grad:
        tried = [tile for tile in _FEW_ROWS if has_227_kb or not tile.tma_loads]
    elif not has_227_kb or problem.element_bytes == 4 or problem.rows <= 64:
        tried = _POINTERS if has_227_kb or problem.arch == 80 else _SMALL_POINTERS
    else:
        tried = (
            _WEIGHTS_TMA if is_weight_grad else _HIDDEN_TMA if stage == "hidden_grad" else _ROWS_TMA
        )
    default = getattr(default_tiles(problem), stage)
    result = [default, *(shrink_to(problem, stage, tile) for tile in tried)]
    if not has_227_kb:  # without TMA, a loop buffers all but one of its stages
        room = SHARED_BYTES.get(problem.arch, min(SHARED_BYTES.values())) // problem.element_bytes
        result = [t for t in result if (t.stages - 1) * (t.m + t.n) * t.k <= room]
    if stage == "up" and problem.element_bytes == 2 and problem.rows > 64:
        result.append(default._replace(round_singly=True, pieces=min(default.pieces, 2)))
    large_experts = (problem.arch, problem.element_bytes, problem.rows) == (90, 2, MOST_ROWS)
    if large_experts and stage in PLAIN_STAGES:
        result.append(default._replace(grouped_mm=True))
    return list(dict.fromkeys(result))


class Candidate(TypedDict):
    tile: Tile
    median_ms: NotRequired[float]
    rejected: NotRequired[str]  # why the tile is not worth timing
    failed: NotRequired[str]  # how it crashed or gave wrong results


def rejection_reason(kernel: dry_run.Compiled) -> str | None:
    """Why a compiled candidate is not worth timing, or None if it is."""
    if not kernel.fits:
        return f"needs {kernel.shared_bytes} bytes of shared memory"
    if kernel.racing_writes:
        return "writes registers that a wgmma may be reading"
    if kernel.spilled_bytes > MAX_SPILLED_BYTES:
        return f"spills {kernel.spilled_bytes} bytes"
    return None


def _compile(
    gpu: tuple[int, int], shape: Shape, dtype: torch.dtype, stage: str, tile: Tile
) -> str | None:
    """Compile a candidate into Triton's disk cache, and return any reason to reject it."""
    launches = dry_run.compile_only(*gpu)
    try:
        stages = Stages(shape, torch.device("cpu"), dtype, fill=False)
        stages.run(stage, tile._replace(grouped_mm=False))
    except (RuntimeError, triton.TritonError) as error:
        return f"does not compile: {str(error).strip().splitlines()[-1][:100]}"
    return rejection_reason(launches.pop())


def _compile_all(
    tried: list[tuple[str, Tile]], shape: Shape, settings: Settings
) -> Iterable[str | Failure | None]:
    """Compiling takes far longer than timing, so worker processes do it in parallel."""
    if settings.device.type != "cuda":
        return [None] * len(tried)
    limits = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    gpu = current_gpu().arch, limits["max_shared_mem"]
    calls = [functools.partial(_compile, gpu, shape, settings.dtype, *pair) for pair in tried]
    multiprocessing.set_forkserver_preload([__name__])
    workers = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    return run_isolated(calls, COMPILE_SECONDS, workers, "forkserver")


def _screen(problem: Problem, shape: Shape, settings: Settings) -> dict[str, list[Candidate]]:
    """Compile the candidates of each stage that the shape runs, and mark the unusable ones."""
    stages = FORWARD_STAGES if shape.decoding else MatmulTiles._fields
    tried = [(stage, tile) for stage in stages for tile in candidates(problem, stage)]
    rows: dict[str, list[Candidate]] = {stage: [] for stage in stages}
    for (stage, tile), outcome in zip(tried, _compile_all(tried, shape, settings), strict=True):
        rows[stage].append(row := Candidate(tile=tile))
        if isinstance(outcome, Failure):
            row["failed"] = f"its compiler {outcome.reason}"
        elif outcome:
            row["rejected"] = outcome
    return rows


def _usable(rows: list[Candidate]) -> list[Candidate]:
    return [row for row in rows if not row.keys() & {"rejected", "failed"}]


def _reject_host_syncs(stages: Stages, stage: str, rows: list[Candidate]) -> None:
    """Some versions of `grouped_mm` may sync, and then a CUDA graph cannot capture them."""
    for row in _usable(rows):
        if row["tile"].grouped_mm and stages.x.is_cuda:
            try:
                stages.run(stage, row["tile"])
                timing.graphed(functools.partial(stages.run, stage, row["tile"]))
            except RuntimeError as error:
                row["rejected"] = f"cannot run in a CUDA graph: {error!r}"[:200]


def _mark_wrong_results(stages: Stages, stage: str, rows: list[Candidate]) -> None:
    uneven = stages.uneven()
    expected = uneven.expected(stage)
    for row in _usable(rows):
        try:
            errors = list(map(relative_error, uneven.results(stage, row["tile"]), expected))
            if wrong := [e for e in errors if not e <= BENCH_TOLERANCE[stages.x.dtype]]:
                row["failed"] = f"gives wrong results, off by {wrong[0]:.2g}"
        except (RuntimeError, triton.TritonError) as error:
            row["failed"] = f"raises {error!r}"[:200]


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
    return {tile: time["median_ms"] / repeats for tile, time in times.items()}


def _time_stage(
    operands: list[Stages], stage: str, rows: list[Candidate], settings: Settings
) -> None:
    """Record the time of each correct candidate, as the geometric mean over the shapes."""
    _reject_host_syncs(operands[0], stage, rows)
    for stages in operands:
        _mark_wrong_results(stages, stage, rows)
    tried = [row["tile"] for row in _usable(rows)]
    times = [_milliseconds(stages, stage, tried, settings) for stages in operands]
    for row in _usable(rows):
        row["median_ms"] = geometric_mean(ms[row["tile"]] for ms in times)


def _winner(rows: list[Candidate]) -> Tile:
    """The default, which is the first row, wins unless it was not timed or is clearly beaten."""
    default, best = rows[0], min(_usable(rows), key=lambda row: row["median_ms"])
    beaten = best["median_ms"] < MARGIN * default.get("median_ms", math.inf)
    return best["tile"] if beaten else default["tile"]


def _save(problem: Problem, winners: dict[str, Tile]) -> MatmulTiles:
    """Update the problem's entry in the user's file. Stages that were not timed keep their tile."""
    path = files.user_file()
    files.read.cache_clear()
    tiles.matmul_tiles.cache_clear()
    entry = tiles.matmul_tiles(problem)._replace(**winners)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, files.dumps(files.read(path) | {problem: entry}).encode())
    files.read.cache_clear()
    tiles.matmul_tiles.cache_clear()
    return entry


def _summary(rows: list[Candidate], best: Tile) -> dict[str, object]:
    times = {row["tile"]: row["median_ms"] for row in _usable(rows)}
    sizes = f"{best.m}x{best.n}x{best.k}, {best.warps} warps, {best.stages} stages"
    return {
        "timed": f"{len(times)} of {len(rows)}",
        "default_ms": rows[0].get("median_ms"),
        "best_ms": times.get(best),
        "tile": "grouped_mm" if best.grouped_mm else sizes,
    }


def _tune_entry(problem: Problem, shapes: list[Shape], report: Report) -> bool:
    """Tune one entry of the file, save it and report it. Return whether no candidate failed."""
    settings, shape, tokens = report.settings, max(shapes), [shape.tokens for shape in shapes]
    tried = _screen(problem, shape, settings)
    operands = [Stages(shape, settings.device, settings.dtype, True) for shape in shapes]
    for stage, rows in tried.items():
        _time_stage(operands, stage, rows, settings)
    entry = _save(problem, {stage: _winner(rows) for stage, rows in tried.items() if _usable(rows)})
    report.cases.append({"shape": shape, "tokens": tokens, "winners": entry, "candidates": tried})
    report.save()
    failures = [
        f"FAILED, and skipped: {stage} with {row['tile']}: {row['failed']}"
        for stage, rows in tried.items()
        for row in rows
        if "failed" in row
    ]
    table = {stage: _summary(rows, getattr(entry, stage)) for stage, rows in tried.items()}
    print_table(f"{shape.title}, timed at T = {', '.join(map(str, tokens))}", table, failures)
    return not failures


def tune(shapes: Sequence[Shape], report: Report) -> bool:
    """Tune the tiles. Return false if a candidate gave wrong results or crashed."""
    if report.settings.device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError("--tune times Triton kernels, so it needs a CUDA GPU; torch finds none")
    if files.wants_portable():
        raise ValueError(f"--tune saves to CAPMOE_TILES, so that cannot be {files.PORTABLE!r}")
    files.read(files.user_file())  # a file that cannot be read is refused now, not overwritten
    # Shapes that would share an entry in the file, such as decoding steps, are tuned together.
    groups: dict[Problem, list[Shape]] = {}
    for shape in dict.fromkeys(shapes):
        problem = Stages(shape, torch.device("meta"), report.settings.dtype, fill=False).problem
        groups.setdefault(problem, []).append(shape)
    passed = [_tune_entry(problem, group, report) for problem, group in groups.items()]
    print(f"Saved the winners in {files.user_file()}")
    return all(passed)
