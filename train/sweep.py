"""`python -m train.sweep`: the capacity sweep of a language model on real text."""

import argparse
import hashlib
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from capmoe.cli import Parser, add_sweep_arguments, sweep_task
from capmoe.sweep import Run, Task
from capmoe.sweep.state import one_thread
from capmoe.sweep.store import OUTPUT_FILES
from train import data, loop
from train.model import LanguageModel, next_byte_loss
from train.presets import PRESETS, Preset

# The options that each variant gives to its MoE layers.
VARIANTS: dict[str, dict[str, Any]] = {
    "balanced": {"balance_weight": 0.05},
    "unbalanced": {"balance_weight": 0.0},
}
FACTORS = (1.0, 1.125, 1.1875, 1.5)
SEEDS = 2
# With more passes over the text than this, held-out loss starts to measure memorising.
MAX_EPOCHS = 4


def language_task(text: bytes, preset: Preset, device: torch.device) -> Task:
    context, batch_size, steps = preset.model.context, preset.batch_size, preset.steps
    corpus = data.split(text, context=context, batch_size=batch_size)
    epochs = steps * batch_size * context / len(corpus.train)
    if epochs > MAX_EPOCHS:
        print(
            f"Each run reads the text {epochs:.0f} times and may memorise it; "
            "give more --text or fewer --steps.",
            file=sys.stderr,
        )
    train_text = corpus.train.to(device)
    # Whole batches only: a short one would have another capacity.
    count = min(preset.held_out_batches, len(corpus.held_out) // batch_size)
    held_out = corpus.held_out[: count * batch_size].to(device).split(batch_size)

    def train(run: Run) -> LanguageModel:
        with device:
            model = LanguageModel(
                preset.model, capacity_factor=run.capacity_factor, **VARIANTS[run.variant]
            )
        batches = data.training_batches(
            train_text, context=context, batch_size=batch_size, steps=steps, seed=run.seed
        )
        tracked = (batch for _, batch in zip(run.steps(steps), batches, strict=True))
        loop.train(model, tracked, steps=steps, learning_rate=preset.learning_rate)
        return model

    sizes = asdict(preset)
    return Task(
        name="Byte-level language model",
        train=train,
        held_out=held_out,
        forward=next_byte_loss,
        variants=tuple(VARIANTS),
        factors=FACTORS,
        seeds=SEEDS,
        settings={
            **sizes.pop("model"),
            **sizes,
            "balance_weight": VARIANTS["balanced"]["balance_weight"],
            "device": device.type,
            "text_bytes": len(text),
            "text_sha256": hashlib.sha256(text).hexdigest(),
        },
    )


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
    # The sweep's own output may lie in a --text folder, and must not change the text on resuming.
    outputs = [args.out / name for name in OUTPUT_FILES]
    text = data.read_text(args.text, ignore=outputs) if args.text else data.default_text()
    with loop.deterministic(), one_thread() if size == "small" else nullcontext():
        sweep_task(language_task(text, preset, device), args)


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
    add("--steps", type=int, metavar="N", help="training steps in each run (default: the preset's)")
    parser.set_defaults(command=_sweep)
    return parser.run(argv)


if __name__ == "__main__":
    raise SystemExit(main())
