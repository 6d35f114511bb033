"""`python -m train.sweep`: the capacity sweep of a language model on real text."""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

import capmoe
from capmoe.cli.parser import Parser
from capmoe.cli.sweep import add_sweep_arguments, sweep_task
from capmoe.core.options import BACKENDS, Backend
from capmoe.frontiers.state import one_thread
from capmoe.sweep import Task
from capmoe.sweep.store import OUTPUT_FILES
from train import data, loop, ranks
from train.presets import PRESETS
from train.task import DEFAULT_VARIANTS, VARIANTS, language_task


def _sweep(args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch finds none; use --device cpu")
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    size = args.preset or ("large" if device.type == "cuda" else "small")
    preset = PRESETS[size]
    if args.steps is not None:
        if args.steps < 1:
            raise ValueError(f"--steps must be at least 1, got {args.steps}")
        preset = replace(preset, steps=args.steps)
    _check_expert_parallel(args.expert_parallel, preset.model.num_experts)
    # The sweep's own output may lie in a --text folder, and must not change the text on resuming.
    outputs = [args.out / name for name in OUTPUT_FILES]
    text = data.read_text(args.text, ignore=outputs) if args.text else data.default_text()
    args.variants = [*(args.variants or DEFAULT_VARIANTS), *args.added_variants]

    def sweep(task: Task) -> None:
        sweep_task(replace(task, variants=tuple(VARIANTS)), args)

    with loop.deterministic(), one_thread() if size != "large" else nullcontext():
        if ranks.world_size() == 1:
            _check_backend(args.backend, device)
            sweep(language_task(text, preset, device, backend=args.backend))
        else:
            with ranks.joined(device.type, args.expert_parallel) as mesh:
                _check_backend(args.backend, device)  # only now has each rank its own GPU
                ranks.sweep_together(language_task(text, preset, device, mesh, args.backend), sweep)


def _check_backend(backend: Backend, device: torch.device) -> None:
    """Routes one token, so that a backend that cannot run here is refused before any training."""
    try:
        capmoe.route(torch.zeros(1, 2, device=device), 1, 1.0, backend=backend)
    except RuntimeError as error:
        raise ValueError(f"--backend {backend} cannot run here: {error}") from error


def _check_expert_parallel(size: int, num_experts: int) -> None:
    if size < 1 or num_experts % size:
        raise ValueError(
            f"--expert-parallel must divide the model's {num_experts} experts, got {size}"
        )
    if (world := ranks.world_size()) % size:
        raise ValueError(
            f"--expert-parallel must divide the number of ranks, {world}, got {size}; "
            f"start them with torchrun --nproc-per-node {size} -m train.sweep"
        )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="python -m train.sweep",
        description="Train a MoE language model over capacity factors, and find the cheapest "
        "one that meets the gate.",
    )
    add_sweep_arguments(parser)
    add = parser.add_argument
    add(
        "--text",
        type=Path,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="UTF-8 files, or folders of them (default: the source of Python's standard library)",
    )
    add("--preset", choices=PRESETS, help="model and batch size (default: large on cuda)")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--backend", choices=BACKENDS, default="auto", help="of the MoE layers (default: auto)")
    add("--steps", type=int, metavar="N", help="training steps in each run (default: the preset's)")
    add(
        "--expert-parallel",
        type=int,
        default=1,
        metavar="N",
        help="under torchrun, divide the experts over N ranks (default: 1, plain data parallelism)",
    )
    for flag, variant, what in (
        ("--choice-bias", "biased", "also balances by a bias on the choice"),
        ("--position-order", "position", "fills slots in token order"),
    ):
        summary = f"add the variant '{variant}', which {what}"
        add(flag, dest="added_variants", action="append_const", const=variant, help=summary)
    parser.set_defaults(command=_sweep, added_variants=[])
    return parser.run(argv)


if __name__ == "__main__":
    raise SystemExit(main())
