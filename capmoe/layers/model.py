"""Functions over all the MoE layers of a model."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from capmoe.core.checks import as_bool_mask
from capmoe.core.stats import Stats
from capmoe.layers import totals
from capmoe.layers.call import Call
from capmoe.layers.context import masked
from capmoe.layers.moe import MoE
from capmoe.layers.totals import NamedCall


def layers_in(model: nn.Module) -> list[MoE]:
    return [module for module in model.modules() if isinstance(module, MoE)]


def moe_layers(model: nn.Module) -> dict[str, MoE]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
    if not layers:
        raise ValueError(
            f"model must hold a capmoe.MoE layer, but this {type(model).__name__} has no MoE layer"
        )
    return layers


def device_of(layers: dict[str, MoE]) -> torch.device:
    """The device for values that belong to all these layers: that of the first."""
    return next(iter(layers.values())).compute_device


def _latest_calls(layers: dict[str, MoE]) -> list[NamedCall]:
    latest = {name: layer.calls.watched_latest() for name, layer in layers.items()}
    return [
        NamedCall(name, layers[name], call) for name, call in latest.items() if call is not None
    ]


def aux_loss(model: nn.Module) -> Tensor:
    """The weighted balance and z-losses, summed over the model's MoE layers.

    Call it between forward and backward. It holds each layer's latest call, so a layer that runs
    twice before one backward is an error: use `collect` for that.
    """
    layers = moe_layers(model)
    latest, trained = _latest_calls(layers), torch.is_grad_enabled()
    others_train = any(each.call.grad_enabled for each in latest)
    for _, layer, call in latest:
        if trained and layer.training and _has_lost_its_gradient(call, layer, others_train):
            totals.refuse_lost_gradient(layer)
    calls = []
    for name, layer, call in totals.of_the_latest_step(latest):
        is_a_validation = not (call.is_for_training or call.training)
        if not call.finished and not (is_a_validation and trained and layer.training):
            calls.append(NamedCall(name, layer, call))
    for _, layer, call in calls:
        if trained and (layer.balance_weight or layer.z_weight):
            layer.calls.note_counted(call)
    return totals.weighted_loss(calls, layers)


def _has_lost_its_gradient(call: Call, layer: MoE, others_train: bool) -> bool:
    """A call with gradients off is harmless if it is a validation, or this step skips its layer."""
    if call.grad_enabled:
        return False
    if call.reentrant or call.replaced_a_gradient:
        return True
    skipped = others_train and not call.compiled
    router = () if layer.gate is None else layer.gate.parameters()
    return call.training and not skipped and any(weight.requires_grad for weight in router)


def stats(model: nn.Module) -> Stats:
    """The counts of each MoE layer's latest call, summed, less layers that training has skipped."""
    return totals.summed_stats(totals.of_the_latest_step(_latest_calls(moe_layers(model))))


def metrics(model: nn.Module) -> dict[str, Tensor]:
    """Detached scalars for a logger, of the calls that `stats` counts: overall and for each layer.

    The keys are "moe/KEY" and "moe/LAYER/KEY", for drop_rate, reroute_rate, busiest_pool,
    max_load_ratio, idle_experts, balance_loss and z_loss.
    """
    return totals.metrics_of(totals.of_the_latest_step(_latest_calls(moe_layers(model))))


@contextlib.contextmanager
def padding_mask(model: nn.Module, mask: Tensor | None) -> Iterator[None]:
    """Supply `mask`, true for a real token, to every MoE layer that is called without one."""
    layers = [layer.calls for layer in moe_layers(model).values()]
    # A copy, so that a caller who refills the tensor cannot change a later recomputation.
    with masked(layers, None if mask is None else as_bool_mask(mask).clone()):
        yield
