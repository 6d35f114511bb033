"""Which calls make up a step, and the sums of their losses and statistics."""

import functools
import operator
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from capmoe.core.stats import Stats
from capmoe.layers.model import device_of, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.records import CallRecord


class LayerCall(NamedTuple):
    name: str
    layer: MoE
    record: CallRecord


def aux_loss(model: nn.Module) -> Tensor:
    """The weighted balance and z-losses, summed over the model's MoE layers.

    Call it between forward and backward. It holds each layer's latest call, so a layer that runs
    twice before one backward is an error. Use `collect` for that.
    """
    layers = moe_layers(model)
    latest, is_trained = _latest_calls(layers), torch.is_grad_enabled()
    others_train = any(call.record.grad_enabled for call in latest)
    for _, layer, record in latest:
        if is_trained and layer.training and _has_lost_its_gradient(record, layer, others_train):
            _refuse_lost_gradient(layer)
    calls = calls_of_step(latest, "loss")
    for _, layer, record in calls:
        if is_trained and (layer.balance_weight or layer.z_weight):
            layer.state.note_taken_by_aux_loss(record)
    return weighted_loss(calls, layers)


def stats(model: nn.Module) -> Stats:
    """The sum of each MoE layer's latest counts, without layers that the latest step skipped."""
    return summed_stats(calls_of_step(_latest_calls(moe_layers(model)), "statistics"))


def metrics(model: nn.Module) -> dict[str, Tensor]:
    """Detached scalars for a logger, overall and for each layer, of the calls that `stats` counts.

    The keys are "moe/KEY" and "moe/LAYER/KEY", for drop_rate, reroute_rate, move_rate,
    busiest_pool, busiest_device, max_load_ratio, idle_experts, balance_loss and z_loss.
    """
    return metrics_of(calls_of_step(_latest_calls(moe_layers(model)), "statistics"))


def _latest_calls(layers: dict[str, MoE]) -> list[LayerCall]:
    records = {name: layer.state.watched_latest() for name, layer in layers.items()}
    return [LayerCall(name, layers[name], r) for name, r in records.items() if r is not None]


def calls_of_step(
    calls: list[LayerCall], use: Literal["statistics", "loss", "backward"]
) -> list[LayerCall]:
    """The calls that belong to the latest step. Everything that reads a step uses this rule.

    While some calls await backward, the step is the calls that the next backward pass will train.
    Otherwise, the statistics cover the calls that the last backward pass trained, and the calls
    that none will. The loss leaves out what backward has finished, and also a validation pass of a
    layer that is back in training mode.
    """
    if use == "backward" or any(r.awaits_backward or r.reentrant for _, _, r in calls):
        return [call for call in calls if call.record.is_for_training and not call.record.finished]
    backwards = [record.finished_by for _, _, record in calls if record.finished_by is not None]
    if backwards:
        calls = [
            call
            for call in calls
            if call.record.finished_by in (None, max(backwards))
            and (call.record.is_for_training or not call.layer.training)
        ]
    if use == "statistics":
        return calls
    return [
        LayerCall(name, layer, record)
        for name, layer, record in calls
        if not record.finished
        if record.is_for_training
        or record.training
        or not (layer.training and torch.is_grad_enabled())
    ]


def _has_lost_its_gradient(record: CallRecord, layer: MoE, others_train: bool) -> bool:
    """A call with gradients off is harmless if it is a validation, or this step skips its layer."""
    if record.grad_enabled:
        return False
    if record.reentrant or record.hid_a_pending_call:
        return True
    was_skipped = others_train and not record.compiled
    router = layer.gate.parameters() if layer.has_logits else ()
    return record.training and not was_skipped and any(weight.requires_grad for weight in router)


def _refuse_lost_gradient(layer: MoE) -> None:
    if layer.balance_weight or layer.z_weight:
        raise RuntimeError(
            "the auxiliary loss has lost its gradient, because an MoE layer's forward pass ran "
            "with gradients off: checkpoint with use_reentrant=False, and put only the training "
            "pass inside capmoe.collect, or call aux_loss before any pass under torch.no_grad()"
        )


def _count_in_global_batches(calls: list[LayerCall]) -> None:
    """Add each training call to its global batch, once, when its loss is first read."""
    uncounted = [
        (layer.state.scope().global_batch, (layer, record))
        for _, layer, record in calls
        if layer.balance == "global" and layer.balance_weight and record.global_load is None
        if record.training and record.grad_enabled
    ]
    while uncounted:
        if (batch := uncounted[0][0]) is None:
            raise RuntimeError(
                "balance='global' must know where an optimizer step ends: put each step's "
                "micro-batches, and their aux_loss, inside `with capmoe.global_batch(model):`"
            )
        batch.add([call for owner, call in uncounted if owner is batch])
        uncounted = [(owner, call) for owner, call in uncounted if owner is not batch]


def _sum(values: Iterable[Tensor]) -> Tensor:
    """The sum on the first value's device, since a model's layers may be on several."""
    return functools.reduce(lambda total, value: total + value.to(total.device), values)


def weighted_loss(calls: list[LayerCall], layers: dict[str, MoE]) -> Tensor:
    terms = []
    _count_in_global_batches(calls)
    for name, layer, record in calls:
        if record.reentrant and record.training and torch.is_grad_enabled():
            _refuse_lost_gradient(layer)
        if layer.balance_weight:
            remedy = "set it to 0, and use the model's own auxiliary loss if it has one"
            layer.require_logits("balance_weight", name, remedy)
            terms.append(layer.balance_weight * record.balance_loss)
        if layer.z_weight:
            terms.append(layer.z_weight * record.routed.z_loss)
    return _sum(terms) if terms else torch.zeros((), device=device_of(layers))


def summed_stats(calls: list[LayerCall]) -> Stats:
    if not calls:
        raise RuntimeError("stats needs a forward pass, and no MoE layer of the model has run one")
    return functools.reduce(operator.add, [call.record.stats() for call in calls])


def metrics_of(calls: list[LayerCall]) -> dict[str, Tensor]:
    total, by_layer = summed_stats(calls), {}
    for name in dict.fromkeys(call.name for call in calls):
        layer_calls = [call for call in calls if call.name == name]
        counts = summed_stats(layer_calls)
        load = counts.load
        by_layer[name] = {
            **rates(counts),
            "max_load_ratio": load.max() * len(load) / counts.assignments.clamp(min=1),
            "idle_experts": (load == 0).sum(),
            **_mean_losses(layer_calls),
        }

    ratios, idle = (
        torch.stack([values[key].to(total.load.device) for values in by_layer.values()])
        for key in ("max_load_ratio", "idle_experts")
    )
    overall = rates(total) | {"max_load_ratio": ratios.max(), "idle_experts": idle.sum()}
    flat = {f"moe/{key}": value for key, value in (overall | _mean_losses(calls)).items()}
    for name, values in by_layer.items():
        if name:  # the name is empty if the model is just this one layer
            flat |= {f"moe/{name}/{key}": value for key, value in values.items()}
    return flat


def rates(counts: Stats) -> dict[str, Tensor]:
    names = ("drop_rate", "reroute_rate", "move_rate", "busiest_pool", "busiest_device")
    return {name: getattr(counts, name) for name in names}


def _mean_losses(calls: list[LayerCall]) -> dict[str, Tensor]:
    if not (records := [call.record for call in calls if call.layer.has_logits]):
        return {}
    return {
        "balance_loss": _sum([record.balance_loss.detach() for record in records]) / len(records),
        "z_loss": _sum([record.routed.z_loss.detach() for record in records]) / len(records),
    }
