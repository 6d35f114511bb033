"""Training the language model, as a task for the sweep."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import capmoe
from capmoe.core.options import Backend
from capmoe.core.ranks import full_tensor
from capmoe.data.corpus import Corpus
from capmoe.data.tokens import Tokens
from capmoe.parallel import clip_grad_norm_, expert_parallel
from capmoe.parallel.dispatch import check_whole_pools
from capmoe.sweep import Run, Task
from capmoe.sweep.tasks.language import presets
from capmoe.sweep.tasks.language.model import LanguageModel, next_token_loss

# The last factor is the largest round one within the default cost limit.
FACTORS = (1.0, 1.03125, 1.1875)
SEEDS = 2
# If no ranks divide the experts, replicas are planned for this many devices, or a divisor of it.
POOLS = 4
# With more passes over the text than this, held-out loss starts to measure memorising.
MAX_EPOCHS = 4
CALIBRATION_TOKENS = 65_536
# This is three times the usual rate, because these runs are short.
CHOICE_BIAS_RATE = 3e-3


def language_task(
    tokens: Tokens,
    preset: presets.Preset,
    device: torch.device,
    mesh: DeviceMesh | None = None,
    backend: Backend = "auto",
    *,
    variants: Sequence[str] = presets.DEFAULT_VARIANTS,
    compiled: bool = False,
) -> Task:
    """On a mesh, each rank takes a batch of the preset's size, so capacities stay the same."""
    rank, world = (0, 1) if mesh is None else (mesh.get_rank(), mesh.size())
    config, steps = replace(preset.model, vocabulary=tokens.vocabulary), preset.steps
    ep_size = 1 if mesh is None else mesh["ep"].size()

    def options_of(variant: str) -> dict[str, Any]:
        options = presets.parse_variant(variant)
        pools = ep_size if ep_size > 1 else math.gcd(config.num_experts, POOLS)
        return {"pools": pools} | options if options.get("replicas") else options

    for name in variants:
        try:
            layer = capmoe.MoE(**config.moe_sizes | options_of(name), device="meta")
            if ep_size > 1 and layer.pools:
                check_whole_pools(layer.pools, ep_size, layer.replicas)
            if layer.balance == "global" and world * preset.accumulate == 1:
                raise ValueError("a step is one batch, so give --accumulate or several ranks")
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot train the variant {name!r}: {error}") from None
    corpus = Corpus(tokens, context=config.context, batch_size=preset.batch_size)
    batch_tokens = preset.batch_size * config.context
    rank_batches = steps * preset.accumulate
    epochs = rank_batches * world * batch_tokens / corpus.train_tokens
    if epochs > MAX_EPOCHS and rank == 0:
        print(
            f"Each run reads the text {epochs:.0f} times and may memorise it; "
            "give more --text or fewer --steps.",
            file=sys.stderr,
        )
    loss_of = partial(next_token_loss, bf16_on_cpu=preset.bf16_on_cpu)

    def build(run: Run) -> LanguageModel:
        options = options_of(run.variant)
        with device:
            return LanguageModel(
                config, capacity_factor=run.capacity_factor, backend=backend, **options
            )

    def train(run: Run) -> LanguageModel:
        if presets.PLACED in presets.parts_of(run.variant):
            raise ValueError(f"a sweep no longer places, so it cannot train {run.variant!r}")
        model = build(run)
        if mesh is not None and ep_size > 1:
            expert_parallel(model, mesh, dim="ep", max_tokens=batch_tokens)
        wrapped: nn.Module = model if mesh is None else nn.parallel.DistributedDataParallel(model)
        if compiled:
            torch.compiler.reset()  # otherwise each run would count towards the recompile limit
            wrapped = cast(nn.Module, torch.compile(wrapped))
        windows_at = corpus.training_batches(rank_batches, run.seed, rank, world)

        def batch_at(number: int) -> Tensor:
            batch, cuda = windows_at(number % rank_batches), device.type == "cuda"
            # From pinned memory, the copy does not wait for the GPU's earlier work.
            return batch.pin_memory().to(device, non_blocking=True) if cuda else batch

        train_model(
            wrapped,
            batch_at,
            steps=steps,
            learning_rate=preset.learning_rate,
            loss_of=loss_of,
            accumulate=preset.accumulate,
            run=run,
        )
        if mesh is not None:  # the first rank measures the model alone, so it needs all the experts
            state = {key: full_tensor(tensor) for key, tensor in model.state_dict().items()}
            model = build(run)
            model.load_state_dict(state)
        if presets.CALIBRATED in presets.parts_of(run.variant):
            count = max(min(CALIBRATION_TOKENS // (world * batch_tokens), rank_batches), 1)
            batches = [batch_at(number) for number in range(count)]
            capmoe.calibrate(model, batches, forward=loss_of, max_tokens=CALIBRATION_TOKENS)
        return model

    sizes = asdict(replace(preset, model=config))
    # Settings that 0.1.0 lacked are recorded only when they are set, so that its results resume.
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
        # The first drops far too much even at the largest factor, and the second needs no more.
        only_at={"unbalanced": FACTORS[-1:], presets.REPLICATED: FACTORS[:1]},
        control=True,
        controls=presets.controls_of(variants),
        seeds=SEEDS,
        settings={
            **sizes.pop("model"),
            **sizes,
            # Every variant is recorded, so that adding one to a finished sweep reuses its runs.
            **{f"variant {name}": options for name, options in presets.NAMED_VARIANTS.items()},
            "choice_bias_rate": CHOICE_BIAS_RATE,
            "device": device.type,
            **({} if backend == "auto" else {"backend": backend}),
            **({"compile": True} if compiled else {}),
            **({} if mesh is None else {"ranks": world, "expert_parallel": ep_size}),
            **tokens.fingerprint,
        },
    )


def train_model(
    model: nn.Module,
    batch_at: Callable[[int], Tensor],
    *,
    steps: int,
    learning_rate: float,
    loss_of: Callable[[nn.Module, Tensor], Tensor] = next_token_loss,
    accumulate: int = 1,
    run: Run | None = None,
) -> Tensor:
    """Train, resuming from `run`'s checkpoint if it has one, and return each new step's loss.

    A step takes `accumulate` batches. Only logging reads a value from the device, so the host can
    run ahead of a GPU.
    """
    run = run or Run(variant="", capacity_factor=None, seed=0)
    # The norms' weights do not decay, and a fused step cannot mix sharded and plain tensors.
    groups: dict[tuple[float, bool], list[Tensor]] = {}
    for parameter in model.parameters():
        kind = (0.1 if parameter.ndim > 1 else 0.0, isinstance(parameter, DTensor))
        groups.setdefault(kind, []).append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": group, "weight_decay": decay} for (decay, _), group in groups.items()],
        betas=(0.9, 0.95),
        fused=True,
    )
    layers = [module for module in model.modules() if isinstance(module, capmoe.MoE)]
    biased = any(layer.choice_bias for layer in layers)
    is_global = any(layer.balance == "global" for layer in layers)
    model.train()
    losses = []
    for step in run.steps(steps, model, optimizer):
        lr_scale = _schedule(step, steps)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * lr_scale
        with capmoe.global_batch(model) if is_global else nullcontext():
            for number in range(step * accumulate, (step + 1) * accumulate):
                loss = loss_of(model, batch_at(number))
                ((loss + capmoe.aux_loss(model)) / accumulate).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if biased:
            # Each update has a fixed size, so the bias settles only if the rate decays.
            capmoe.update_choice_bias(model, CHOICE_BIAS_RATE * lr_scale)
        run.log(model, loss)
        losses.append(loss.detach())
    return torch.stack(losses)


def _schedule(step: int, steps: int) -> float:
    """Warm up over the first twentieth of the steps, and decay to zero over the last half."""
    return min(1.0, (step + 1) / (steps / 20), (steps - step) / (steps / 2))


@contextmanager
def deterministic() -> Iterator[None]:
    """Make attention and cuBLAS deterministic on CUDA. The MoE layers always are."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options = torch.utils.deterministic
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fill = options.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    # Filling every new buffer with NaN would add to the times that the sweep reports.
    options.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        options.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
