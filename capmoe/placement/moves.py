"""Renumbering a layer's experts, with everything that is indexed by them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.ranks import full_tensor
from capmoe.layers.experts import unwrapped
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE

Optimizers = Sequence[torch.optim.Optimizer]
ROUTERS = ("gate", "router", "balancer")
# DeepSeek-V4's first layers look a token's experts up, so this tensor's values are their numbers.
TABLE = "tid2eid"


def renumber(model: nn.Module, orders: dict[str, Tensor], optimizers: Optimizers = ()) -> None:
    """Put expert `order[i]` of each named layer at place i. A failure leaves all as it was."""
    for module in model.modules():
        if hasattr(module, "reshard"):  # FSDP may be holding gathered copies of the weights
            module.reshard()  # type: ignore[operator]
    _check_movable(model, optimizers)
    layers = moe_layers(model)
    with torch.no_grad(), contextlib.ExitStack() as undo:
        for name, order in orders.items():
            for move in _moves(layers[name], block_of(model, name), optimizers):
                move(order)
                undo.callback(move, order.argsort())
        undo.pop_all()


def _check_movable(model: nn.Module, optimizers: Optimizers) -> None:
    stepped = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    owners: dict[Tensor, str] = {}
    for name, layer in moe_layers(model).items():
        refusal, block = f"cannot place {name or 'the layer'}", block_of(model, name)
        if unwrapped(block.experts) is not block.experts:
            raise ValueError(f"{refusal}: an adapter wraps its experts, so merge that first")
        for key, tensor in block.experts.named_parameters():
            if "." in key and tensor.shape == (layer.num_experts,):
                raise ValueError(f"{refusal}: experts.{key} may or may not be indexed by expert")
        for weight in indexed_tensors(layer, block):
            if weight.is_meta:
                raise ValueError(f"{refusal}: its weights are offloaded, or on the meta device")
            if owners.setdefault(weight, name) != name:
                raise ValueError(f"{refusal}: it shares weights with {owners[weight]}")
            if optimizers and weight.requires_grad and weight not in stepped:
                raise ValueError(f"{refusal}: the optimizer does not hold all its trained weights")
            for key, value in _state_of(weight, optimizers):
                if len(value) not in (1, len(weight)):
                    raise ValueError(f"{refusal}: the optimizer's {key} has no row for each expert")


def block_of(model: nn.Module, name: str) -> Any:
    """What holds the router and the experts: the layer, unless it is handed its choices."""
    layer = moe_layers(model)[name]
    if layer.has_logits:
        return layer
    owners = (m for m in model.modules() if "experts" in m._modules)
    return next(owner for owner in owners if layer in owner.experts.modules())  # type: ignore[union-attr]


def indexed_tensors(layer: MoE, block: Any) -> dict[Tensor, Callable[[Tensor, Tensor], Tensor]]:
    """The tensors that know the experts by number, each with how it is put in another order."""
    count, routers = layer.num_experts, [getattr(block, name, None) for name in ROUTERS]
    routing = [*block.named_parameters(recurse=False), *block.named_buffers(recurse=False)]
    for router in (each for each in routers if isinstance(each, nn.Module)):
        routing += [*router.named_parameters(), *router.named_buffers()]
    # A router may score more than the experts. Those come first, and then shared or empty ones.
    scored = min((len(t) for _, t in routing if t.dim() == 2 and len(t) >= count), default=count)
    of_experts = (*block.experts.parameters(), *block.experts.buffers())
    found: dict[Tensor, Any] = {t: _by_rows for t in of_experts if t.shape[:1] == (count,)}
    for name, tensor in routing:
        if name.endswith(TABLE):
            found[tensor] = _by_values
        elif tensor.shape == (1, count):
            found[tensor] = _by_columns
        elif tensor.shape[:1] in ((count,), (scored,)):
            found[tensor] = _by_rows
    return found


def _by_rows(tensor: Tensor, order: Tensor) -> Tensor:
    return tensor[torch.cat([order, torch.arange(len(order), len(tensor), device=order.device)])]


def _by_columns(tensor: Tensor, order: Tensor) -> Tensor:
    return tensor[:, order]


def _by_values(tensor: Tensor, order: Tensor) -> Tensor:
    return order.argsort()[tensor].to(tensor.dtype)


def _state_of(weight: Tensor, optimizers: Optimizers) -> list[tuple[str, Tensor]]:
    items = (item for each in optimizers for item in each.state.get(weight, {}).items())
    return [(key, value) for key, value in items if isinstance(value, Tensor) and value.dim()]


def _moves(layer: MoE, block: Any, optimizers: Optimizers) -> list[Callable[[Tensor], None]]:
    bias = layer.expert_bias
    of_the_bias = (bias.load, bias.master, bias.uncalibrated)
    tensors: dict[Tensor, Any] = {t: _by_rows for t in of_the_bias if t is not None}
    for weight, rule in indexed_tensors(layer, block).items():
        for each in (weight, weight.grad, *(value for _, value in _state_of(weight, optimizers))):
            # A factored optimizer has state that all the experts share.
            dim = 1 if rule is _by_columns else 0
            if each is not None and each.shape[: dim + 1] == weight.shape[: dim + 1]:
                tensors[each] = rule

    def note(order: Tensor) -> None:
        before = layer.order or range(layer.num_experts)
        now = tuple(before[expert] for expert in order.tolist())
        layer.order = None if now == tuple(sorted(now)) else now

    in_a_file = [block.experts.reorder] if hasattr(block.experts, "reorder") else []
    return [*(functools.partial(_permute, *each) for each in tensors.items()), *in_a_file, note]


def _permute(tensor: Any, rule: Callable[[Tensor, Tensor], Tensor], order: Tensor) -> None:
    """In place, so that an optimizer or a wrapper that holds the tensor goes on working."""
    if not hasattr(tensor, "device_mesh"):
        tensor.copy_(rule(tensor, order.to(tensor.device)))
        return
    from torch.distributed.tensor import distribute_tensor

    whole = full_tensor(tensor)
    whole = rule(whole, order.to(whole.device))
    moved = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.to_local().copy_(moved.to_local())
