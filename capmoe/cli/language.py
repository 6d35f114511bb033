"""The language model's part of `capmoe sweep`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

import capmoe
from capmoe.cli import flags
from capmoe.cli.parser import need_extra
from capmoe.core.checks import check_weight
from capmoe.core.options import BACKENDS
from capmoe.core.state import one_thread
from capmoe.sweep import Task, ranks, store
from capmoe.sweep.tasks.language.presets import PRESETS, Preset
from capmoe.sweep.tasks.language.variants import DEFAULT_VARIANTS, PLACED

# Each flag's field in `ModelConfig` or `Preset`, and what it is.
SIZES = {
    "--layers": ("num_layers", "transformer layers"),
    "--heads": ("num_heads", "attention heads"),
    "--d-model": ("d_model", "the model's width"),
    "--d-hidden": ("d_hidden", "each expert's hidden width"),
    "--experts": ("num_experts", "experts in a layer"),
    "--top-k": ("top_k", "experts for each token"),
    "--context": ("context", "tokens in a sequence"),
    "--batch-size": ("batch_size", "sequences in each rank's batch"),
    "--accumulate": ("accumulate", "batches in each step"),
    "--steps": ("steps", "training steps in each run"),
    "--held-out-batches": ("held_out_batches", "the most batches to measure on"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the language model", "Sizes default to the preset's.")
    add = group.add_argument
    actions = [
        *flags.add_data(group),
        add("--tokenizer", metavar="NAME_OR_PATH", help="of Hugging Face's (default: bytes)"),
        add("--vocab-size", type=flags.count, metavar="N", help="for token shards"),
        add("--preset", choices=PRESETS, help="default: large on cuda, small on a CPU"),
        *(
            add(flag, dest=to, type=int, metavar="N", help=what)
            for flag, (to, what) in SIZES.items()
        ),
        add("--learning-rate", type=float, metavar="RATE", help="at its peak"),
        add("--backend", choices=BACKENDS, help="of the MoE layers (default: auto)"),
        add("--compile", action="store_true", default=None, help="train under torch.compile"),
        add("--pools", type=flags.count, metavar="P", help="give every variant this many pools"),
        add("--place", action="store_true", default=None, help="and place them during training"),
        add("--expert-parallel", type=int, metavar="N", help="divide a run's experts over N ranks"),
    ]
    for flag, variant in (("--choice-bias", "biased"), ("--position-order", "position")):
        summary = f"add the variant '{variant}'"
        actions.append(add(flag, dest="added", action="append_const", const=variant, help=summary))
    parser.set_defaults(language_actions=actions)


def given_flags(args: argparse.Namespace) -> list[str]:
    return [a.option_strings[0] for a in args.language_actions if getattr(args, a.dest) is not None]


@contextmanager
def language_sweep(args: argparse.Namespace) -> Iterator[tuple[Task, ranks.Ranks | None]]:
    from torch.distributed.device_mesh import init_device_mesh

    from capmoe.data.sources import read_tokens
    from capmoe.data.tokenizing import load_tokenizer
    from capmoe.sweep.tasks.language import loop
    from capmoe.sweep.tasks.language.task import language_task

    device = flags.device_of(args)
    size = args.preset or ("large" if device.type == "cuda" else "small")
    preset, backend = _sized(PRESETS[size], args), args.backend or "auto"
    sharding = 1 if args.expert_parallel is None else args.expert_parallel
    per_run = args.ranks_per_run or sharding
    _check_expert_parallel(sharding, preset.model.num_experts, per_run)
    if args.tokenizer:
        need_extra("sweep", "tokenizers")
    tokens = read_tokens(
        args.text or (),
        field=args.field,
        tokenizer=args.tokenizer and load_tokenizer(args.tokenizer),
        token_dtype=args.token_dtype,
        vocab_size=args.vocab_size,
        # The sweep's own output may lie in a --text folder, and must not change the text.
        ignore=[args.out / name for name in store.OUTPUTS],
    )
    variants = [*(args.variants or DEFAULT_VARIANTS), *(args.added or ())]
    more = [f"pools={args.pools}"] * bool(args.pools) + [PLACED] * bool(args.place)
    variants = [",".join([name, *more]) for name in variants]
    if device.type == "cuda" and ranks.world_size() > 1:
        ranks.take_own_gpu()
    with (
        loop.deterministic(),
        one_thread() if size != "large" else nullcontext(),
        ranks.joined(per_run, device.type == "cuda") as joined,
    ):
        _check_backend(backend, device)
        mesh = None
        if joined is not None and joined.per_run > 1:
            shape = (joined.per_run // sharding, sharding)
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "ep"))
        task = language_task(
            tokens, preset, device, mesh, backend, variants=variants, compiled=bool(args.compile)
        )
        yield task, joined


def _sized(preset: Preset, args: argparse.Namespace) -> Preset:
    for flag, (name, _) in SIZES.items():
        if (value := getattr(args, name)) is None:
            continue
        if value < 1:
            raise ValueError(f"{flag} must be at least 1, got {value}")
        if hasattr(preset, name):
            preset = replace(preset, **{name: value})
        else:
            preset = replace(preset, model=replace(preset.model, **{name: value}))
    if args.learning_rate is not None:
        rate = check_weight("--learning-rate", args.learning_rate, positive=True)
        preset = replace(preset, learning_rate=rate)
    if preset.model.d_model % (2 * preset.model.num_heads):  # rotary positions turn pairs
        raise ValueError(
            f"--d-model must be a multiple of twice --heads ({preset.model.num_heads}), "
            f"got {preset.model.d_model}"
        )
    return preset


def _check_backend(backend: Any, device: torch.device) -> None:
    """Routes one token, so that a backend that cannot run here is refused before any training."""
    try:
        capmoe.route(torch.zeros(1, 2, device=device), 1, 1.0, backend=backend)
    except RuntimeError as error:
        raise ValueError(f"--backend {backend} cannot run here: {error}") from error


def _check_expert_parallel(size: int, num_experts: int, per_run: int) -> None:
    if size < 1 or num_experts % size:
        raise ValueError(
            f"--expert-parallel must divide the model's {num_experts} experts, got {size}"
        )
    if (world := ranks.world_size()) % size:
        raise ValueError(
            f"--expert-parallel must divide the number of ranks, {world}, got {size}; "
            f"start them with torchrun --nproc-per-node {size}"
        )
    if per_run % size:
        raise ValueError(f"--expert-parallel must divide --ranks-per-run, {per_run}, got {size}")
