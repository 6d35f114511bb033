"""`upcycle`: a dense model's MLPs as MoE layers whose experts start as copies."""

import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from capmoe.core.checks import check_int
from capmoe.core.state import forked_rng
from capmoe.integrations.transformers.conversion import Model
from capmoe.integrations.transformers.experts import known_activation
from capmoe.integrations.transformers.folders import PART_MARKER
from capmoe.integrations.transformers.wiring import wire
from capmoe.layers.moe import MoE
from capmoe.reference.activations import activate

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
    seed = 0  # of its router's first weights
    # Its name in the model that was upcycled, if that may be a part of another.
    name_in_part: str | None = None

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_routing: bool = False
    ) -> Any:
        if return_routing:
            y, routing = super().forward(x, mask, return_routing=True)
            return F.dropout(y, self.dropout, self.training), routing
        return F.dropout(super().forward(x, mask), self.dropout, self.training)

    def _save_to_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A whole that knows nothing of this layer saves a dense config. These stop its loading."""
        super()._save_to_state_dict(state_dict, prefix, *args)
        if self.name_in_part is not None and prefix != f"{self.name_in_part}.":
            state_dict |= {prefix + key: torch.zeros(1) for key in self._stoppers()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + PART_MARKER in state_dict:
            for key in self._stoppers():
                del state_dict[prefix + key]
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _stoppers(self) -> tuple[str, str]:
        return f"{self.dense_projections[-1]}.weight", PART_MARKER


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
    seed: int = 0,
    **options: Any,
) -> Model:
    """Replace the model's MLPs, or those numbered in `layers`, with MoE layers; return the model.

    Every expert is a copy of the MLP and the gates sum to 1, so until something is dropped the
    outputs are the same. `within` names the part of the model to look in, such as its language
    model. The routers depend on `seed` alone, so the same call gives the same model in any process.
    `options` go to each `MoE`.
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
    upcycle_named(
        model, dict.fromkeys(names, arguments | options | {"seed": check_int("seed", seed, 0)})
    )
    return model


def upcycle_named(
    model: nn.Module, options: dict[str, dict[str, Any]], was_checked: bool = False
) -> None:
    """`options` has a seed and the arguments of `MoE` for each MLP's name.

    MLPs that were checked when they were first upcycled may be on the meta device.
    """
    found = {name: _describe(name, model.get_submodule(name), was_checked) for name in options}
    # Only the first can fail on options that all share, so an error leaves the model as it was.
    for name in list(found):
        layer = _copies(name, found.pop(name), **options[name])
        model.set_submodule(name, layer.train(model.get_submodule(name).training))
    wire(model)


def _describe(name: str, mlp: nn.Module, was_checked: bool) -> _Dense:
    refusal = f"cannot upcycle {name}, a {type(mlp).__name__}"
    linears: dict[str, Any] = {
        key: part for key, part in mlp.named_children() if type(part) in (nn.Linear, Conv1D)
    }
    layout = next((names for names in LAYOUTS if set(names) == set(linears)), None)
    if layout is None:
        allowed = "; or ".join(", ".join(names) for names in LAYOUTS)
        raise ValueError(f"{refusal}: its nn.Linear modules must be {allowed}")
    parts = [linears[key] for key in layout]
    if parts[-1].weight.is_meta and not was_checked:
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
    joined = layout[0] == "gate_up_proj"
    if not (was_checked or _computes(mlp, parts, function, joined, dropout)):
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


def _copies(name: str, dense: _Dense, seed: int = 0, **options: Any) -> MoE:
    *ups, down = dense.weights
    options = {"normalize_gates": True} | options
    layer = Upcycled(
        down.shape[0], down.shape[1], activation=dense.activation,
        bias=any(bias is not None for bias in dense.biases), device=down.device, dtype=down.dtype,
        **options,
    )  # fmt: skip
    layer.dense_projections, layer.dropout, layer.seed = dense.layout, dense.dropout, seed
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    draws = torch.rand(
        layer.gate.weight.shape, generator=generator, dtype=torch.float32, device="cpu"
    )
    pairs = zip(dense.weights, dense.biases, strict=True)
    *up_biases, down_bias = (w.new_zeros(len(w)) if bias is None else bias for w, bias in pairs)
    with torch.no_grad():
        layer.gate.weight.copy_((2 * draws - 1) * layer.d_model**-0.5)
        sources = (torch.cat(ups), down, torch.cat(up_biases), down_bias)
        for target, source in zip(layer.experts.weights, sources, strict=True):
            if target is not None:
                target.copy_(source)
    layer.experts.requires_grad_(dense.trained)
    return layer
