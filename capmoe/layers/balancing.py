"""Balancing over a whole optimizer step: by a bias on the choice, or by the global batch's loss."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from capmoe.core.checks import check_weight
from capmoe.core.ranks import is_distributed
from capmoe.layers.choice_bias import ChoiceBias
from capmoe.layers.losses import GlobalBatch
from capmoe.layers.model import device_of, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.ranks import check_same_layers, sum_by_layer

DEFAULT_RATE = 1e-3


def update_choice_bias(
    model: nn.Module, rate: float = DEFAULT_RATE, *, group: "dist.ProcessGroup | None" = None
) -> None:
    """Move each expert's bias by `rate`: up if it was asked for less than the mean, down if more.

    Call it once for each optimizer step. It uses the load of the training passes since its last
    call, summed over the ranks of `group`, or of the whole world if torch.distributed is running.
    """
    rate = check_weight("rate", rate)
    layers = {name: layer for name, layer in moe_layers(model).items() if layer.choice_bias}
    if not layers:
        raise ValueError("model must hold an MoE layer with choice_bias=True, but it has none")
    step_biases(layers, rate, group)


def step_biases(layers: dict[str, MoE], rate: float, group: "dist.ProcessGroup | None") -> None:
    biases = [ChoiceBias(layer) for layer in layers.values()]
    demands = sum_by_layer(layers, [bias.demand() for bias in biases], group)
    for bias, demand in zip(biases, demands, strict=True):
        bias.step(rate * (demand.sum() - len(demand) * demand).sign().float())


@contextlib.contextmanager
def global_batch(model: nn.Module, *, group: "dist.ProcessGroup | None" = None) -> Iterator[None]:
    """The micro-batches of one optimizer step, for layers with `balance="global"`.

    Inside, each `aux_loss` adds its calls' loads to those so far, over the ranks of `group`, or of
    the whole world if torch.distributed is running. So all those ranks read it equally often.
    """
    layers = {name: each for name, each in moe_layers(model).items() if each.balance == "global"}
    if not layers:
        raise ValueError("model must hold an MoE layer with balance='global', but it has none")
    if any(layer.calls.global_batch is not None for layer in layers.values()):
        raise RuntimeError("a global_batch block is already open for this model")
    check_same_layers(layers, group)
    sizes = {layer: layer.num_experts for layer in layers.values()}
    ranks = (group or dist.group.WORLD) if is_distributed() else None
    batch = GlobalBatch(sizes, device_of(layers), ranks)

    def note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        stepped = {weight for each in optimizer.param_groups for weight in each["params"]}
        batch.was_stepped |= not stepped.isdisjoint(model.parameters())

    try:
        for layer in sizes:
            layer.calls.global_batch = batch
        with register_optimizer_step_post_hook(note_step):
            yield
    finally:
        for layer in sizes:
            layer.calls.global_batch = None
