"""`replay`: a pass that takes the experts that an earlier one chose."""

import contextlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from capmoe._compat import assert_without_sync
from capmoe.layers.context import replaying
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE


def replay(
    model: nn.Module, choices: Mapping[str, Tensor] | Tensor, *, allow_drops: bool = False
) -> contextlib.AbstractContextManager[None]:
    """A block in which each token asks for the given experts, whatever its logits now prefer.

    Its gates come from the present logits, and get their gradient. `choices` is what `collect`
    gives, [..., top_k] for each layer's name; or one tensor [..., layers, top_k], as inference
    engines give. A token whose experts are -1 chooses as usual.

    A rollout is dropless, so a call under a capacity is refused, unless you `allow_drops`.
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
    checked = [_checked(name, layer, choices[name]) for name, layer in layers.items()]
    return replaying([layer.calls for layer in layers.values()], checked, allow_drops)


def _checked(name: str, layer: MoE, choices: Tensor) -> Tensor:
    """A copy, so that a caller who refills the tensor cannot change a later recomputation."""
    where = name or "the layer"
    if layer.gate is None:
        raise ValueError(f"replay needs a router's logits, and {where} is handed only its choices")
    if (
        not isinstance(choices, Tensor)
        or choices.is_floating_point()
        or choices.dtype == torch.bool
    ):
        kind = getattr(choices, "dtype", type(choices).__name__)
        raise TypeError(f"the choices of {where} must be a tensor of integers, got {kind}")
    ordered = choices.long().sort(-1).values
    distinct = (ordered.diff(dim=-1) > 0).all(-1) & (ordered[..., 0] >= 0)
    sound = (distinct & (ordered[..., -1] < layer.num_experts) | (ordered == -1).all(-1)).all()
    problem = f"a token's choices in {where} must be distinct experts of that layer, or all -1"
    if not choices.is_cpu or torch.compiler.is_compiling():  # reading it would be a host sync
        assert_without_sync(sound, problem)
    elif not sound:
        raise ValueError(problem)
    # Clamped, so that no kernel reads out of bounds before a GPU's assertion stops it.
    return choices.to(torch.int32).clamp(max=layer.num_experts - 1)
