"""The `capmoe` command. Each subcommand has a function that adds its arguments, and one to run."""

import argparse
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from capmoe.bench.cases import BASELINES, Settings
from capmoe.bench.shapes import CPU_SHAPES, GPU_SHAPES, ROUTERS, SHAPES, parse_shape
from capmoe.sweep import Task, clusters
from capmoe.sweep.gate import MAX_COST, MAX_DROP_RATE
from capmoe.sweep.loader import load_task
from capmoe.sweep.provenance import installed_version
from capmoe.sweep.state import one_thread

CHECK_FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    """Runs the `command` among its defaults, and reports bad input in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: error: {message}\n")

    def run(self, argv: Sequence[str] | None) -> int:
        args = self.parse_args(argv)
        try:
            return args.command(args) or 0
        except KeyboardInterrupt:
            print(f"{self.prog}: interrupted{getattr(args, 'resume_hint', '')}", file=sys.stderr)
            return INTERRUPTED
        except (ValueError, TypeError, OSError) as error:
            if sys.flags.dev_mode:
                raise
            message = " ".join(str(error).splitlines())
            print(f"{self.prog}: error: {message}{_place_in_task(error, args)}", file=sys.stderr)
            return BAD_INPUT


def _place_in_task(error: Exception, args: argparse.Namespace) -> str:
    """With no traceback, the author of a task still needs to know which line failed."""
    module = (getattr(args, "task", None) or "").partition(":")[0]
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == module
    ]
    return places[-1] if places else ""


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


def _add_sweep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "task",
        nargs="?",
        metavar="module:function",
        help="a function that returns a capmoe.sweep.Task (default: clusters on a 2-D map)",
    )
    add_sweep_arguments(parser)
    parser.set_defaults(command=_sweep)


def _sweep(args: argparse.Namespace) -> None:
    if args.task is None:
        with one_thread():
            sweep_task(clusters.task(), args)
    else:
        task, task_code = load_task(args.task)
        sweep_task(task, args, task_code)


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="also write the results here, as JSON")
    add("--shapes", nargs="+", metavar="SHAPE", help=f"T,d,h,E,k or any of: {', '.join(SHAPES)}")
    add("--routers", nargs="+", choices=ROUTERS, default=ROUTERS, help="default: all")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="default: all")
    add("--rounds", type=int, default=7, metavar="N", help="samples of each (default: %(default)s)")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--resume", action="store_true", help="keep the shapes that --out holds in full")
    instead("--tune", action="store_true", help="time candidate tiles, and save the winners")
    instead("--storage", choices=("precision", "cache"), help="measure experts served from a file")
    add("--pool-gb", type=float, default=1.0, metavar="GB", help="the file for --storage cache")
    parser.set_defaults(command=_bench)


def _bench(args: argparse.Namespace) -> None:
    from capmoe.bench.run import run_bench, run_storage, run_tune

    settings = Settings.for_this_machine(args.rounds, args.routers, args.baselines)
    shapes = [parse_shape(text) for text in args.shapes or ()]
    if args.storage:
        _need_storage()
        run_storage(args.storage, shapes, settings, args.pool_gb, args.out)
        return
    default = GPU_SHAPES if settings.device.type == "cuda" else CPU_SHAPES
    shapes = shapes or [SHAPES[name] for name in default]
    if args.tune:
        run_tune(shapes, settings, args.out)
    else:
        run_bench(shapes, settings, args.out, args.resume)


def _add_check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes",
        nargs="+",
        metavar="SHAPE",
        help=f"check these, in each dtype: T,d,h,E,k or any of: {', '.join(SHAPES)}",
    )
    parser.set_defaults(command=_check)


def _check(args: argparse.Namespace) -> int:
    shapes = [parse_shape(text) for text in args.shapes or ()]
    if not importlib.util.find_spec("triton"):
        raise ValueError("this checks the Triton kernels, and triton is not installed")
    from capmoe.bench.check import run_check

    return 0 if run_check(shapes) else CHECK_FAILED


def _add_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="GGUF, safetensors, or their folder"
    )
    parser.set_defaults(command=_inspect)


def _inspect(args: argparse.Namespace) -> None:
    _need_storage()
    from capmoe.storage import ExpertFile

    print(ExpertFile(args.file))


def _need_storage() -> None:
    if missing := [name for name in ("gguf", "numba") if not importlib.util.find_spec(name)]:
        raise ValueError(f"this needs {' and '.join(missing)}: install capmoe's storage extra")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="capmoe", description="Mixture-of-experts layers with a capacity limit.")
    parser.add_argument("--version", action="version", version=installed_version("capmoe"))
    commands = parser.add_subparsers(required=True)
    for name, add_arguments, summary in (
        ("sweep", _add_sweep, "train over capacity factors and find the cheapest good one"),
        ("check", _add_check, "compare the kernels with the torch backend on this GPU"),
        ("bench", _add_bench, "time the layer beside its baselines, or tune its kernels"),
        ("inspect", _add_inspect, "show the types and sizes of a file's experts"),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser.run(argv)
