"""The commands that test the kernels on this machine: `capmoe bench` and `capmoe check`."""

import argparse
import importlib.util
from pathlib import Path

import torch

from capmoe.bench import shapes
from capmoe.bench.shapes import BASELINES, ROUTERS, Settings, parse_shape
from capmoe.cli import flags
from capmoe.cli.parser import CHECK_FAILED
from capmoe.core.checks import check_int

SHAPES_HELP = f"T,d,h,E,k or any of: {', '.join(shapes.SHAPES)}"


def add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="also write the results here, as JSON")
    add("--shapes", nargs="+", metavar="SHAPE", help=SHAPES_HELP)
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
    from capmoe.bench.report import Report
    from capmoe.bench.run import run_bench, run_storage

    chosen = [parse_shape(text) for text in args.shapes or ()]
    if (args.storage == "model") != (args.model is not None):
        raise ValueError("--storage model and --model go together")
    cuda = torch.cuda.is_available() and not args.storage
    device, dtype = ("cuda", torch.bfloat16) if cuda else ("cpu", torch.float32)
    rounds = check_int("--rounds", args.rounds, 1)
    settings = Settings(torch.device(device), dtype, rounds, args.routers, args.baselines)
    report = Report(args.out, settings)
    if args.storage:
        flags.need_storage()
        run_storage(args.storage, chosen, report, args.pool_gb, args.model)
        return 0
    chosen = chosen or list(map(parse_shape, shapes.GPU_SHAPES if cuda else shapes.CPU_SHAPES))
    if args.tune:
        from capmoe.bench.tune import tune  # this needs Triton

        return 0 if tune(chosen, report) else CHECK_FAILED
    run_bench(chosen, report, args.resume)
    return 0


def add_check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", nargs="+", metavar="SHAPE", help=SHAPES_HELP)
    parser.add_argument(
        "--case-seconds",
        type=flags.count,
        default=180,
        metavar="N",
        help="a case that takes longer, compiling included, has failed (default: %(default)s)",
    )
    parser.set_defaults(command=_check)


def _check(args: argparse.Namespace) -> int:
    chosen = [parse_shape(text) for text in args.shapes or ()]
    if not importlib.util.find_spec("triton"):
        raise ValueError("this checks the Triton kernels, and triton is not installed")
    from capmoe.bench.check import run_check

    return 0 if run_check(chosen, args.case_seconds) else CHECK_FAILED
