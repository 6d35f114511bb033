"""The language model as a task for the sweep, and the variants that it compares."""

import hashlib
import sys
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from capmoe.sweep import Run, Task
from train import data, loop, ranks
from train.model import LanguageModel, next_byte_loss
from train.presets import Preset

BALANCE_WEIGHT = 0.05
# The options that each variant gives to its MoE layers.
VARIANTS: dict[str, dict[str, Any]] = {
    "unbalanced": {"balance_weight": 0.0},
    "balanced": {"balance_weight": BALANCE_WEIGHT},
    "rerouted": {"balance_weight": BALANCE_WEIGHT, "reroute": 2},
    "biased": {"balance_weight": BALANCE_WEIGHT, "choice_bias": True},
    "position": {"balance_weight": BALANCE_WEIGHT, "priority": "position"},
}
DEFAULT_VARIANTS = ("unbalanced", "balanced", "rerouted")
# The last is the largest round factor within the gate's cost.
FACTORS = (1.0, 1.03125, 1.1875)
SEEDS = 2
# With more passes over the text than this, held-out loss starts to measure memorising.
MAX_EPOCHS = 4


def language_task(
    text: bytes,
    preset: Preset,
    device: torch.device,
    mesh: DeviceMesh | None = None,
    backend: str = "auto",
) -> Task:
    """On a mesh, each rank takes a batch of the preset's size, so capacities stay the same."""
    rank, world = (0, 1) if mesh is None else (mesh.get_rank(), mesh.size())
    context, batch_size, steps = preset.model.context, preset.batch_size, preset.steps
    corpus = data.split(text, context=context, batch_size=batch_size)
    epochs = steps * world * batch_size * context / len(corpus.train)
    if epochs > MAX_EPOCHS and rank == 0:
        print(
            f"Each run reads the text {epochs:.0f} times and may memorise it; "
            "give more --text or fewer --steps.",
            file=sys.stderr,
        )
    train_text = corpus.train.to(device)
    # Whole batches only: a short one would have another capacity.
    count = min(preset.held_out_batches, len(corpus.held_out) // batch_size)
    held_out = corpus.held_out[: count * batch_size].to(device).split(batch_size)
    loss_of = partial(next_byte_loss, bf16_on_cpu=preset.bf16_on_cpu)

    def build(run: Run) -> LanguageModel:
        options = {"capacity_factor": run.capacity_factor, **VARIANTS[run.variant]}
        with device:
            return LanguageModel(preset.model, backend=backend, **options)

    def train(run: Run) -> LanguageModel:
        model = build(run)
        wrapped = model if mesh is None else ranks.spread(model, mesh, batch_size * context)
        batches = data.training_batches(
            train_text, context=context, batch_size=world * batch_size, steps=steps, seed=run.seed
        )
        own = (batch.chunk(world)[rank] for batch in batches)
        tracked = (batch for _, batch in zip(run.steps(steps), own, strict=True))
        loop.train(
            wrapped, tracked, steps=steps, learning_rate=preset.learning_rate, loss_of=loss_of
        )
        if mesh is not None:  # rank 0 measures the model alone, so it needs all the experts
            state, model = ranks.whole_state(model), build(run)
            model.load_state_dict(state)
        return model

    sizes = asdict(preset)
    # This and the backend are recorded only when set, so that results that lack them resume.
    if not preset.bf16_on_cpu:
        del sizes["bf16_on_cpu"]
    return Task(
        name="Byte-level language model",
        train=train,
        held_out=held_out,
        forward=loss_of,
        variants=DEFAULT_VARIANTS,
        factors=FACTORS,
        seeds=SEEDS,
        settings={
            **sizes.pop("model"),
            **sizes,
            # All of them, so that adding a variant to a finished sweep reuses its runs.
            **{f"variant {name}": options for name, options in VARIANTS.items()},
            "choice_bias_rate": loop.CHOICE_BIAS_RATE,
            "device": device.type,
            **({} if backend == "auto" else {"backend": backend}),
            **({} if mesh is None else {"ranks": world, "expert_parallel": mesh["ep"].size()}),
            "text_bytes": len(text),
            "text_sha256": hashlib.sha256(text).hexdigest(),
        },
    )
