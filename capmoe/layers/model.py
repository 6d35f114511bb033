"""Functions over all the MoE layers of a model."""

import contextlib
import functools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from capmoe.capacity import as_ratio
from capmoe.checks import as_bool_mask
from capmoe.counts import Stats
from capmoe.layers.latest import LatestPass
from capmoe.layers.moe import MoE
from capmoe.layers.padding import Block


def moe_layers(model: nn.Module) -> dict[str, MoE]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
    if not layers:
        raise ValueError(
            f"model must hold a capmoe.MoE layer, but this {type(model).__name__} has no MoE layer"
        )
    return layers


def _latest_passes(model: nn.Module) -> list[tuple[MoE, LatestPass]]:
    passes = [(layer, layer._latest) for layer in moe_layers(model).values()]
    return [(layer, latest) for layer, latest in passes if latest and not latest.skipped]


def _this_step(model: nn.Module) -> list[tuple[MoE, LatestPass]]:
    """The latest passes, less those of layers that have been skipped since.

    A pass ages when `aux_loss` sums it, when backward frees it, and when the layer changes mode.
    Only the youngest are of this step.
    """
    passes = _latest_passes(model)
    ages = [
        (latest.summed_for == id(model)) + latest.spent + 2 * (latest.training != layer.training)
        for layer, latest in passes
    ]
    youngest = min(ages) if ages else 0
    return [found for found, age in zip(passes, ages, strict=True) if age == youngest]


def aux_loss(model: nn.Module) -> Tensor:
    """The weighted balance and z-losses of this step, summed over the model's MoE layers.

    Each layer gives its latest forward pass; one that was skipped adds nothing. Call it between
    forward and backward.
    """
    passes = _this_step(model)
    terms = []
    for layer, latest in passes:
        if latest.spent and latest.summed_for is not None:
            continue  # every layer was skipped
        if layer.balance_weight or layer.z_weight:
            _check_has_gradient(layer, latest)
        if layer.balance_weight:
            terms.append(layer.balance_weight * latest.balance_loss)
        if layer.z_weight:
            terms.append(layer.z_weight * latest.z_loss)

    for layer, latest in _latest_passes(model):
        latest.skipped = not any(layer is current for current, _ in passes)
        latest.summed_for = id(model)
        latest.watch()
    if not terms:
        weight = next(iter(moe_layers(model).values())).gate.weight
        return torch.zeros((), device=weight.device)
    return functools.reduce(lambda total, term: total + term.to(total.device), terms)


def _check_has_gradient(layer: MoE, latest: LatestPass) -> None:
    wants_gradient = latest.training and torch.is_grad_enabled() and layer.gate.weight.requires_grad
    if wants_gradient and not latest.grad_enabled:
        raise RuntimeError(
            "the auxiliary loss has lost its gradient, because an MoE layer in training mode ran "
            "with gradients off: checkpoint with use_reentrant=False, or, if the forward pass was "
            "under torch.no_grad(), call aux_loss there too"
        )


def stats(model: nn.Module) -> Stats:
    """The counts of the latest forward pass, summed over the model's MoE layers."""
    passes = _this_step(model)
    if not passes:
        raise RuntimeError("stats needs a forward pass, and no MoE layer of the model has run one")
    return functools.reduce(operator.add, [latest.stats() for _, latest in passes])


@contextlib.contextmanager
def padding_mask(model: nn.Module, mask: Tensor | None) -> Iterator[None]:
    """Supply `mask`, true for a real token, to every MoE layer that is called without one."""
    layers = moe_layers(model).values()
    # A copy, so that a caller who refills the tensor cannot change a later recomputation.
    block = Block.open(None if mask is None else as_bool_mask(mask).clone())
    for layer in layers:
        layer._masks.enter(block)
    try:
        yield
    finally:
        for layer in layers:
            layer._masks.exit(layer._latest)


@contextlib.contextmanager
def trial(model: nn.Module, factor: float | None) -> Iterator[list[tuple[str, Stats]]]:
    """Run the model in eval mode at one factor, list every layer call, and leave no trace."""
    as_ratio(factor)
    calls: list[tuple[str, Stats]] = []
    with contextlib.ExitStack() as undo:

        def change(module: nn.Module, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for name, layer in moe_layers(model).items():
            change(layer, "eval_capacity_factor", factor)
            change(layer, "_warned", True)
            change(layer, "_latest", None)
            undo.enter_context(
                layer.register_forward_hook(
                    lambda layer, *_, name=name: calls.append((name, layer.stats))
                )
            )
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield calls
