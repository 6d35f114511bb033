"""Trying an order on a router that is not ours, which may know its experts by more than its rows.

The router is copied in fp32, where ties are rare, and run on what the model gives it.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.ranks import full_tensor
from capmoe.core.state import forked_rng
from capmoe.frontiers.measure import Forward, evaluating, run_batch
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import Router
from capmoe.placement.moves import block_of, indexed_tensors

# One token in this many may differ, since two of its scores can be within rounding of each other.
TOKENS_PER_TIE = 1000


def problems_with(
    model: nn.Module, orders: dict[str, Tensor], batches: Iterable[Any], forward: Forward | None
) -> list[str]:
    """Why some layers would compute another function in these orders. Nothing changes."""
    layers = {
        name: layer
        for name, layer in moe_layers(model).items()
        if not isinstance(layer.gate, Router) and (orders[name].diff() < 0).any()
    }
    found: dict[str, str | None] = {}

    def rehearse(name: str, router: nn.Module, args: Any, kwargs: Any) -> None:
        if name not in found:
            block = block_of(model, name)
            found[name] = _problem(layers[name], block, router, orders[name], args, kwargs)

    with evaluating(model), contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            router, hook = _router(layer, block_of(model, name)), functools.partial(rehearse, name)
            stack.enter_context(router.register_forward_pre_hook(hook, with_kwargs=True))
        for batch in batches if layers else ():
            run_batch(model, batch, forward)
    unseen = "cannot be checked, as no held-out batch reaches it"
    return [
        f"cannot place {name or 'the layer'}: renumbering its router's rows {problem}"
        for name in layers
        if (problem := found.get(name, unseen))
    ]


def _router(layer: MoE, block: Any) -> nn.Module:
    """Much of a model's own routing is in its block, unless that is the whole decoder layer."""
    if layer.has_logits:
        return layer.gate
    return block.router if hasattr(block, "self_attn") else block


def _problem(
    layer: MoE, block: Any, router: nn.Module, order: Tensor, args: Any, kwargs: Any
) -> str | None:
    rules = indexed_tensors(layer, block)
    args, kwargs = [*map(_in_fp32, args)], {key: _in_fp32(each) for key, each in kwargs.items()}

    def moved(tensor: Tensor) -> Tensor:
        whole = _in_fp32(tensor)
        return rules[tensor](whole, order.to(whole.device)) if tensor in rules else whole

    def scores(value_of: Callable[[Tensor], Tensor]) -> Tensor:
        with forked_rng(0), torch.autocast(layer.compute_device.type, enabled=False):
            try:
                output = _copy(router, block.experts, value_of).forward(*args, **kwargs)
            except _Chosen as chosen:
                output = chosen.args
        return _by_expert(output, len(order)).nan_to_num(0, 0, 0)

    try:
        before, after = scores(_in_fp32), scores(moved)
    except (TypeError, RuntimeError, AttributeError) as error:
        return f"cannot be checked, as the router fails alone: {error}"
    gaps = (after - before[:, order.to(before.device)]).norm(dim=1)
    differing = (gaps > 1e-4 * before.norm(dim=1)).sum()
    return "changes what it computes" if differing > len(gaps) // TOKENS_PER_TIE else None


class _Chosen(Exception):
    """Holds what a block gives to its experts."""


class _NoExperts(nn.Module):
    def forward(self, _tokens: Tensor, *args: Any, **kwargs: Any) -> None:
        raise _Chosen(*args, *kwargs.values())


def _in_fp32(value: Any) -> Any:
    value = full_tensor(value)
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _copy(module: Any, experts: nn.Module, value_of: Callable[[Tensor], Tensor]) -> Any:
    """Without hooks or wrappers, which would put the original's weights back."""
    if module is None or module is experts:
        return None if module is None else _NoExperts()
    made = object.__new__(type(module))
    state = {key: each for key, each in vars(module).items() if key != "forward"}
    state |= {key: OrderedDict() for key in state if key.endswith("_hooks")}
    for kind in ("_parameters", "_buffers"):
        state[kind] = {key: t if t is None else value_of(t) for key, t in state[kind].items()}
    state["_modules"] = {k: _copy(part, experts, value_of) for k, part in module._modules.items()}
    vars(made).update(state)
    return made


def _by_expert(output: Any, count: int) -> Tensor:
    """[T, E]: a router's logits, or else its gates, with zeros for the experts not chosen."""
    if isinstance(output, Tensor):
        return output
    experts = next(each for each in output if not each.is_floating_point())
    gates = [each for each in output if each.is_floating_point() and each.shape == experts.shape]
    scores = gates[-1].new_zeros(len(experts), count + 1)
    return scores.scatter_add_(1, experts.long().clamp(max=count), gates[-1])[:, :count]
