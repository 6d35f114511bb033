"""Functions over all the MoE layers of a model."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from capmoe.capacity import as_ratio
from capmoe.checks import as_bool_mask
from capmoe.counts import Stats
from capmoe.layers.latest import LatestPass
from capmoe.layers.moe import MoE
from capmoe.layers.padding import Block

FINISHED = 2  # the age of a pass that is certainly of an earlier step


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


def _age(layer: MoE, latest: LatestPass, model: nn.Module) -> int:
    """Evidence that a pass is of an earlier step. Nothing tells a layer that it was skipped."""
    validation = layer.training and not latest.training and not latest.displaced_a_gradient
    plain_no_grad = not (latest.grad_enabled or latest.reentrant or latest.compiled)
    untrained = layer.training and torch.is_grad_enabled() and plain_no_grad
    if validation or (latest.spent and latest.summed_for is not None):
        return FINISHED
    return (latest.summed_for == id(model) or latest.spent) + untrained


def aux_loss(model: nn.Module) -> Tensor:
    """The weighted balance and z-losses of this step, summed over the model's MoE layers.

    Each layer gives its latest forward pass; one that was skipped adds nothing. Call it between
    forward and backward.
    """
    passes = _latest_passes(model)
    for _, latest in passes:
        latest.watch()
    ages = [_age(layer, latest, model) for layer, latest in passes]
    youngest = min([FINISHED, *ages])
    terms = []
    for (layer, latest), age in zip(passes, ages, strict=True):
        if age == youngest < FINISHED:
            terms += _weighted_losses(layer, latest)
    for (_, latest), age in zip(passes, ages, strict=True):
        latest.skipped, latest.summed_for = age > youngest, id(model)
    if not terms:
        return torch.zeros((), device=next(iter(moe_layers(model).values()))._router.weight.device)
    return functools.reduce(lambda total, term: total + term.to(total.device), terms)


def _weighted_losses(layer: MoE, latest: LatestPass) -> list[Tensor]:
    losses = ((layer.balance_weight, latest.balance_loss), (layer.z_weight, latest.z_loss))
    terms = [weight * loss for weight, loss in losses if weight]
    # Under LoRA the router is frozen, but the pass that this one replaced had a gradient.
    wanted = latest.reentrant or latest.displaced_a_gradient or layer._router.weight.requires_grad
    trains = layer.training and wanted
    if terms and trains and torch.is_grad_enabled() and not latest.grad_enabled:
        raise RuntimeError(
            "the auxiliary loss has lost its gradient, because an MoE layer's latest forward pass "
            "ran with gradients off: checkpoint with use_reentrant=False, and call aux_loss before "
            "any pass under torch.no_grad(), or under it too"
        )
    return terms


def stats(model: nn.Module) -> Stats:
    """The sum of each MoE layer's latest counts, less layers that `aux_loss` has found skipped."""
    passes = _latest_passes(model)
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
    earlier = [] if torch.compiler.is_compiling() else [layer._latest for layer in layers]
    try:
        yield
    finally:
        for layer in layers:
            layer._masks.exit(layer._latest)
    for layer, before in zip(layers, earlier, strict=False):
        if layer._latest is not None and layer._latest is not before:
            block.check_can_recompute(layer._latest)


@contextlib.contextmanager
def trial(
    model: nn.Module,
    factor: float | None,
    *,
    causal: bool = False,
    observe: Callable[[str, torch.Size, Tensor], None] | None = None,
) -> Iterator[list[tuple[str, Stats]]]:
    """Run the model in eval mode at one factor, list every layer call, and leave no trace.

    `causal` fills slots in token order, with no rerouting. `observe` gets each call's layer name,
    the leading shape of its input, and its slots.
    """
    as_ratio(factor)
    calls: list[tuple[str, Stats]] = []

    def note(name: str, layer: MoE, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        assert layer._latest is not None
        calls.append((name, layer._latest.stats()))
        if observe is not None:
            y = output if isinstance(output, Tensor) else output[0]
            observe(name, y.shape[:-1], layer._latest.slots)

    with contextlib.ExitStack() as undo:

        def change(module: nn.Module, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for name, layer in moe_layers(model).items():
            change(layer, "eval_capacity_factor", factor)
            change(layer, "_warned", True)
            change(layer, "_latest", None)
            if causal:
                change(layer, "priority", "position")
                change(layer, "reroute", 0)
            undo.enter_context(layer.register_forward_hook(functools.partial(note, name)))
        if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks, or recompile
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield calls
