"""Runs a sweep in a terminal: progress on stderr, then the table and the verdict on stdout."""

import sys
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from capmoe.frontiers.criteria import Frontier, check_gate
from capmoe.frontiers.points import factor_text
from capmoe.sweep.engine import Sweep
from capmoe.sweep.report import write_report
from capmoe.sweep.task import Run, Task


def run_sweep(
    task: Task, folder: Path, *, max_drop_rate: float, max_cost: float, task_code: str | None
) -> None:
    check_gate(max_drop_rate, max_cost)
    sweep = Sweep.open(task, folder, task_code=task_code)
    finish_runs(sweep, sweep.grid)
    frontier = Frontier(points=sweep.settings(), max_drop_rate=max_drop_rate, max_cost=max_cost)
    written = write_report(sweep, frontier)
    print(f"\n{frontier}\n\nWrote {', '.join(map(str, written))}")


def finish_runs(sweep: Sweep, runs: list[Run]) -> None:
    pending, total = [run for run in runs if run not in sweep.results.records], len(runs)
    finished = total - len(pending)
    resumed = f", {finished} already finished" if finished else ""
    print(f"{sweep.task.name}: {total} runs{resumed}", file=sys.stderr)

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
        disable=not console.is_terminal,
    )
    with progress:
        bar = progress.add_task("", total=total, completed=finished)

        def on_step(done: int, steps: int) -> None:
            progress.update(bar, completed=finished + done / steps)

        for run in pending:
            name = f"{run.variant}, factor {factor_text(run.capacity_factor)}, seed {run.seed}"
            progress.update(bar, description=name, completed=finished)
            record = sweep.finish(run, on_step)
            finished += 1
            loss = "" if record.point.loss is None else f", loss {record.point.loss:.4f}"
            console.print(
                f"[{finished}/{total}] {name}: drops {record.point.drop_rate:.2%}, "
                f"reroutes {record.point.reroute_rate:.2%}{loss}, "
                f"trained in {record.train_seconds:.1f} s"
            )
