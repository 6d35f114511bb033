"""`capmoe inspect`."""

import argparse
from pathlib import Path

from capmoe.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="GGUF, safetensors, or their folder"
    )
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    flags.need_storage()
    from capmoe.storage import ExpertFile

    print(ExpertFile(args.file))
