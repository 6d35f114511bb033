"""The `capmoe` command. Each subcommand has a function that adds its arguments to a parser."""

from collections.abc import Sequence

from capmoe import __version__
from capmoe.cli import bench, frontier, storage, sweep
from capmoe.cli.parser import Parser

COMMANDS = {
    "sweep": (sweep.add_sweep, "train over capacity factors and find the cheapest good one"),
    "frontier": (frontier.add_frontier, "measure what a pretrained model drops at each cost"),
    "generate": (
        storage.add_generate,
        "stream text from a GGUF file or a checkpoint, with mapped experts",
    ),
    "check": (bench.add_check, "compare the kernels with the torch backend on this GPU"),
    "bench": (bench.add_bench, "time the layer beside its baselines, or tune its kernels"),
    "inspect": (storage.add_inspect, "show the types and sizes of a file's experts"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="capmoe", description="Mixture-of-experts layers with a capacity limit.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True)
    for name, (add_arguments, summary) in COMMANDS.items():
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser.run(argv)
