"""Functions over all the MoE layers of a model."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from capmoe.core.checks import as_bool_mask
from capmoe.core.stats import Stats
from capmoe.layers import totals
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


def _latest_calls(layers: dict[str, MoE]) -> list[NamedCall]:
    found = []
    for name, layer in layers.items():
        if (call := layer._calls.latest) is not None:
            call.watch()
            found.append(NamedCall(name, layer, call))
    return found


def aux_loss(model: nn.Module) -> Tensor:
    """The weighted balance and z-losses, summed over the model's MoE layers.

    A layer's latest call counts until backward has run through it. Where that is not what a step
    is, as with a layer that is called twice, use `collect`.
    """
    layers = moe_layers(model)
    calls = _latest_calls(layers)
    others_train, counted = any(each.call.grad_enabled for each in calls), []
    for each in calls:
        _, layer, call = each
        if layer.training and torch.is_grad_enabled() and not call.grad_enabled:
            if call.reentrant or call.replaced_a_gradient:
                totals.refuse_lost_gradient(layer)
            if not call.training or (others_train and not call.compiled):
                continue  # a validation, say, of a layer that this step has skipped
            if any(weight.requires_grad for weight in layer.gate.parameters()):
                totals.refuse_lost_gradient(layer)
        if not call.finished:
            counted.append(each)
    return totals.weighted_loss(counted, layers)


def _calls_of_the_latest_step(model: nn.Module) -> list[NamedCall]:
    calls = _latest_calls(moe_layers(model))
    if any(call.awaits_backward for _, _, call in calls):
        return [each for each in calls if each.call.grad_enabled and not each.call.finished]
    backwards = [call.finished_by for _, _, call in calls if call.finished_by is not None]
    if not backwards:
        return calls
    return [
        NamedCall(name, layer, call)
        for name, layer, call in calls
        if call.finished_by in (None, max(backwards)) and (call.training or not layer.training)
    ]


def stats(model: nn.Module) -> Stats:
    """The counts of each MoE layer's latest call, summed, less layers that training has skipped."""
    return totals.summed_stats(_calls_of_the_latest_step(model))


def metrics(model: nn.Module) -> dict[str, Tensor]:
    """Detached scalars for a logger, of the calls that `stats` counts: overall and for each layer.

    The keys are "moe/KEY" and "moe/LAYER/KEY", for drop_rate, reroute_rate, max_load_ratio,
    idle_experts, balance_loss and z_loss.
    """
    return totals.metrics_of(_calls_of_the_latest_step(model))


@contextlib.contextmanager
def padding_mask(model: nn.Module, mask: Tensor | None) -> Iterator[None]:
    """Supply `mask`, true for a real token, to every MoE layer that is called without one."""
    layers = [layer._calls for layer in moe_layers(model).values()]
    # A copy, so that a caller who refills the tensor cannot change a later recomputation.
    with masked(layers, None if mask is None else as_bool_mask(mask).clone()):
        yield
