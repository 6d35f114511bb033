"""Renumbering a layer's experts, with everything that is indexed by them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.state import forked_rng
from capmoe.frontiers.trial import trial
from capmoe.layers.choice_bias import ChoiceBias
from capmoe.layers.experts import unwrapped
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import Router

Optimizers = Sequence[torch.optim.Optimizer]
PROBE_TOKENS = 64


def renumber(model: nn.Module, orders: dict[str, Tensor], optimizers: Optimizers = ()) -> None:
    """Put expert `order[i]` of each named layer at place i. A failure leaves all as it was."""
    for module in model.modules():
        if hasattr(module, "reshard"):  # FSDP may be holding gathered copies of the weights
            module.reshard()  # type: ignore[operator]
    _check_movable(model, optimizers)
    layers = moe_layers(model)
    with torch.no_grad(), contextlib.ExitStack() as undo:
        for name, order in orders.items():
            layer, block = layers[name], _block(model, name)
            with _same_function(name, layer, block):
                for move in _moves(layer, block, optimizers):
                    move(order)
                    undo.callback(move, order.argsort())
        undo.pop_all()


def _check_movable(model: nn.Module, optimizers: Optimizers) -> None:
    stepped = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    owners: dict[Tensor, str] = {}
    for name, layer in moe_layers(model).items():
        refusal, block = f"cannot place {name or 'the layer'}", _block(model, name)
        if unwrapped(block.experts) is not block.experts:
            raise ValueError(f"{refusal}: an adapter wraps its experts, so merge that first")
        for key, tensor in block.experts.named_parameters():
            if "." in key and tensor.shape == (layer.num_experts,):
                raise ValueError(f"{refusal}: experts.{key} may or may not be indexed by expert")
        for weight in _weights(layer, block):
            if weight.is_meta:
                raise ValueError(f"{refusal}: its weights are offloaded, or on the meta device")
            if owners.setdefault(weight, name) != name:
                raise ValueError(f"{refusal}: it shares weights with {owners[weight]}")
            if optimizers and weight.requires_grad and weight not in stepped:
                raise ValueError(f"{refusal}: the optimizer does not hold all its trained weights")
            for key, value in _state_of(weight, optimizers):
                if len(value) not in (1, layer.num_experts):
                    raise ValueError(f"{refusal}: the optimizer's {key} has no row for each expert")


def _block(model: nn.Module, name: str) -> Any:
    """What holds the router and the experts: the layer, unless it is handed its choices."""
    layer = model.get_submodule(name)
    return layer if layer.gate is not None else model.get_submodule(name.rpartition(".experts.")[0])


def _weights(layer: MoE, block: nn.Module) -> list[Tensor]:
    """The tensors that have a row for each expert."""
    parts = [part for name, part in block.named_children() if not name.startswith("shared")]
    found = [*block.parameters(recurse=False), *block.buffers(recurse=False)]
    found += [each for part in parts for each in (*part.parameters(), *part.buffers())]
    return [each for each in dict.fromkeys(found) if each.shape[:1] == (layer.num_experts,)]


def _state_of(weight: Tensor, optimizers: Optimizers) -> list[tuple[str, Tensor]]:
    items = (item for each in optimizers for item in each.state.get(weight, {}).items())
    return [(key, value) for key, value in items if isinstance(value, Tensor) and value.dim()]


def _moves(layer: MoE, block: Any, optimizers: Optimizers) -> list[Callable[[Tensor], None]]:
    tensors: list[Tensor | None] = [*ChoiceBias(layer).beside_the_buffer()]
    for weight in _weights(layer, block):
        tensors += [weight, weight.grad, *(value for _, value in _state_of(weight, optimizers))]
    indexed = [each for each in tensors if each is not None and len(each) == layer.num_experts]

    def note(order: Tensor) -> None:
        before = layer.order or range(layer.num_experts)
        now = tuple(before[expert] for expert in order.tolist())
        layer.order = None if now == tuple(sorted(now)) else now

    in_a_file = [block.experts.reorder] if hasattr(block.experts, "reorder") else []
    return [
        *(functools.partial(_permute, each) for each in dict.fromkeys(indexed)),
        *in_a_file,
        note,
    ]


def _permute(tensor: Any, order: Tensor) -> None:
    """In place, so that an optimizer or a wrapper that holds the tensor goes on working."""
    if not hasattr(tensor, "device_mesh"):
        tensor.copy_(tensor[order.to(tensor.device)])
        return
    from torch.distributed.tensor import distribute_tensor

    whole = tensor.full_tensor()
    whole = whole[order.to(whole.device)]
    tensor.copy_(
        distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    )


@contextlib.contextmanager
def _same_function(name: str, layer: MoE, block: Any) -> Iterator[None]:
    """Someone else's router may know its experts by more than its tensors' rows, so it is tried."""
    if isinstance(layer.gate, Router):
        yield
        return
    like = unwrapped(block.experts).down_proj

    def probe() -> Tensor:
        with forked_rng(0), trial(block, None):
            x = torch.randn(1, PROBE_TOKENS, layer.d_model, device=like.device, dtype=like.dtype)
            y = block(x) if layer.gate is None else layer.gate(x[0])
        return (y[0] if isinstance(y, tuple) else y).float().reshape(PROBE_TOKENS, -1)

    refusal = f"cannot place {name or 'the layer'}: renumbering its router's rows"
    try:
        before, was = probe(), torch.tensor(layer.order or range(layer.num_experts), device="cpu")
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"{refusal} cannot be checked, as the router fails alone: {error}"
        ) from None
    yield
    if layer.gate is not None:  # its logits must follow their experts
        now = torch.tensor(layer.order or range(layer.num_experts), device="cpu")
        before = before[:, was.argsort()[now].to(before.device)]
    gaps = (probe().nan_to_num(0, 0, 0) - (before := before.nan_to_num(0, 0, 0))).norm(dim=1)
    # In 16 bits a few tokens have ties, which go to the lower number.
    tolerance, ties = (1e-4, 0) if like.dtype.itemsize > 2 else (0.03, PROBE_TOKENS // 8)
    if (gaps > tolerance * before.norm(dim=1)).sum() > ties:
        raise ValueError(f"{refusal} changes what it computes")
