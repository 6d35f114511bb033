"""Finding a model's MoE layers, and the `with` blocks that supply masks and choices to them."""

import contextlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from capmoe.core.checks import as_bool_mask
from capmoe.layers.engine_ids import Ids, read_ids
from capmoe.layers.moe import MoE
from capmoe.layers.scope import scoped

# torch.compile, checkpoint_wrapper and FSDP1 each keep their inner module under one of these.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def layers_in(model: nn.Module) -> list[MoE]:
    return [module for module in model.modules() if isinstance(module, MoE)]


def moe_layers(model: nn.Module) -> dict[str, MoE]:
    """The model's MoE layers, by the names that they have without torch's wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    inner = model._modules.get("_orig_mod", model)
    root = inner.module if isinstance(inner, nn.parallel.DistributedDataParallel) else model
    layers = {
        ".".join([part for part in name.split(".") if part not in _WRAPPED]): module
        for name, module in root.named_modules()
        if isinstance(module, MoE)
    }
    if not layers:
        raise ValueError(
            f"model must hold a capmoe.MoE layer, but this {type(model).__name__} has no MoE layer"
        )
    return layers


def device_of(layers: dict[str, MoE]) -> torch.device:
    """The device for values that belong to all these layers: that of the first."""
    return next(iter(layers.values())).compute_device


def padding_mask(
    model: nn.Module, mask: Tensor | None, *, position_ids: Tensor | None = None
) -> contextlib.AbstractContextManager[None]:
    """Supply `mask`, true for a real token, to every MoE layer that is called without one.

    For `balance="sequence"`, a packed document starts wherever `position_ids` restart.
    """
    # The tensors are copied, so that a caller who refills them cannot change a recomputation.
    mask = None if mask is None else as_bool_mask(mask).clone()
    packing = {} if position_ids is None else {"position_ids": position_ids.clone()}
    return scoped(list(moe_layers(model).values()), mask=mask, **packing)


def replay(
    model: nn.Module, choices: Mapping[str, Ids] | Ids, *, allow_drops: bool = False
) -> contextlib.AbstractContextManager[None]:
    """A block in which each token takes the given experts, whatever its logits now prefer.

    The routing weights come from the current logits, and get their gradient. `choices` is what
    `collect` gives, [..., top_k] for each layer's name. It can also be one array
    [..., layers, top_k], as inference engines give. A token whose experts are -1 chooses as usual.

    A rollout is dropless, so a call under a capacity is refused unless you pass `allow_drops`.
    """
    layers = moe_layers(model)
    if isinstance(choices, (Tensor, np.ndarray)):
        if choices.ndim > 1 and choices.shape[-2] > len(layers):  # dense layers hold no choice
            choices = read_ids(choices, max(x.num_experts for x in layers.values()), True)
            choices = choices[..., choices.movedim(-2, 0).flatten(1).amax(1) >= 0, :]
        if choices.ndim < 2 or choices.shape[-2] != len(layers):
            raise ValueError(
                f"choices must have shape [..., {len(layers)} MoE layers, top_k], apart from dense "
                f"layers that hold only -1 (or zeros, if top_k > 1), got {tuple(choices.shape)}"
            )
        choices = {name: choices[..., index, :] for index, name in enumerate(layers)}
    if not isinstance(choices, Mapping):
        raise TypeError(f"choices must be a tensor or a dict of them, got {type(choices).__name__}")
    if differing := sorted(layers.keys() ^ choices.keys()):
        raise ValueError(
            f"choices must name the model's MoE layers, but only one has {differing[0]!r}"
        )
    forced = []
    for name, layer in layers.items():
        layer.require_logits("replay", name or "the layer")
        ids = read_ids(choices[name], layer.num_experts, zero_is_expert=True)
        # The clamp keeps kernels from reading out of bounds before a GPU's assertion stops them.
        forced.append(ids.int().clamp(max=layer.num_experts - 1))
    return scoped(list(layers.values()), forced_experts=forced, allow_drops=allow_drops)
