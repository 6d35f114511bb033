"""`python -m train.sweep`: `capmoe sweep --text`, in which all ranks train each run by default."""

import argparse
from collections.abc import Sequence

from capmoe.cli import sweep
from capmoe.cli.parser import Parser
from capmoe.sweep.ranks import world_size


def _sweep(args: argparse.Namespace) -> None:
    args.text, args.ranks_per_run = args.text or [], args.ranks_per_run or world_size()
    sweep.run(args)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m train.sweep", description=__doc__)
    sweep.add_arguments(parser, with_task=False)
    parser.set_defaults(command=_sweep)
    return parser.run(argv)


if __name__ == "__main__":
    raise SystemExit(main())
