"""The training loop."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import capmoe
from capmoe.parallel import clip_grad_norm_
from capmoe.sweep.task import Run
from capmoe.sweep.tasks.language.model import next_token_loss

# Three times the usual rate, since these runs are short.
CHOICE_BIAS_RATE = 3e-3


def train(
    model: nn.Module,
    batch_at: Callable[[int], Tensor],
    *,
    steps: int,
    learning_rate: float,
    loss_of: Callable[[nn.Module, Tensor], Tensor] = next_token_loss,
    accumulate: int = 1,
    run: Run | None = None,
    after_step: Callable[[int, torch.optim.Optimizer], None] | None = None,
) -> Tensor:
    """Takes the steps, from `run`'s checkpoint if it has one, and returns the losses of those.

    A step takes `accumulate` batches. Only logging reads a value from the device, so the host can
    run ahead of a GPU.
    """
    run = run or Run(variant="", capacity_factor=None, seed=0)
    # Gains do not decay, and a fused step cannot mix sharded and plain tensors.
    groups: dict[tuple[float, bool], list[Tensor]] = {}
    for parameter in model.parameters():
        kind = (0.1 if parameter.ndim > 1 else 0.0, isinstance(parameter, DTensor))
        groups.setdefault(kind, []).append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": group, "weight_decay": decay} for (decay, _), group in groups.items()],
        betas=(0.9, 0.95),
        fused=True,
    )
    biased = any(isinstance(m, capmoe.MoE) and m.choice_bias for m in model.modules())
    is_global = any(isinstance(m, capmoe.MoE) and m.balance == "global" for m in model.modules())
    model.train()
    losses = []
    for step in run.steps(steps, model, optimizer):
        pace = _schedule(step, steps)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * pace
        with capmoe.global_batch(model) if is_global else nullcontext():
            for number in range(step * accumulate, (step + 1) * accumulate):
                loss = loss_of(model, batch_at(number))
                ((loss + capmoe.aux_loss(model)) / accumulate).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if biased:
            # The bias moves by a sign, so at a constant rate it would end wherever it last swung.
            capmoe.update_choice_bias(model, CHOICE_BIAS_RATE * pace)
        run.log(model, loss)
        losses.append(loss.detach())
        if after_step is not None:
            after_step(step, optimizer)
    return torch.stack(losses)


def _schedule(step: int, steps: int) -> float:
    """Rises over the first twentieth of the steps, holds, and falls to zero over the last half."""
    return min(1.0, (step + 1) / (steps / 20), (steps - step) / (steps / 2))


@contextmanager
def deterministic() -> Iterator[None]:
    """The MoE layers repeat their bits anyway; on CUDA, attention and cuBLAS must be told to."""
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
