"""Finding a model's MoE layers, and the `with` blocks that supply masks and choices to them."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from capmoe._compat import assert_without_sync
from capmoe.core.checks import as_bool_mask, check_integer_tensor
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


@contextlib.contextmanager
def padding_mask(model: nn.Module, mask: Tensor | None) -> Iterator[None]:
    """Supply `mask`, true for a real token, to every MoE layer that is called without one."""
    layers = list(moe_layers(model).values())
    # The mask is copied, so that a caller who refills it cannot change a later recomputation.
    with scoped(layers, mask=None if mask is None else as_bool_mask(mask).clone()):
        yield


def replay(
    model: nn.Module, choices: Mapping[str, Tensor] | Tensor, *, allow_drops: bool = False
) -> contextlib.AbstractContextManager[None]:
    """A block in which each token takes the given experts, whatever its logits now prefer.

    The routing weights come from the current logits, and get their gradient. `choices` is what
    `collect` gives, [..., top_k] for each layer's name. It can also be one tensor
    [..., layers, top_k], as inference engines give. A token whose experts are -1 chooses as usual.

    A rollout is dropless, so a call under a capacity is refused unless you pass `allow_drops`.
    """
    layers = moe_layers(model)
    if isinstance(choices, Tensor):
        if choices.dim() < 2 or choices.shape[-2] != len(layers):
            raise ValueError(
                f"choices must have shape [..., {len(layers)} MoE layers, top_k], "
                f"got {tuple(choices.shape)}"
            )
        choices = dict(zip(layers, choices.unbind(-2), strict=True))
    if not isinstance(choices, Mapping):
        raise TypeError(f"choices must be a tensor or a dict of them, got {type(choices).__name__}")
    if differing := sorted(layers.keys() ^ choices.keys()):
        raise ValueError(
            f"choices must name the model's MoE layers, but only one has {differing[0]!r}"
        )
    forced = [_checked_choices(name, layer, choices[name]) for name, layer in layers.items()]
    return scoped(list(layers.values()), forced_experts=forced, allow_drops=allow_drops)


def _checked_choices(name: str, layer: MoE, choices: Tensor) -> Tensor:
    """Returns a copy, so that a caller who refills the tensor cannot change a recomputation."""
    where = name or "the layer"
    layer.require_logits("replay", where)
    check_integer_tensor(f"the choices of {where}", choices)
    ordered = choices.long().sort(-1).values
    distinct = (ordered.diff(dim=-1) > 0).all(-1) & (ordered[..., 0] >= 0)
    is_valid = (distinct & (ordered[..., -1] < layer.num_experts) | (ordered == -1).all(-1)).all()
    problem = f"a token's choices in {where} must be distinct experts of that layer, or all -1"
    if not choices.is_cpu or torch.compiler.is_compiling():  # reading it would be a host sync
        assert_without_sync(is_valid, problem)
    elif not is_valid:
        raise ValueError(problem)
    # The clamp keeps kernels from reading out of bounds before a GPU's assertion stops them.
    return choices.to(torch.int32).clamp(max=layer.num_experts - 1)
