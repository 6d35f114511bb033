"""The `capmoe` command. Each subcommand's module has `add_arguments` and `run`."""

from collections.abc import Sequence

from capmoe import __version__
from capmoe.cli import bench, check, frontier, generate, inspect, sweep
from capmoe.cli.parser import Parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="capmoe", description="Mixture-of-experts layers with a capacity limit.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True)
    for name, module, summary in (
        (
            "sweep",
            sweep,
            "train over capacity factors and find the cheapest good one",
        ),
        ("frontier", frontier, "measure what a pretrained model drops at each cost"),
        ("generate", generate, "stream text from a GGUF file or a checkpoint, with mapped experts"),
        ("check", check, "compare the kernels with the torch backend on this GPU"),
        ("bench", bench, "time the layer beside its baselines, or tune its kernels"),
        ("inspect", inspect, "show the types and sizes of a file's experts"),
    ):
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser.run(argv)
