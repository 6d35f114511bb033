"""The commands that test the kernels on this machine: `capmoe bench` and `capmoe check`."""

import argparse
import importlib.util
from pathlib import Path

from capmoe.bench.shapes import (
    BASELINES,
    CPU_SHAPES,
    GPU_SHAPES,
    ROUTERS,
    SHAPES,
    Settings,
    parse_shape,
)
from capmoe.cli import flags
from capmoe.cli.parser import CHECK_FAILED


def add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="also write the results here, as JSON")
    add("--shapes", nargs="+", metavar="SHAPE", help=f"T,d,h,E,k or any of: {', '.join(SHAPES)}")
    add("--routers", nargs="+", choices=ROUTERS, default=ROUTERS, help="default: all")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="default: all")
    add("--rounds", type=int, default=7, metavar="N", help="samples of each (default: %(default)s)")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--resume", action="store_true", help="keep the shapes that --out holds in full")
    instead("--tune", action="store_true", help="time candidate tiles, and save the winners")
    kinds = ("speed", "precision", "cache", "model")
    instead("--storage", choices=kinds, help="measure experts served from a file")
    add("--model", type=Path, metavar="GGUF", help="the file for --storage model")
    add("--pool-gb", type=float, default=1.0, metavar="GB", help="the file for --storage cache")
    parser.set_defaults(command=_bench)


def _bench(args: argparse.Namespace) -> int:
    from capmoe.bench.run import run_bench, run_storage, run_tune

    settings = Settings.for_this_machine(args.rounds, args.routers, args.baselines)
    shapes = [parse_shape(text) for text in args.shapes or ()]
    if (args.storage == "model") != (args.model is not None):
        raise ValueError("--storage model and --model go together")
    if args.storage:
        flags.need_storage()
        run_storage(args.storage, shapes, settings, args.pool_gb, args.model, args.out)
        return 0
    default = GPU_SHAPES if settings.device.type == "cuda" else CPU_SHAPES
    shapes = shapes or [SHAPES[name] for name in default]
    if args.tune:
        return 0 if run_tune(shapes, settings, args.out) else CHECK_FAILED
    run_bench(shapes, settings, args.out, args.resume)
    return 0


def add_check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes",
        nargs="+",
        metavar="SHAPE",
        help=f"check these, in each dtype: T,d,h,E,k or any of: {', '.join(SHAPES)}",
    )
    parser.add_argument(
        "--case-seconds",
        type=flags.count,
        default=180,
        metavar="N",
        help="a case that takes longer, compiling included, has failed (default: %(default)s)",
    )
    parser.set_defaults(command=_check)


def _check(args: argparse.Namespace) -> int:
    shapes = [parse_shape(text) for text in args.shapes or ()]
    if not importlib.util.find_spec("triton"):
        raise ValueError("this checks the Triton kernels, and triton is not installed")
    from capmoe.bench.check import run_check

    return 0 if run_check(shapes, args.case_seconds) else CHECK_FAILED
