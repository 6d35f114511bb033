"""The language model as a task for the sweep."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import capmoe
from capmoe.core.ranks import full_tensor
from capmoe.data.corpus import Corpus
from capmoe.data.tokens import Tokens
from capmoe.parallel import expert_parallel
from capmoe.sweep import Run, Task
from capmoe.sweep.tasks.language import loop
from capmoe.sweep.tasks.language.model import LanguageModel, next_token_loss
from capmoe.sweep.tasks.language.presets import Preset
from capmoe.sweep.tasks.language.variants import DEFAULT_VARIANTS, NAMED, control_of, parse_variant

# The last is the largest round factor within the gate's cost.
FACTORS = (1.0, 1.03125, 1.1875)
SEEDS = 2
# With more passes over the text than this, held-out loss starts to measure memorising.
MAX_EPOCHS = 4
CALIBRATION_TOKENS = 65_536
# A placed variant is placed this often, at even distances that end with the last step.
PLACEMENTS = 4


def language_task(
    tokens: Tokens,
    preset: Preset,
    device: torch.device,
    mesh: DeviceMesh | None = None,
    backend: str = "auto",
    *,
    variants: Sequence[str] = DEFAULT_VARIANTS,
    compiled: bool = False,
) -> Task:
    """On a mesh, each rank takes a batch of the preset's size, so capacities stay the same."""
    rank, world = (0, 1) if mesh is None else (mesh.get_rank(), mesh.size())
    config, steps = replace(preset.model, vocabulary=tokens.vocabulary), preset.steps
    for name in variants:
        try:
            layer = capmoe.MoE(**config.moe_sizes | parse_variant(name).options, device="meta")
            if layer.balance == "global" and world * preset.accumulate == 1:
                raise ValueError("a step is one batch, so give --accumulate or several ranks")
        except (TypeError, ValueError) as error:
            raise ValueError(f"in the variant {name!r}: {error}") from None
    corpus = Corpus(tokens, context=config.context, batch_size=preset.batch_size)
    batch_tokens = preset.batch_size * config.context
    drawn = steps * preset.accumulate  # batches on each rank
    if (epochs := drawn * world * batch_tokens / corpus.train_tokens) > MAX_EPOCHS and rank == 0:
        print(
            f"Each run reads the text {epochs:.0f} times and may memorise it; "
            "give more --text or fewer --steps.",
            file=sys.stderr,
        )
    loss_of = partial(next_token_loss, bf16_on_cpu=preset.bf16_on_cpu)

    def build(run: Run) -> LanguageModel:
        options = {"capacity_factor": run.capacity_factor, **parse_variant(run.variant).options}
        with device:
            return LanguageModel(config, backend=backend, **options)

    def train(run: Run) -> LanguageModel:
        model = build(run)
        wrapped: Any = model if mesh is None else _spread(model, mesh, batch_tokens)
        if compiled:
            torch.compiler.reset()  # or each variant would count towards the limit on recompiles
            wrapped = torch.compile(wrapped)
        windows_at = corpus.training_batches(drawn, run.seed, rank, world)
        variant = parse_variant(run.variant)
        count = max(min(CALIBRATION_TOKENS // (world * batch_tokens), drawn), 1 + variant.placed)

        def batches(first: int) -> list[Tensor]:
            return [_sent(windows_at(step % drawn), device) for step in range(first, first + count)]

        def place(step: int, optimizer: torch.optim.Optimizer) -> None:
            if (step + 1) * PLACEMENTS % steps < PLACEMENTS:
                pools = variant.options["pools"]
                capmoe.place(
                    model,
                    batches(step * preset.accumulate),
                    pools,
                    forward=loss_of,
                    optimizer=optimizer,
                )

        loop.train(
            wrapped,
            lambda step: _sent(windows_at(step), device),
            steps=steps,
            learning_rate=preset.learning_rate,
            loss_of=loss_of,
            accumulate=preset.accumulate,
            run=run,
            after_step=place if variant.placed else None,
        )
        if mesh is not None:  # the first rank measures the model alone, so it needs all the experts
            state, model = _whole_state(model), build(run)
            model.load_state_dict(state)
        if variant.calibrated:
            capmoe.calibrate(model, batches(0), forward=loss_of, max_tokens=CALIBRATION_TOKENS)
        return model

    sizes = asdict(replace(preset, model=config))
    # What 0.1.0 did not have is recorded only when it is set, so that its results resume.
    if not preset.bf16_on_cpu:
        del sizes["bf16_on_cpu"]
    if preset.accumulate == 1:
        del sizes["accumulate"]
    if tokens.are_bytes:
        del sizes["model"]["vocabulary"]
    return Task(
        name="Byte-level language model" if tokens.are_bytes else "Language model",
        train=train,
        held_out=[batch.to(device) for batch in corpus.held_out(preset.held_out_batches)],
        forward=loss_of,
        variants=variants,
        factors=FACTORS,
        only_at={"unbalanced": FACTORS[-1:]},  # it misses the gate by far even there
        control=True,
        controls={name: control_of(name) for name in variants},
        seeds=SEEDS,
        settings={
            **sizes.pop("model"),
            **sizes,
            # All of them, so that adding a variant to a finished sweep reuses its runs.
            **{f"variant {name}": options for name, options in NAMED.items()},
            "choice_bias_rate": loop.CHOICE_BIAS_RATE,
            "device": device.type,
            **({} if backend == "auto" else {"backend": backend}),
            **({"compile": True} if compiled else {}),
            **({} if mesh is None else {"ranks": world, "expert_parallel": mesh["ep"].size()}),
            **tokens.facts,
        },
    )


def _sent(batch: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU's earlier work."""
    return batch.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else batch


def _spread(model: nn.Module, mesh: DeviceMesh, max_tokens: int) -> nn.Module:
    if mesh["ep"].size() > 1:
        expert_parallel(model, mesh, dim="ep", max_tokens=max_tokens)
    return nn.parallel.DistributedDataParallel(model)


def _whole_state(model: nn.Module) -> dict[str, Tensor]:
    return {key: full_tensor(tensor) for key, tensor in model.state_dict().items()}
