"""Which calls count, and their losses, counts and metrics."""

import functools
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from capmoe.core.stats import Stats
from capmoe.layers.call import Call
from capmoe.layers.moe import MoE


class NamedCall(NamedTuple):
    name: str
    layer: MoE
    call: Call


def of_the_latest_step(calls: list[NamedCall]) -> list[NamedCall]:
    """The one rule for which calls count.

    While some await backward, those are the step. Otherwise it is the calls that the last backward
    pass ran through, and those that none will.
    """
    if any(call.awaits_backward or call.reentrant for _, _, call in calls):
        return [each for each in calls if each.call.is_for_training and not each.call.finished]
    backwards = [call.finished_by for _, _, call in calls if call.finished_by is not None]
    if not backwards:
        return calls
    return [
        NamedCall(name, layer, call)
        for name, layer, call in calls
        if call.finished_by in (None, max(backwards))
        and (call.is_for_training or not layer.training)
    ]


def _sum(values: list[Tensor]) -> Tensor:
    """A model's layers may be on several devices."""
    return functools.reduce(lambda total, value: total + value.to(total.device), values)


def _count_in_global_batches(calls: list[NamedCall]) -> None:
    """Each training call counts once, when its loss is first read."""
    new = [
        (layer, call)
        for _, layer, call in calls
        if layer.balance == "global" and layer.balance_weight and call.global_load is None
        if call.training and call.grad_enabled
    ]
    while new:
        if (batch := new[0][0].calls.global_batch) is None:
            raise RuntimeError(
                "balance='global' must know where an optimizer step ends: put each step's "
                "micro-batches, and their aux_loss, inside `with capmoe.global_batch(model):`"
            )
        batch.add([(layer, call) for layer, call in new if layer.calls.global_batch is batch])
        new = [(layer, call) for layer, call in new if layer.calls.global_batch is not batch]


def weighted_loss(calls: list[NamedCall], layers: dict[str, MoE]) -> Tensor:
    terms = []
    _count_in_global_batches(calls)
    for name, layer, call in calls:
        if layer.balance_weight and layer.gate is None:
            raise ValueError(
                f"balance_weight needs a router's logits, and {name} is handed only its choices: "
                "set it to 0, and use the model's own auxiliary loss if it has one"
            )
        if call.reentrant and call.training and torch.is_grad_enabled():
            refuse_lost_gradient(layer)
        if layer.balance_weight:
            terms.append(layer.balance_weight * call.balance_loss)
        if layer.z_weight:
            terms.append(layer.z_weight * call.routed.z_loss)
    if terms:
        return _sum(terms)
    return torch.zeros((), device=next(iter(layers.values())).compute_device)


def refuse_lost_gradient(layer: MoE) -> None:
    if layer.balance_weight or layer.z_weight:
        raise RuntimeError(
            "the auxiliary loss has lost its gradient, because an MoE layer's forward pass ran "
            "with gradients off: checkpoint with use_reentrant=False, and put only the training "
            "pass inside capmoe.collect, or call aux_loss before any pass under torch.no_grad()"
        )


def summed_stats(calls: list[NamedCall]) -> Stats:
    if not calls:
        raise RuntimeError("stats needs a forward pass, and no MoE layer of the model has run one")
    return functools.reduce(operator.add, [call.stats() for _, _, call in calls])


def metrics_of(calls: list[NamedCall]) -> dict[str, Tensor]:
    total, by_layer = summed_stats(calls), {}
    for name in dict.fromkeys(name for name, _, _ in calls):
        own = [each for each in calls if each.name == name]
        stats = summed_stats(own)
        by_layer[name] = {
            **rates(stats),
            "max_load_ratio": stats.load.max() * len(stats.load) / stats.assignments.clamp(min=1),
            "idle_experts": (stats.load == 0).sum(),
            **_mean_losses(own),
        }

    def of_layers(key: str) -> Tensor:
        return torch.stack([found[key].to(total.load.device) for found in by_layer.values()])

    overall = {
        **rates(total),
        "max_load_ratio": of_layers("max_load_ratio").max(),
        "idle_experts": of_layers("idle_experts").sum(),
        **_mean_losses(calls),
    }
    flat = {f"moe/{key}": value for key, value in overall.items()}
    for name, found in by_layer.items():
        if name:  # otherwise the model is this one layer
            flat |= {f"moe/{name}/{key}": value for key, value in found.items()}
    return flat


def rates(stats: Stats) -> dict[str, Tensor]:
    return {name: getattr(stats, name) for name in ("drop_rate", "reroute_rate", "busiest_pool")}


def _mean_losses(calls: list[NamedCall]) -> dict[str, Tensor]:
    if not (calls := [each for each in calls if each.layer.gate is not None]):
        return {}
    losses = {
        "balance_loss": [call.balance_loss for _, _, call in calls],
        "z_loss": [call.routed.z_loss for _, _, call in calls],
    }
    return {key: _sum([x.detach() for x in each]) / len(calls) for key, each in losses.items()}
