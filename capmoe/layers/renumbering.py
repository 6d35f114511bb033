"""Renumbering experts in the order of their layout, for an export or for `expert_parallel`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import Router
from capmoe.layers.router_check import TABLE, check_router

Orders = Mapping[MoE, Sequence[int] | None]  # the expert that is to get each number
Rules = dict[Tensor, Callable[[Tensor], Tensor]]  # each function renumbers its tensor's values
ROUTERS = ("gate", "router", "balancer")


def renumbered_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """A state dict in which each layer's experts are numbered in the order of its `layout`.

    In a model without layouts, it gives the same outputs and the same pools. `model` does not
    change. As with `state_dict`, the tensors that need no renumbering are not copied.
    """
    state = model.state_dict(keep_vars=True)
    rules = checked_rules(model, layouts_of(model))
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    if rules.keys() - set(tensors.values()):
        raise ValueError(
            "cannot renumber the model: its state dict lacks a tensor that is indexed by expert, "
            "such as a buffer that is not persistent"
        )
    renumbered = {tensor: rule(tensor.detach()) for tensor, rule in rules.items()}
    state.update({key: renumbered.get(value, value).detach() for key, value in tensors.items()})
    return state


@torch.no_grad()
def renumber_in_place(model: nn.Module, orders: Orders) -> None:
    """The layers in `orders` lose their layouts. A refusal leaves the model as it was."""
    for tensor, rule in checked_rules(model, orders).items():
        tensor.copy_(rule(tensor))
    for layer, order in orders.items():
        layer.layout = None
        if order is not None and list(order) != sorted(order):
            layer.expert_bias.renumber(list(order))
            before = layer.original_numbers or range(layer.num_experts)
            layer.original_numbers = tuple(before[n] for n in order)


def layouts_of(model: nn.Module) -> Orders:
    return {layer: layer.layout for layer in layers_in(model)}


def checked_rules(model: nn.Module, orders: Orders) -> Rules:
    """How to renumber each tensor. This raises if the model would then compute another function."""
    rules: Rules = {}
    owners: dict[Tensor, tuple[str, list[int]]] = {}
    for name, layer in moe_layers(model).items() if any(orders.values()) else ():
        block, order = block_of(model, layer), list(orders.get(layer) or range(layer.num_experts))
        layer_rules = _rules(block, order)
        try:
            for tensor in layer_rules:
                owner, owners_order = owners.setdefault(tensor, (name, order))
                if owners_order != order:
                    raise ValueError(f"it shares weights with {owner}, which has another layout")
            if order != sorted(order):
                _check_layer(layer, block, order, layer_rules)
                rules |= layer_rules
        except ValueError as error:
            raise ValueError(f"cannot renumber {name or 'the layer'}: {error}") from None
    return rules


def _check_layer(layer: MoE, block: Any, order: list[int], rules: Rules) -> None:
    parts = (part for module in (block.experts, *_routers(block)) for part in module.modules())
    if any(hasattr(part, "base_layer") or hasattr(part, "modules_to_save") for part in parts):
        raise ValueError("an adapter wraps its experts or its router, so merge that first")
    if any(tensor.is_meta or hasattr(tensor, "device_mesh") for tensor in rules):
        raise ValueError("its weights are sharded, offloaded or on the meta device")
    for key, tensor in (*block.experts.named_parameters(), *block.experts.named_buffers()):
        # A vector of another length, such as a norm's weight, is shared by all the experts.
        is_shared = tensor.dim() < 2 and tensor.numel() not in (0, len(order))
        is_unclear = "." in key and (tensor.dim() < 2 or any(map(str.isdigit, key.split("."))))
        if not is_shared and (is_unclear or tensor not in rules):
            raise ValueError(
                f"experts.{key} is mapped from a file, or may not be indexed by expert"
            )
    groups = torch.tensor(order, device="cpu").view(router_groups(layer, block), -1)
    if (groups // groups.shape[1]).diff().any():
        raise ValueError("its layout splits one of the router's groups")
    if not isinstance(layer.gate, Router):
        check_router(layer, block, _input_width(layer, block), order, rules)


def block_of(model: nn.Module, layer: MoE) -> Any:
    """The module that holds the router and the experts. It is the layer, if that has logits."""
    if layer.has_logits:
        return layer
    owners = (module for module in model.modules() if "experts" in module._modules)
    return next(owner for owner in owners if layer in owner.get_submodule("experts").modules())


def router_groups(layer: MoE, block: nn.Module) -> int:
    """The number of groups of consecutive experts that limit a token's choices."""
    if layer.has_logits:
        options = layer.routing.resolve()
        return options.num_groups if options.limits_groups else 1
    holders = (block, *_routers(block))
    stated = (getattr(part, name, None) for part in holders for name in ("num_group", "n_group"))
    return next(filter(None, stated), 1)


def _input_width(layer: MoE, block: nn.Module) -> int:
    """A block with its own router may project the tokens to another width for its experts."""
    matrices = (p for router in _routers(block) for p in router.parameters() if p.dim() == 2)
    widths = (p.shape[1] for p in matrices if p.is_floating_point() and len(p) > 1)
    return layer.d_model if layer.has_logits else next(widths, layer.d_model)


def _routers(block: nn.Module) -> list[nn.Module]:
    return [router for name in ROUTERS if (router := block._modules.get(name)) is not None]


def _rules(block: Any, order: list[int]) -> Rules:
    """The rules for those of a block's tensors that are indexed by expert."""
    count, index = len(order), torch.tensor(order, device="cpu")
    routing = [*block.named_parameters(recurse=False), *block.named_buffers(recurse=False)]
    for router in _routers(block):
        routing += [*router.named_parameters(), *router.named_buffers()]
    # A router may score more than the experts. Those come first, and then shared or empty ones.
    scored = min((len(t) for _, t in routing if t.dim() == 2 and len(t) >= count), default=count)
    of_experts = (*block.experts.parameters(), *block.experts.buffers())
    rules: Rules = {t: partial(_by_rows, index) for t in of_experts if t.shape[:1] == (count,)}
    for name, tensor in routing:
        if name.endswith(TABLE):
            rules[tensor] = lambda table: index.argsort().to(table)[table]
        elif tensor.shape == (1, count):
            rules[tensor] = lambda row: row[:, index]
        elif tensor.shape[:1] in ((count,), (scored,)):
            rules[tensor] = partial(_by_rows, index)
    return rules


def _by_rows(index: Tensor, tensor: Tensor) -> Tensor:
    return tensor[torch.cat([index, torch.arange(len(index), len(tensor), device="cpu")])]
