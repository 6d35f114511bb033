"""`upcycle`: a dense model's MLPs as MoE layers whose experts start as copies."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from capmoe.core.checks import check_int
from capmoe.core.records import Routed
from capmoe.core.state import forked_rng
from capmoe.integrations.transformers.checkpoints import refuse_a_dense_checkpoint
from capmoe.integrations.transformers.conversion import Model
from capmoe.integrations.transformers.experts import known_activation
from capmoe.integrations.transformers.wiring import wire
from capmoe.layers.moe import MoE
from capmoe.reference.experts import activate

MLP_NAMES = ("mlp", "feed_forward")
# The projections into the hidden width, gate first, and last the one out of it.
LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("up_proj", "down_proj"),
    ("fc1", "fc2"), ("c_fc", "c_proj"), ("dense_h_to_4h", "dense_4h_to_h"),
)  # fmt: skip
# These would change the outputs, or are the MLP's to decide.
FIXED_OPTIONS = (
    "activation", "bias", "device", "dtype", "gate_scale", "gated", "normalize_gates",
    "shared_hidden",
)  # fmt: skip


class Upcycled(MoE):
    """In an MLP's place. `dropout` is the MLP's, of its output."""

    dense_projections: tuple[str, ...] = ()
    dropout = 0.0
    has_random_router = False  # which no checkpoint holds

    def compute(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Routed | None]:
        y, routed = super().compute(x, *args, **kwargs)
        return F.dropout(y, self.dropout, self.training and kwargs.get("given") is None), routed

    def _save_to_state_dict(self, *args: Any) -> None:
        refuse_a_dense_checkpoint()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.has_random_router &= f"{prefix}gate.weight" not in state_dict
        super()._load_from_state_dict(state_dict, prefix, *args)


class _Dense(NamedTuple):
    layout: tuple[str, ...]
    weights: list[Tensor]  # each [outputs, inputs]
    biases: list[Tensor | None]
    activation: Any
    dropout: float
    trained: bool


def upcycle(
    model: Model,
    num_experts: int,
    top_k: int = 2,
    *,
    layers: Iterable[int] | None = None,
    within: str = "",
    capacity_factor: float | None = None,
    **options: Any,
) -> Model:
    """Replace the model's MLPs, or those numbered in `layers`, with MoE layers; return the model.

    Every expert is a copy of the MLP and the gates sum to 1, so until something is dropped the
    outputs are the same. `within` names the part of the model to look in, such as its language
    model. `options` go to each `MoE`.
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
    arguments = {"num_experts": num_experts, "top_k": top_k, "capacity_factor": capacity_factor}
    upcycle_named(model, dict.fromkeys(names, arguments | options))
    return model


def upcycle_named(model: nn.Module, options: dict[str, dict[str, Any]]) -> None:
    """`options` has the arguments of `MoE` for each MLP's name."""
    found = {name: _describe(name, model.get_submodule(name)) for name in options}
    # Only the first can fail on options that all share, so an error leaves the model as it was.
    for name in list(found):
        layer = _copies(found.pop(name), options[name])
        model.set_submodule(name, layer.train(model.get_submodule(name).training))
    wire(model)


def _describe(name: str, mlp: nn.Module) -> _Dense:
    refusal = f"cannot upcycle {name}, a {type(mlp).__name__}"
    linears: dict[str, Any] = {
        key: part for key, part in mlp.named_children() if type(part) in (nn.Linear, Conv1D)
    }
    layout = next((names for names in LAYOUTS if set(names) == set(linears)), None)
    if layout is None:
        allowed = "; or ".join(", ".join(names) for names in LAYOUTS)
        raise ValueError(f"{refusal}: its nn.Linear modules must be {allowed}")
    parts = [linears[key] for key in layout]
    if parts[-1].weight.is_meta:
        raise ValueError(f"{refusal}: its weights are on the meta device, so none can be copied")
    functions = (getattr(mlp, key, None) for key in ("act_fn", "activation_fn", "act"))
    function = next(filter(None, functions), None)
    activation = known_activation(function, gated=layout[0].startswith("gate"))
    if activation is None:
        raise ValueError(
            f"{refusal}: its activation must be a gated SiLU, a GELU, a squared ReLU or an ungated "
            f"ReLU, got {function!r}"
        )
    dropout = next((part.p for part in mlp.children() if isinstance(part, nn.Dropout)), 0.0)
    if not _computes(mlp, parts, function, layout[0] == "gate_up_proj", dropout):
        raise ValueError(f"{refusal}: it computes more than its projections and its activation")
    weights = [part.weight.T if type(part) is Conv1D else part.weight for part in parts]
    return _Dense(
        layout,
        weights,
        [part.bias for part in parts],
        activation,
        dropout,
        parts[-1].weight.requires_grad,
    )


@torch.no_grad()
def _computes(
    mlp: nn.Module, parts: list[Any], function: Any, joined: bool, dropout: float
) -> bool:
    """Tries the MLP, on inputs large enough to meet a clamp, for what its parts do not show."""
    *ups, down = parts
    width, training = down.weight.shape[type(down) is Conv1D], mlp.training
    noise = torch.randn(4, width, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    x = (noise * noise.new_tensor([[0.1], [1], [10], [100]])).to(down.weight)[None]
    pre = ups[0](x).chunk(2, -1) if joined else [up(x) for up in ups]
    with forked_rng(0):
        expected = F.dropout(down(activate(function, *pre)), dropout)
    try:
        with forked_rng(0):
            actual = mlp.train()(x)
    except TypeError:  # it wants more inputs
        return False
    finally:
        mlp.train(training)
    return isinstance(actual, Tensor) and bool(
        torch.isclose(actual, expected, rtol=1e-4, atol=1e-6, equal_nan=True).all()
    )


def _copies(dense: _Dense, options: dict[str, Any]) -> MoE:
    *ups, down = dense.weights
    options = {"normalize_gates": True} | options
    layer = Upcycled(
        down.shape[0], down.shape[1], activation=dense.activation,
        bias=any(bias is not None for bias in dense.biases), device=down.device, dtype=down.dtype,
        **options,
    )  # fmt: skip
    layer.dense_projections, layer.dropout = dense.layout, dense.dropout
    layer.has_random_router = True
    pairs = zip(dense.weights, dense.biases, strict=True)
    *up_biases, down_bias = (w.new_zeros(len(w)) if bias is None else bias for w, bias in pairs)
    with torch.no_grad():
        sources = (torch.cat(ups), down, torch.cat(up_biases), down_bias)
        for target, source in zip(layer.experts.weights, sources, strict=True):
            if target is not None:
                target.copy_(source)
    layer.experts.requires_grad_(dense.trained)
    return layer
