"""Functions over all the MoE layers of a model."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from capmoe._compat import compiler_is_loaded
from capmoe.core.capacity import as_ratio
from capmoe.core.checks import as_bool_mask
from capmoe.core.stats import Stats
from capmoe.layers import totals
from capmoe.layers.context import Calls, masked
from capmoe.layers.moe import MoE
from capmoe.layers.totals import NamedCall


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
        call = layer._calls.latest
        assert call is not None
        calls.append((name, call.stats()))
        if observe is not None:
            y = output if isinstance(output, Tensor) else output[0]
            slots, mask = call.slots, layer._calls.mask()
            if call.placed_padding and mask is not None:
                slots = slots.where(mask.reshape(-1, 1).to(slots.device), -1)
            observe(name, y.shape[:-1], slots)

    with contextlib.ExitStack() as undo:

        def change(module: nn.Module | Calls, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for name, layer in moe_layers(model).items():
            change(layer, "eval_capacity_factor", factor)
            change(layer, "_warned", True)
            change(layer._calls, "latest", None)
            if causal:
                change(layer, "priority", "position")
                change(layer, "reroute", 0)
            undo.enter_context(layer.register_forward_hook(functools.partial(note, name)))
        if compiler_is_loaded():  # compiled code would skip the hooks, or recompile
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield calls
