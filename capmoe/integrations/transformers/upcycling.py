"""`upcycle`, which replaces a dense model's MLPs with MoE layers whose experts are their copies."""

import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from capmoe.core.activations import Activation
from capmoe.core.checks import check_int
from capmoe.core.config import Options
from capmoe.core.state import forked_rng
from capmoe.integrations.transformers.conversion import Model
from capmoe.integrations.transformers.experts import known_activation
from capmoe.integrations.transformers.hooks import install_hooks
from capmoe.integrations.transformers.modules import Origin, Upcycled
from capmoe.reference.activations import activate

MLP_NAMES = ("mlp", "feed_forward")
# Each layout names the projections into the hidden width, gate first, and then the one out of it.
LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("up_proj", "down_proj"),
    ("fc1", "fc2"), ("c_fc", "c_proj"), ("dense_h_to_4h", "dense_4h_to_h"),
)  # fmt: skip
# These options would change the outputs, or follow from the MLP.
FIXED_OPTIONS = (
    "activation", "bias", "device", "dtype", "gate_scale", "gated", "normalize_gates",
    "shared_hidden",
)  # fmt: skip


class _DenseMLP(NamedTuple):
    projections: dict[str, nn.Linear]  # in the order of their layout
    activation: Activation
    dropout: float


def upcycle(
    model: Model,
    num_experts: int,
    top_k: int = 2,
    *,
    layers: Iterable[int] | None = None,
    within: str = "",
    capacity_factor: float | None = None,
    seed: int = 0,
    **options: object,
) -> Model:
    """Replace the model's MLPs, or those numbered in `layers`, with MoE layers; return the model.

    Every expert is a copy of the MLP and the routing weights sum to 1, so the outputs are the same
    until something is dropped. `within` names the part of the model to look in, such as its
    language model. The routers depend on `seed` alone, so the same call gives the same model in any
    process. `options` go to each `MoE`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if fixed := [name for name in options if name in FIXED_OPTIONS]:
        raise ValueError(f"upcycle keeps the MLP's outputs, so it cannot take {fixed[0]}")
    modules = dict(model.named_modules())
    if within not in modules:
        raise ValueError(f"within must name a module of the model, got {within!r}")
    inside = modules[within].named_modules(prefix=within)
    names = [name for name, _ in inside if name.rpartition(".")[2] in MLP_NAMES]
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
                f"layers is ambiguous among {', '.join(sorted(stacks))}: name the part of the "
                "model that is meant in `within`"
            )
        names = [names[check_int("layers", at, -len(names), len(names) - 1)] for at in layers]
        if not names:
            raise ValueError("layers must hold at least one layer number, got none")
    options |= {"num_experts": num_experts, "top_k": top_k, "capacity_factor": capacity_factor}
    upcycle_named(model, dict.fromkeys(names, options | {"seed": check_int("seed", seed, 0)}))
    return model


def upcycle_named(model: nn.Module, options: dict[str, Options], probe: bool = True) -> None:
    """`options` has a seed and the arguments of `MoE` for each MLP's name.

    A loader does not `probe`, since the MLPs passed when they were first upcycled, and they may now
    be on the meta device.
    """
    mlps = {name: _read_mlp(name, model.get_submodule(name), probe) for name in options}
    # Bad options fail on the first layer, so an error leaves the model as it was.
    for name in options:
        layer = _layer_from(name, mlps.pop(name), **options[name])  # popping frees the MLP
        model.set_submodule(name, layer.train(model.get_submodule(name).training))
    install_hooks(model)


def _read_mlp(name: str, mlp: nn.Module, probe: bool) -> _DenseMLP:
    refusal = f"cannot upcycle {name}, a {type(mlp).__name__}"
    linears = {key for key, child in mlp.named_children() if type(child) in (nn.Linear, Conv1D)}
    layout = next((names for names in LAYOUTS if set(names) == linears), None)
    if layout is None:
        allowed = "; or ".join(", ".join(names) for names in LAYOUTS)
        raise ValueError(f"{refusal}: its nn.Linear modules must be {allowed}")
    projections = {key: getattr(mlp, key) for key in layout}
    if probe and projections[layout[-1]].weight.is_meta:
        raise ValueError(f"{refusal}: its weights are on the meta device, so none can be copied")
    functions = (getattr(mlp, key, None) for key in ("act_fn", "activation_fn", "act"))
    function = next(filter(None, functions), None)
    activation: Any = known_activation(function, gated=layout[0].startswith("gate"))
    if function is None or activation is None:
        raise ValueError(
            f"{refusal}: its activation must be a gated SiLU, a GELU, a squared ReLU or an ungated "
            f"ReLU, got {function!r}"
        )
    dropout = next((child.p for child in mlp.children() if isinstance(child, nn.Dropout)), 0.0)
    dense = _DenseMLP(projections, activation, dropout)
    if probe and not _computes_nothing_else(mlp, dense, function):
        raise ValueError(f"{refusal}: it computes more than its projections and its activation")
    return dense


def _matrix(projection: nn.Linear) -> Tensor:
    """The weight as [outputs, inputs]. GPT-2's `Conv1D` stores it transposed."""
    return projection.weight.T if type(projection) is Conv1D else projection.weight


@torch.no_grad()
def _computes_nothing_else(mlp: nn.Module, dense: _DenseMLP, function: nn.Module) -> bool:
    """Compare the MLP with its parts, on inputs that are large enough to reach a clamp."""
    *ups, down = dense.projections.values()
    width, training = len(_matrix(down)), mlp.training
    noise = torch.randn(4, width, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    x = (noise * noise.new_tensor([[0.1], [1], [10], [100]])).to(down.weight)[None]
    pre = ups[0](x).chunk(2, -1) if "gate_up_proj" in dense.projections else [up(x) for up in ups]
    with forked_rng(0):
        expected = F.dropout(down(activate(function, *pre)), dense.dropout)
    try:
        with forked_rng(0):
            actual = mlp.train()(x)
    except TypeError:  # the MLP takes more inputs
        return False
    finally:
        mlp.train(training)
    return isinstance(actual, Tensor) and actual.allclose(expected, 1e-4, 1e-6, equal_nan=True)


def _layer_from(name: str, dense: _DenseMLP, seed: int, **options: Any) -> Upcycled:
    projections = list(dense.projections.values())
    *ups, down = map(_matrix, projections)
    layer = Upcycled(
        down.shape[0], down.shape[1], activation=dense.activation, normalize_gates=True,
        bias=any(p.bias is not None for p in projections), device=down.device, dtype=down.dtype,
        **options,
    )  # fmt: skip
    layer.origin = Origin(dense_output=list(dense.projections)[-1], seed=seed)
    layer.dropout = dense.dropout
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    shape = layer.gate.weight.shape
    uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    *up_biases, down_bias = (
        p.weight.new_zeros(len(_matrix(p))) if p.bias is None else p.bias for p in projections
    )
    with torch.no_grad():
        layer.gate.weight.copy_((2 * uniform - 1) * layer.d_model**-0.5)
        sources = (torch.cat(ups), down, torch.cat([*up_biases]), down_bias)
        for target, source in zip(layer.experts.weights, sources, strict=True):
            if target is not None:
                target.copy_(source)
    layer.experts.requires_grad_(projections[-1].weight.requires_grad)
    return layer
