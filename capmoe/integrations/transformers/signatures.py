"""A few numbers that tell a layer's weights from others."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from capmoe.core.ranks import compute_device, full_tensor
from capmoe.integrations.transformers.own_router import OwnRouterLayer
from capmoe.layers.experts import unwrapped
from capmoe.layers.moe import MoE
from capmoe.layers.router import original_router

SAMPLED = 8


def of_router(layer: MoE, block: Any = None, gathered: dict[Any, Tensor] | None = None) -> Tensor:
    """[E, 4], for each expert, whatever the dtype.

    A layer that has not yet adopted its `block` has no weights of its own. Of a sharded weight,
    every rank asks, unless it has been `gathered`.
    """
    owner: Any = layer if block is None else block
    if isinstance(layer, OwnRouterLayer):
        rows = _values(unwrapped(owner.experts), "down_proj", (slice(None), 0), gathered)
    else:
        router = original_router(getattr(owner, "gate", None) or owner.router)
        rows = _values(router, "weight", (...,), gathered)
    return rows.double() @ _waves(rows.shape[1])


def summary(signature: Tensor) -> Tensor:
    """Sixteen numbers, which also depend on the order of the rows."""
    return (_waves(len(signature)).T @ signature).flatten()


def distance(signature: Tensor, stored: list[float]) -> float:
    """From a summary that was stored, relative to its size."""
    theirs = signature.new_tensor(stored)
    return float((summary(signature) - theirs).norm() / theirs.norm().clamp(min=1e-30))


def of_expert(layer: MoE) -> Tensor | None:
    """Some weights of the expert that was first before any placing. Mapped experts give none."""
    experts, first = unwrapped(layer.experts), (layer.order or (0,)).index(0)
    if "down_proj" not in dict(experts.named_parameters()):
        return None
    return _values(experts, "down_proj", (slice(None), 0, slice(SAMPLED)))[first]


def is_same_expert(ours: Tensor, stored: list[float]) -> bool:
    """But for the rounding of either to a smaller dtype."""
    theirs = torch.tensor(stored, device="cpu")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if any(torch.equal(each.to(dtype).float(), each.float()) for each in (ours, theirs)):
            break
    limits = torch.finfo(dtype)
    return ours.shape == theirs.shape and torch.allclose(
        ours.float(), theirs, rtol=limits.eps, atol=limits.eps * limits.tiny
    )


def _waves(count: int) -> Tensor:
    places = torch.arange(1, count + 1, device="cpu").double().square()[:, None]
    return (places * places.new_tensor([1, 2, 3, 5]).sqrt()).cos()


def _values(module: Any, name: str, part: Any, gathered: dict[Any, Tensor] | None = None) -> Tensor:
    weight: Any = getattr(module, name)
    weight = (gathered or {}).get(weight, weight)
    with contextlib.ExitStack() as stack:
        if weight.is_meta:
            from accelerate.utils import align_module_device

            stack.enter_context(align_module_device(module, "cpu"))
            weight = getattr(module, name)
        # Indexing a DTensor can be a collective too, so an offloaded shard moves first.
        return full_tensor(weight.detach().to(compute_device(weight))[part]).cpu()
