"""`capmoe check`."""

import argparse
import importlib.util

from capmoe.bench.shapes import SHAPES, parse_shape
from capmoe.cli import flags
from capmoe.cli.parser import CHECK_FAILED


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> int:
    shapes = [parse_shape(text) for text in args.shapes or ()]
    if not importlib.util.find_spec("triton"):
        raise ValueError("this checks the Triton kernels, and triton is not installed")
    from capmoe.bench.check import run_check

    return 0 if run_check(shapes, args.case_seconds) else CHECK_FAILED
