"""`capmoe bench --tune`: time candidate tiles for each matmul kernel, and save the winners."""

import functools
import math
import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple, NotRequired, TypedDict

import torch
import triton
from rich.console import Group

from capmoe.bench import dry_run, timing
from capmoe.bench.agreement import BENCH_TOLERANCE, relative_error
from capmoe.bench.dry_run import SHARED_BYTES
from capmoe.bench.isolation import Failure, run_isolated
from capmoe.bench.report import cell, new_table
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


class Tuning(NamedTuple):
    """The measurements behind one entry in the file of tuned tiles."""

    shape: Shape
    tokens: list[int]
    winners: MatmulTiles
    candidates: dict[str, list[Candidate]]

    def failures(self) -> list[str]:
        return [
            f"FAILED: {stage} with {row['tile']}: {row['failed']}"
            for stage, rows in self.candidates.items()
            for row in rows
            if "failed" in row
        ]

    def table(self) -> Group:
        table = new_table("stage", "timed", "default ms", "best ms", "tile", "warps", "stages")
        for stage, rows in self.candidates.items():
            times = {row["tile"]: row["median_ms"] for row in rows if "median_ms" in row}
            best = getattr(self.winners, stage)
            table.add_row(
                stage,
                f"{len(times)} of {len(rows)}",
                cell(rows[0].get("median_ms"), ".3f"),
                cell(times.get(best), ".3f"),
                "grouped_mm" if best.grouped_mm else f"{best.m}x{best.n}x{best.k}",
                str(best.warps),
                str(best.stages),
            )
        tokens = ", ".join(map(str, self.tokens))
        together = f", timed over T = {tokens}" if len(self.tokens) > 1 else ""
        return Group(f"\n{self.shape.title}{together}", table, *self.failures())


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


def _by_problem(shapes: Sequence[Shape], dtype: torch.dtype) -> dict[Problem, list[Shape]]:
    """Shapes that would share an entry in the file, such as decoding steps, are tuned together."""
    groups: dict[Problem, list[Shape]] = {}
    for shape in dict.fromkeys(shapes):
        problem = Stages(shape, torch.device("meta"), dtype, fill=False).problem
        groups.setdefault(problem, []).append(shape)
    return groups


def _compile_all(
    tried: list[tuple[str, Tile]], shape: Shape, settings: Settings
) -> Iterable[str | Failure | None]:
    """Compiling takes far longer than timing, so worker processes do it in parallel."""
    if settings.device.type != "cuda":
        return [None] * len(tried)
    gpu = current_gpu().arch, dry_run.shared_limit(torch.cuda.current_device())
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


def _mark_wrong_results(stages: Stages, stage: str, rows: list[Candidate]) -> None:
    uneven = stages.uneven()
    expected = uneven.expected(stage)
    for row in _usable(rows):
        try:
            errors = list(map(relative_error, uneven.results(stage, row["tile"]), expected))
        except (RuntimeError, triton.TritonError) as error:
            row["failed"] = f"raises {error!r}"[:200]
            continue
        if wrong := [error for error in errors if not error <= BENCH_TOLERANCE[stages.x.dtype]]:
            row["failed"] = f"gives wrong results, off by {wrong[0]:.2g}"


def _why_no_graph(call: timing.Call) -> str | None:
    """Why a CUDA graph cannot capture the call. Some versions of `grouped_mm` may sync."""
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
    operands: list[Stages], stage: str, rows: list[Candidate], settings: Settings
) -> None:
    """Record the time of each correct candidate, as the geometric mean over the shapes."""
    for row in _usable(rows):
        call = functools.partial(operands[0].run, stage, row["tile"])
        may_sync = row["tile"].grouped_mm and settings.device.type == "cuda"
        if may_sync and (reason := _why_no_graph(call)):
            row["rejected"] = reason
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


def tune(shapes: Sequence[Shape], settings: Settings) -> Iterator[Tuning]:
    """Tune each entry that the shapes need, save its winners and yield its measurements."""
    if settings.device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError("--tune times Triton kernels, so it needs a CUDA GPU; torch finds none")
    if files.wants_portable():
        raise ValueError(f"--tune saves to CAPMOE_TILES, so that cannot be {files.PORTABLE!r}")
    files.read(files.user_file())  # a file that cannot be read is refused now, not overwritten
    for problem, group in _by_problem(shapes, settings.dtype).items():
        screened = _screen(problem, max(group), settings)
        operands = [Stages(shape, settings.device, settings.dtype, True) for shape in group]
        for stage, rows in screened.items():
            _time_stage(operands, stage, rows, settings)
        del operands
        winners = {stage: _winner(rows) for stage, rows in screened.items() if _usable(rows)}
        tokens = [shape.tokens for shape in group]
        yield Tuning(max(group), tokens, _save(problem, winners), screened)
