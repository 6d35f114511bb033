"""Runs a sweep in a terminal: progress on stderr, then the table and the verdict on stdout."""

import sys
from contextlib import closing
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from capmoe.frontiers.result import Frontier, Limits
from capmoe.sweep.engine import Sweep, run_name
from capmoe.sweep.report import write_report
from capmoe.sweep.store import Record
from capmoe.sweep.task import Run


def run_sweep(sweep: Sweep, gate: Limits) -> None:
    """Every rank calls this. Rank 0 opens the folder and writes the report."""
    sweep.check_ranks_agree()
    is_rank_0, opened = sweep.ranks.rank == 0, False
    with closing(sweep):
        try:
            opened = is_rank_0 and bool(sweep.open())
        finally:  # if rank 0 raises, the other ranks must stop waiting and leave
            opened = sweep.ranks.gather("opened", opened)[0]
        if opened:
            finish_runs(sweep, sweep.grid)
        if is_rank_0:
            frontier = Frontier(points=sweep.settings(), **vars(gate))
            paths = write_report(sweep, frontier)
            print(f"\n{frontier}\n\nWrote {', '.join(map(str, paths))}")


def finish_runs(sweep: Sweep, runs: list[Run]) -> None:
    """Train the runs that have no result yet. With N groups of ranks, each takes every Nth run."""
    ranks = sweep.ranks
    sweep.merge_rank_results("start")
    pending = ranks.gather("pending", [run for run in runs if run not in sweep.results.records])[0]
    total, finished = len(runs), len(runs) - len(pending)
    if ranks.rank == 0:
        resumed = f", {finished} already finished" if finished else ""
        print(f"{sweep.task.name}: {total} runs{resumed}", file=sys.stderr)

    with _progress_bar(visible=ranks.rank == 0) as progress:
        bar = progress.add_task("", total=total, completed=finished)

        def on_step(runs_before: int, done: int, steps: int) -> None:
            # The bar assumes that the other groups keep the same pace.
            progress.update(bar, completed=runs_before + ranks.groups * done / steps)

        for index in range(ranks.rank // ranks.per_run, len(pending), ranks.groups):
            run, runs_before = pending[index], finished + index
            progress.update(bar, description=run_name(run), completed=runs_before)
            if record := sweep.finish(run, partial(on_step, runs_before)):
                progress.console.print(f"[{runs_before + 1}/{total}] {_summary(run, record)}")
        sweep.merge_rank_results("end")
    for run in runs:  # a kill just after a result was saved leaves that run's checkpoint behind
        sweep.checkpoints(run).remove()


def _progress_bar(visible: bool) -> Progress:
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
        speed_estimate_period=300,
        disable=not (visible and console.is_terminal),  # a log file gets only a line for each run
    )


def _summary(run: Run, record: Record) -> str:
    point = record.point
    loss = "" if point.loss is None else f", loss {point.loss:.4f}"
    return (
        f"{run_name(run)}: drops {point.drop_rate:.2%}, reroutes {point.reroute_rate:.2%}{loss}, "
        f"trained in {record.train_seconds:.1f} s"
    )
