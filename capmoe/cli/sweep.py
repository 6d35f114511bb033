"""`capmoe sweep`."""

import argparse
from dataclasses import replace
from pathlib import Path

from capmoe.frontiers.criteria import MAX_COST, MAX_DROP_RATE
from capmoe.frontiers.state import one_thread
from capmoe.sweep import Task, clusters
from capmoe.sweep.loader import load_task


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that every sweep takes, whatever its task."""
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="where results go, and resume from")
    add("--factors", type=_factor, nargs="+", metavar="F", help="capacity factors, or 'dropless'")
    add("--variants", nargs="+", metavar="NAME", help="run only these of the task's variants")
    add("--seeds", type=int, metavar="N", help="how many seeds to train each setting with")
    add(
        "--max-drop-rate",
        type=float,
        default=MAX_DROP_RATE,
        metavar="RATE",
        help="the gate's limit on the drop rate (default: %(default)s)",
    )
    add(
        "--max-cost",
        type=float,
        default=MAX_COST,
        metavar="COST",
        help="the gate's limit on cost (default: %(default)s)",
    )
    parser.set_defaults(resume_hint="; finished runs are saved, and the same command resumes")


def _factor(text: str) -> float | None:
    try:
        return None if text == "dropless" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be numbers above 0 or 'dropless', separated by spaces, got {text!r}"
        ) from None


def sweep_task(task: Task, args: argparse.Namespace, task_code: str | None = None) -> None:
    """Sweeps `task` as the flags of `add_sweep_arguments` ask."""
    for variant in args.variants or ():
        if variant not in task.variants:
            raise ValueError(f"--variants must be among {list(task.variants)}, got {variant!r}")
    flags = {name: getattr(args, name) for name in ("factors", "variants", "seeds")}
    task = replace(task, **{name: value for name, value in flags.items() if value is not None})

    from capmoe.sweep.console import run_sweep  # matplotlib is slow to load

    run_sweep(
        task,
        args.out,
        max_drop_rate=args.max_drop_rate,
        max_cost=args.max_cost,
        task_code=task_code,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "task",
        nargs="?",
        metavar="module:function",
        help="a function that returns a capmoe.sweep.Task (default: clusters on a 2-D map)",
    )
    add_sweep_arguments(parser)
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    if args.task is None:
        with one_thread():
            sweep_task(clusters.task(), args)
    else:
        task, task_code = load_task(args.task)
        sweep_task(task, args, task_code)
