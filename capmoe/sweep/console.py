"""Runs a sweep in a terminal: progress on stderr, then the table and the verdict on stdout."""

import sys
from contextlib import closing

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from capmoe.frontiers.gate import Gate
from capmoe.frontiers.result import Frontier
from capmoe.sweep.engine import Sweep, run_name
from capmoe.sweep.ranks import Ranks, check_same_task, finish_together, hand_in
from capmoe.sweep.report import write_report
from capmoe.sweep.store import Record
from capmoe.sweep.task import Run
from capmoe.sweep.tracking import OnStep


def run_sweep(sweep: Sweep, gate: Gate, ranks: Ranks | None) -> None:
    if ranks is not None:
        check_same_task(ranks, sweep)
        if ranks.rank > 0:
            if ranks.gather("opened", None)[0]:
                finish_runs(sweep, sweep.grid, ranks)
            return
    opened = False
    try:
        opened = bool(sweep.open())
    finally:
        if ranks is not None:  # the others are waiting
            ranks.gather("opened", opened)
    with closing(sweep):
        finish_runs(sweep, sweep.grid, ranks)
        frontier = Frontier(points=sweep.settings(), **vars(gate))
        written = write_report(sweep, frontier)
    print(f"\n{frontier}\n\nWrote {', '.join(map(str, written))}")


def finish_runs(sweep: Sweep, runs: list[Run], ranks: Ranks | None = None) -> None:
    if ranks is not None:
        hand_in(ranks, sweep, "start")
    pending, leads = [run for run in runs if run not in sweep.results.records], True
    if ranks is not None:
        pending, leads = ranks.gather("pending", pending)[0], ranks.rank == 0
    total, finished = len(runs), len(runs) - len(pending)
    groups = 1 if ranks is None else ranks.world // ranks.per_run
    if leads:
        resumed = f", {finished} already finished" if finished else ""
        print(f"{sweep.task.name}: {total} runs{resumed}", file=sys.stderr)
    numbers = {run: number for number, run in enumerate(pending, finished + 1)}

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    # A log file gets the line for each run and no bar.
    progress = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
        speed_estimate_period=300,
        disable=not (console.is_terminal and leads),
    )
    with progress:
        bar = progress.add_task("", total=total, completed=finished)

        def on_start(run: Run) -> OnStep:
            before = numbers[run] - 1  # the other groups keep about the same pace
            progress.update(bar, description=run_name(run), completed=before)
            return lambda done, steps: progress.update(
                bar, completed=before + groups * done / steps
            )

        def on_finish(run: Run, record: Record) -> None:
            loss = "" if record.point.loss is None else f", loss {record.point.loss:.4f}"
            console.print(
                f"[{numbers[run]}/{total}] {run_name(run)}: drops {record.point.drop_rate:.2%}, "
                f"reroutes {record.point.reroute_rate:.2%}{loss}, "
                f"trained in {record.train_seconds:.1f} s"
            )

        if ranks is not None:
            finish_together(ranks, sweep, pending, on_start, on_finish)
        else:
            for run in pending:
                on_finish(run, sweep.finish(run, on_start(run)))
    for run in runs:  # a kill just after a result was saved leaves that run's checkpoint
        sweep.checkpoints(run).remove()
