"""`upcycle`: a dense model's MLPs as MoE layers whose experts start as copies."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capmoe.core.checks import check_int
from capmoe.integrations.transformers.conversion import Model
from capmoe.integrations.transformers.experts import known_activation
from capmoe.integrations.transformers.wiring import wire
from capmoe.layers.moe import MoE
from capmoe.layers.shared import activate

MLP_NAMES = ("mlp", "feed_forward")
# The projections into the hidden width, gate first, and last the one out of it.
LAYOUTS = (("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj"), ("fc1", "fc2"))
# These would change the outputs, or are the MLP's to decide.
FIXED_OPTIONS = (
    "activation", "bias", "device", "dtype", "gate_scale", "gated", "normalize_gates",
    "shared_hidden",
)  # fmt: skip


class _Dense(NamedTuple):
    ups: list[nn.Linear]
    down: nn.Linear
    activation: Any


def upcycle(
    model: Model,
    num_experts: int,
    top_k: int = 2,
    *,
    layers: Iterable[int] | None = None,
    capacity_factor: float | None = None,
    **options: Any,
) -> Model:
    """Replace the model's MLPs, or those numbered in `layers`, with MoE layers; return the model.

    Every expert is a copy of the MLP and the gates sum to 1, so until something is dropped the
    outputs are the same. `options` go to each `MoE`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if fixed := [name for name in options if name in FIXED_OPTIONS]:
        raise ValueError(f"upcycle keeps the MLP's outputs, so it cannot take {fixed[0]}")
    names = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in MLP_NAMES]
    if not names:
        raise ValueError(
            f"model must hold modules named {' or '.join(MLP_NAMES)}, "
            f"but this {type(model).__name__} has none"
        )
    if layers is not None:
        if not isinstance(layers, Iterable):
            raise TypeError(f"layers must be a list of layer numbers, got {layers!r}")
        if len(stacks := {re.sub(r"\d+", "N", name) for name in names}) > 1:
            raise ValueError(
                f"layers is ambiguous among {', '.join(sorted(stacks))}: pass the part of the "
                "model that holds the one that is meant"
            )
        names = [names[check_int("layers", at, -len(names), len(names) - 1)] for at in layers]
        if not names:
            raise ValueError("layers must hold at least one layer number, got none")
    found = {name: _describe(name, model.get_submodule(name)) for name in names}

    # Only the first can fail on the options, so an error leaves the model as it was.
    for name in list(found):
        layer = _copies(found.pop(name), num_experts, top_k, capacity_factor, options)
        model.set_submodule(name, layer.train(model.get_submodule(name).training))
    wire(model)
    return model


def _describe(name: str, mlp: nn.Module) -> _Dense:
    refusal = f"cannot upcycle {name}, a {type(mlp).__name__}"
    linears = {key: part for key, part in mlp.named_children() if type(part) is nn.Linear}
    layout = next((names for names in LAYOUTS if set(names) == set(linears)), None)
    if layout is None:
        allowed = "; or ".join(", ".join(names) for names in LAYOUTS)
        raise ValueError(f"{refusal}: its nn.Linear modules must be {allowed}")
    *ups, down = (linears[key] for key in layout)
    if down.weight.is_meta:
        raise ValueError(f"{refusal}: its weights are on the meta device, so none can be copied")
    function = getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)
    activation = known_activation(function, gated=len(ups) == 2)
    if activation is None:
        raise ValueError(
            f"{refusal}: its activation must be a gated SiLU, a GELU, a squared ReLU or an ungated "
            f"ReLU, got {function!r}"
        )
    dense = _Dense(ups, down, activation)
    if not _computes(mlp, dense):
        raise ValueError(f"{refusal}: it computes more than its projections and its activation")
    return dense


@torch.no_grad()
def _computes(mlp: nn.Module, dense: _Dense) -> bool:
    """Tries the MLP, on inputs large enough to meet a clamp, for what its parts do not show."""
    weight = dense.down.weight
    noise = torch.randn(
        4, len(weight), generator=torch.Generator("cpu").manual_seed(0), device="cpu"
    )
    x = (noise * noise.new_tensor([[0.1], [1], [10], [100]])).to(weight)[None]
    expected = dense.down(activate(dense.activation, *(up(x) for up in dense.ups)))
    try:
        actual = mlp(x)
    except TypeError:  # it wants more inputs
        return False
    return isinstance(actual, Tensor) and bool(
        torch.isclose(actual, expected, rtol=1e-4, atol=1e-6, equal_nan=True).all()
    )


@torch.no_grad()
def _copies(
    dense: _Dense, num_experts: int, top_k: int, factor: float | None, options: dict[str, Any]
) -> MoE:
    ups, down, activation = dense
    bias = any(part.bias is not None for part in (*ups, down))
    layer = MoE(
        down.out_features, down.in_features, num_experts, top_k, factor,
        activation=activation, bias=bias, normalize_gates=True,
        device=down.weight.device, dtype=down.weight.dtype, **options,
    )  # fmt: skip

    def biases(parts: list[nn.Linear]) -> Tensor:
        return torch.cat(
            [p.weight.new_zeros(p.out_features) if p.bias is None else p.bias for p in parts]
        )

    sources = (torch.cat([up.weight for up in ups]), down.weight, biases(ups), biases([down]))
    for target, source in zip(layer.experts.weights, sources, strict=True):
        if target is not None:
            target.copy_(source)
    layer.experts.requires_grad_(down.weight.requires_grad)
    return layer
