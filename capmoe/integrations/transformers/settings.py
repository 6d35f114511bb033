"""`ModelSettings`, the record of what capmoe changed in a model, and how it maps to the layers.

A checkpoint holds it in config.json, and an adapter in the header of its weights. For someone
else's model it is the file capmoe.json. docs/transformers.md gives the format.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from capmoe.core.checks import FLOAT_DTYPES
from capmoe.core.config import OPTIONS, Kind, Options, RoutingConfig
from capmoe.core.files import write_atomically
from capmoe.core.ranks import compute_device, full_tensor
from capmoe.integrations.transformers.modules import (
    Block,
    origin_of,
    router_name,
    upcycled_layers,
)
from capmoe.layers.experts import unwrapped
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import original_router

FILE, KEY = "capmoe.json", "capmoe"
FORMAT_VERSION = 2
# The field for each stored key. transformers would take a record with "model_type" for a config.
FIELDS = {
    "format_version": "format_version", "model": "model_name", "type": "model_type",
    "class": "class_name", "layers": "layers", "upcycled": "upcycled", "is_twin": "is_native",
    "weights": "weights",
}  # fmt: skip
BIAS_FIELDS = ("choice_bias", "calibrated", "uncalibrated")
# This relative error allows for weights rounded to bf16, and is far too small for another model's.
ROUTER_TOLERANCE = 0.02
SAMPLED_ROWS = 16


@dataclass(frozen=True)
class LayerSettings:
    """A field that is None is not stored."""

    num_experts: int
    options: Options  # those that differ from what `convert(model)` gives
    replaces: Options | None = None  # the config's values for those options, when they were saved
    router: list[float] | None = None  # a fingerprint of the router's weights
    expert: list[float] | None = None  # a sample of one expert's weights, in 0.3.0's adapters
    # If the layer had been renumbered, this is each expert's number in the base model.
    order: list[int] | None = None
    calibrated: bool | None = None
    choice_bias: list[float] | None = None
    uncalibrated: list[float] | None = None

    def renumbered(self, order: Sequence[int]) -> Self:
        """The layout and the bias for the same layer, once expert `order[i]` has the number i."""
        layout = [order.index(n) for n in self.options.get("layout") or range(self.num_experts)]
        options = {name: value for name, value in self.options.items() if name != "layout"}
        bias, before = (x and [x[n] for n in order] for x in (self.choice_bias, self.uncalibrated))
        options |= {} if layout == sorted(layout) else {"layout": layout}
        return replace(self, options=options, choice_bias=bias, uncalibrated=before)


@dataclass(frozen=True)
class UpcycleSettings:
    num_experts: int
    seed: int = 0
    activation: str | None = None


@dataclass(frozen=True)
class ModelSettings:
    layers: dict[str, LayerSettings]
    upcycled: dict[str, UpcycleSettings] = field(default_factory=dict)
    is_native: bool = False  # whether an upcycled model was saved as a native MoE architecture
    weights: dict[str, list[float]] = field(default_factory=dict)  # samples of an adapter's base
    model_type: str | None = None
    class_name: str | None = None
    model_name: str | None = None
    format_version: int = FORMAT_VERSION
    # The last two say where the settings were read, and are not stored.
    source: Path | None = None
    checkpoint_type: str | None = None  # the model type in that folder's config.json

    def without(self, *names: str) -> Self:
        """A copy in which no layer has these fields."""
        cleared: dict[str, Any] = dict.fromkeys(names)
        return replace(self, layers={n: replace(x, **cleared) for n, x in self.layers.items()})

    def to_json(self, indent: int | None = None) -> str:
        def encode(value: Any) -> object:
            if isinstance(value, LayerSettings | UpcycleSettings):
                return {name: x for name, x in vars(value).items() if x is not None}
            return float(value)  # an option may be a Fraction or a NumPy scalar

        values = {key: getattr(self, name) for key, name in FIELDS.items()}
        stored = {key: value for key, value in values.items() if value not in (None, False, {})}
        return json.dumps(stored, indent=indent, default=encode)


def parse(text: str | bytes, source: Path) -> ModelSettings:
    """Read stored settings of any version, and check every key and value."""
    try:
        stored = json.loads(text)
        if stored["format_version"] not in (1, FORMAT_VERSION):
            raise ValueError(
                f"it has format version {stored['format_version']!r}, and this capmoe reads 1 and "
                f"{FORMAT_VERSION}"
            )
        # Version 1 names the model only if it is upcycled, and keeps that name under "upcycled".
        if stored["format_version"] == 1 and (old := stored.pop("upcycled", None)):
            counts = {name: {"num_experts": x["num_experts"]} for name, x in old["layers"].items()}
            stored |= {"type": old["model_type"], "class": old["class"], "upcycled": counts}
        _check_keys(stored, FIELDS)
        stored["layers"] = {name: _parse_layer(layer) for name, layer in stored["layers"].items()}
        mlps = stored.get("upcycled", {})
        stored["upcycled"] = {name: UpcycleSettings(**mlp) for name, mlp in mlps.items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot use the settings in {source}: {problem}") from None
    return ModelSettings(**{FIELDS[key]: value for key, value in stored.items()}, source=source)


def _check_keys(stored: dict[str, object], known: Collection[str]) -> None:
    if unknown := stored.keys() - set(known):
        raise ValueError(f"{min(unknown)!r} is not among {', '.join(known)}")


def _parse_layer(stored: dict[str, Any]) -> LayerSettings:
    _check_keys(stored["options"] | stored.get("replaces", {}), OPTIONS)
    RoutingConfig(num_experts=stored["num_experts"], **{"top_k": 1} | stored["options"])
    if "order" in stored and sorted(stored["order"]) != list(range(stored["num_experts"])):
        raise ValueError("an order must name each expert once")
    if "router" in stored and _as_tensor(stored["router"]).shape != (16,):
        raise ValueError("a router must be sixteen numbers")
    if stored.get("calibrated") and "choice_bias" not in stored:
        raise KeyError("choice_bias")
    for key in stored.keys() & {"choice_bias", "uncalibrated"}:
        bias = _as_tensor(stored[key])
        if bias.shape != (stored["num_experts"],) or not bias.isfinite().all():
            raise ValueError(f"a {key} must be a finite number for each expert")
    return LayerSettings(**stored)


def _as_tensor(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def named_layers(model: nn.Module) -> dict[str, MoE]:
    """The layers, by names that stay the same when an adapter wraps the experts that hold one."""
    return {
        name if layer.has_logits else f"{name.rpartition('.experts.')[0]}.experts.capacity": layer
        for name, layer in moe_layers(model).items()
    }


def _has_added_bias(layer: MoE) -> bool:
    """Whether the layer has a bias for which the model's architecture has no tensor."""
    return layer.choice_bias and not origin_of(layer).has_bias


def _default_options(layer: MoE) -> Options:
    """The options that `convert(model)` gives the layer."""
    dropless = RoutingConfig(num_experts=1, top_k=1, capacity_factor=None)
    return dropless.values(Kind.CAPACITY, Kind.TRAINING) | origin_of(layer).config_options


def describe(model: PreTrainedModel, state: dict[str, Tensor] | None = None) -> ModelSettings:
    """The settings to save with the state dict `state`. Without one, they identify the weights."""
    upcycled = {}
    for name, layer in upcycled_layers(model).items():
        if not isinstance(layer.activation, str):
            raise ValueError(f"{name} cannot be saved with an activation that has no name")
        upcycled[name] = UpcycleSettings(layer.num_experts, origin_of(layer).seed, layer.activation)
    layers = named_layers(model)
    # A wrapper such as FSDP gathers the state dict on all ranks, and then saves it on one.
    gathered: dict[Tensor, Tensor] | None = None
    if state is not None:
        gathered = {weight: state.get(key, weight) for key, weight in model.named_parameters()}
    return ModelSettings(
        {name: _describe_layer(layer, gathered) for name, layer in layers.items()},
        upcycled,
        is_native=any(origin_of(layer).was_upcycled for layer in layers.values()),
        model_type=model.config.model_type,
        class_name=type(model).__name__,
        model_name=model.config.name_or_path if state is None else None,
    )


def _describe_layer(layer: MoE, gathered: dict[Tensor, Tensor] | None) -> LayerSettings:
    from_config, defaults = origin_of(layer).config_options, _default_options(layer)
    model_options = layer.routing.values(Kind.MODEL) if layer.has_logits else {}
    options = layer.routing.values(Kind.CAPACITY, Kind.TRAINING) | model_options
    # A config may set these options later, so they are stored unless the config already has them.
    always = {"balance_weight", *model_options} - from_config.keys()
    changed = {n: value for n, value in options.items() if n in always or value != defaults[n]}
    replaces = {n: x for n, x in (model_options | from_config).items() if n in changed}
    saved = LayerSettings(layer.num_experts, changed, replaces or None)
    bias, stands_alone = layer.expert_bias, gathered is None
    if bias.value is not None and (bias.calibrated or _has_added_bias(layer) or stands_alone):
        saved = replace(saved, choice_bias=bias.value.tolist(), calibrated=bias.calibrated)
        if bias.uncalibrated is not None:
            saved = replace(saved, uncalibrated=bias.uncalibrated.tolist())
    if stands_alone and layer.original_numbers:
        saved = replace(saved, order=list(layer.original_numbers))
    if stands_alone or layer.layout or saved.choice_bias:
        saved = replace(saved, router=_fingerprint(_router_rows(layer, None, gathered)).tolist())
    return saved


def write_file(model: PreTrainedModel, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / FILE, describe(model).to_json(indent=1).encode() + b"\n")
    return folder / FILE


def plan_changes(
    model: PreTrainedModel,
    settings: ModelSettings,
    layers: dict[str, MoE],
    blocks: dict[str, Block],
) -> dict[str, RoutingConfig]:
    """Each layer's new config. This changes nothing, and raises for another model's settings.

    `blocks` has the block of each layer that has yet to adopt one.
    """

    def refusal(reason: str) -> ValueError:
        named = f", {settings.model_name}" if settings.model_name else ""
        return ValueError(f"{settings.source} is for another model{named}: {reason}")

    kinds = {kind for kind in (settings.model_type, settings.checkpoint_type) if kind}
    if kinds and model.config.model_type not in kinds:
        raise refusal(f"its type is {' or '.join(sorted(kinds))}, not {model.config.model_type}")
    if differing := sorted(layers.keys() ^ settings.layers.keys()):
        raise refusal(f"only one of them has {differing[0]}")
    configs = {}
    for name, layer in layers.items():
        saved, from_config = settings.layers[name], origin_of(layer).config_options
        if saved.num_experts != layer.num_experts:
            raise refusal(f"its {name} has {saved.num_experts} experts, not {layer.num_experts}")
        if saved.router and saved_order(layer, saved, blocks.get(name)) is None:
            raise refusal(f"the router of {name} has other weights")
        # If the config was edited after saving, its value overrides the saved option.
        edited = [n for n, old in (saved.replaces or {}).items() if from_config.get(n, old) != old]
        options = {n: value for n, value in saved.options.items() if n not in edited}
        # Version 1 names no model, so only its routing options show that it fits this one.
        for option, value in () if kinds else layer.routing.values(Kind.MODEL).items():
            if options.get(option, value) != value:
                raise refusal(f"its {name} has {option}={options[option]!r}, not {value!r}")
        configs[name] = layer.configured(**_default_options(layer) | options)
    return configs


def saved_order(layer: MoE, saved: LayerSettings, block: Block | None = None) -> list[int] | None:
    """The layer's experts as the settings number them, or None if its router is another one."""
    orders = [list(range(layer.num_experts))]
    if saved.router is None:
        return orders[0]
    # A stored order counts from the original model, and this one may be renumbered already.
    for current in (layer.original_numbers, origin_of(layer).checkpoint_order):
        orders.append([(current or orders[0]).index(n) for n in saved.order or orders[0]])
    rows = _router_rows(layer, block)
    expected = rows.new_tensor(saved.router)
    error, order = min((float((_fingerprint(rows[x]) - expected).norm()), x) for x in orders)
    return order if error <= ROUTER_TOLERANCE * expected.norm() else None


def restore_bias(model: nn.Module, settings: ModelSettings) -> None:
    for name, layer in named_layers(model).items():
        saved = settings.layers.get(name) or LayerSettings(layer.num_experts, {})
        bias, value = layer.expert_bias, saved.choice_bias
        if bias.calibrated:
            bias.set(bias.uncalibrated)
        before_calibration = saved.uncalibrated if saved.calibrated else value
        if before_calibration is not None or _has_added_bias(layer):
            bias.set(None if before_calibration is None else _as_tensor(before_calibration))
        if saved.calibrated and value is not None:
            bias.set_calibrated(_as_tensor(value))


def _router_rows(
    layer: MoE, block: Block | None, gathered: dict[Tensor, Tensor] | None = None
) -> Tensor:
    """[E, 4]: a fixed projection of each expert's row in the router.

    If the block keeps its own router, a row of the expert's own weights stands in for that.
    """
    owner = layer if block is None else block
    if layer.has_logits:
        router = original_router(owner.get_submodule(router_name(owner)))
        rows = _read(router, "weight", (slice(None),), gathered)
    else:
        rows = _read(unwrapped(owner.experts), "down_proj", (slice(None), 0), gathered)
    return rows.double() @ _projection(rows.shape[1])


def _fingerprint(rows: Tensor) -> Tensor:
    """Sixteen numbers, which also depend on the order of the rows."""
    return (_projection(len(rows)).T @ rows).flatten()


def _projection(size: int) -> Tensor:
    squares = torch.arange(1, size + 1, device="cpu").double().square()[:, None]
    return (squares * squares.new_tensor([1, 2, 3, 5]).sqrt()).cos()


def describe_base(base: PreTrainedModel) -> ModelSettings:
    """An adapter knows its base only by name, so its settings also hold a sample of each weight."""
    # An adapter's parameters have its name, and `modules_to_save` keeps an `original_module`.
    skipped = {*getattr(base, "peft_config", ()), "original_module"}
    merged = tuple(f"{name}." for name, x in base.named_modules() if getattr(x, "merged", False))
    expert_counts, samples = {layer.num_experts for layer in moe_layers(base).values()}, {}
    for key, weight in base.named_parameters(remove_duplicate=False):
        is_of_base = skipped.isdisjoint(key.split(".")) and not key.startswith(merged)
        if weight.dtype in FLOAT_DTYPES and weight.ndim and is_of_base:
            owner, _, name = key.rpartition(".")
            columns = [slice(2)] * (weight.ndim - 1)
            rows = _read(base.get_submodule(owner), name, (slice(None), *columns))
            # Every expert is sampled, and sorting makes the sample independent of their order.
            step = 1 if len(rows) in expert_counts else max(len(rows) // SAMPLED_ROWS, 1)
            without_wrappers = re.sub(r"\b(base_layer|_\w+)\.", "", key)
            samples[without_wrappers] = rows[::step].msort().flatten().tolist()
    return replace(describe(base), weights=samples)


def changed_weights(base: PreTrainedModel, settings: ModelSettings) -> Iterator[str]:
    """The names of the weights that differ from those that an adapter was trained on."""
    for key, sample in describe_base(base).weights.items():
        if not _is_same_sample(sample, settings.weights.get(key, sample)):
            yield key
    for name, layer in named_layers(base).items():
        if (saved := settings.layers[name]).expert:
            order = saved_order(layer, saved) or range(layer.num_experts)
            index = (order[(saved.order or [0]).index(0)], 0, slice(len(saved.expert)))
            sample = _read(unwrapped(layer.experts), "down_proj", index).tolist()
            if not _is_same_sample(sample, saved.expert):
                yield f"{name}.experts"


def _is_same_sample(*samples: list[float]) -> bool:
    """Whether two samples differ only by rounding, in the smaller of their dtypes."""
    first, second = map(_as_tensor, samples)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if any(torch.equal(sample.to(dtype).float(), sample) for sample in (first, second)):
            break
    eps, scale = max(torch.finfo(dtype).eps, 1e-5), float(first.abs().mean()) / 4
    atol = eps * max(torch.finfo(dtype).tiny, scale)
    return first.shape == second.shape and torch.allclose(first, second, eps, atol)


def _read(
    module: nn.Module,
    name: str,
    index: tuple[slice | int, ...],
    gathered: dict[Tensor, Tensor] | None = None,
) -> Tensor:
    """Part of a weight, on the CPU. For a sharded one that is not `gathered`, all ranks call it."""
    weight = getattr(module, name)
    weight = (gathered or {}).get(weight, weight)
    with contextlib.ExitStack() as stack:
        if weight.is_meta:  # accelerate has offloaded it
            from accelerate.utils import align_module_device

            stack.enter_context(align_module_device(module, "cpu"))
            weight = getattr(module, name)
        # Indexing a DTensor can be a collective too, so an offloaded shard moves first.
        return full_tensor(weight.detach().to(compute_device(weight))[index]).cpu()
