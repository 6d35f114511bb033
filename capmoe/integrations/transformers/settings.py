"""The record of what capmoe changed in a model, and how to make those changes again.

A checkpoint holds it in config.json, and an adapter in its weights' header. For a model that is
someone else's, it is the file capmoe.json. docs/transformers.md gives the format.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.config import OPTIONS, Kind, RoutingConfig
from capmoe.core.files import write_atomically
from capmoe.integrations.transformers import signatures
from capmoe.integrations.transformers.twins import upcycled_layers
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE

FILE, KEY = "capmoe.json", "capmoe"
FORMAT_VERSION = 2
# transformers would take a record with the key "model_type" for the config itself.
KEYS = ("format_version", "model", "type", "class", "layers", "upcycled", "is_twin")
BIASES = ("choice_bias", "uncalibrated")
BIAS_KEYS = ("calibrated", *BIASES)
LAYER_KEYS = ("num_experts", "options", "replaces", "router", "expert", "order", *BIAS_KEYS)
# Wide enough for weights that were rounded to bf16, and far too narrow for another model's.
ROUNDING = 0.02

Record = dict[str, Any]


def named_layers(model: nn.Module) -> dict[str, MoE]:
    """By names that stay the same when an adapter wraps the experts that hold a layer."""
    return {
        f"{name.rpartition('.experts.')[0]}.experts.capacity"
        if not layer.has_logits
        else name: layer
        for name, layer in moe_layers(model).items()
    }


def has_added_bias(layer: MoE) -> bool:
    """A bias for which the model's own architecture has no tensor."""
    return layer.choice_bias and not getattr(layer, "has_own_bias", False)


def _stated(layer: MoE) -> dict[str, Any]:
    """The options that the model's own config decides. An upcycled layer has none."""
    return getattr(layer, "stated", {})


def _unchanged(layer: MoE) -> dict[str, Any]:
    """The options that `convert` gives the layer when it is asked for nothing."""
    dropless = RoutingConfig(num_experts=1, top_k=1, capacity_factor=None)
    return dropless.values(Kind.CAPACITY, Kind.TRAINING) | _stated(layer)


def describe(model: Any, weights: dict[str, Tensor] | None = None) -> Record:
    """For saving beside `weights`, a state dict. Without one, it says which weights it is for."""
    beside_weights = weights is not None
    record: Record = {"format_version": FORMAT_VERSION, "type": model.config.model_type}
    record["class"] = type(model).__name__
    layers = named_layers(model)
    record["layers"] = {
        name: _describe_layer(each, beside_weights) for name, each in layers.items()
    }
    if upcycled := upcycled_layers(model):
        record["upcycled"] = {
            name: _describe_upcycling(name, layer) for name, layer in upcycled.items()
        }
    if any(getattr(layer, "is_twin", False) for layer in layers.values()):
        record["is_twin"] = True
    if not beside_weights:
        record["model"] = model.config.name_or_path
    # A wrapper such as FSDP gathers the state dict on all ranks, and then saves it on one.
    gathered = {w: (weights or {}).get(key, w) for key, w in model.named_parameters()}
    for name, layer in layers.items():
        if not beside_weights or record["layers"][name].keys() & {"order", "choice_bias"}:
            signature = signatures.of_router(layer, gathered=gathered)
            record["layers"][name]["router"] = signatures.summary(signature).tolist()
    return json.loads(json.dumps(record, default=float))


def _describe_upcycling(name: str, layer: MoE) -> Record:
    if not isinstance(layer.activation, str):
        raise ValueError(f"{name} cannot be saved with an activation that has no name")
    seed = getattr(layer, "seed", 0)
    return {"num_experts": layer.num_experts, "seed": seed, "activation": layer.activation}


def _describe_layer(layer: MoE, beside_weights: bool) -> Record:
    stated, unchanged = _stated(layer), _unchanged(layer)
    of_the_model = {} if not layer.has_logits else layer.routing.values(Kind.MODEL)
    options = layer.routing.values(Kind.CAPACITY, Kind.TRAINING) | of_the_model
    # A model's config may come to state these, so they are stored unless it already does.
    always = {"balance_weight", *of_the_model} - stated.keys()
    changed = {n: value for n, value in options.items() if n in always or value != unchanged[n]}
    found: Record = {"num_experts": layer.num_experts, "options": changed}
    replaced = [name for name in changed if name in stated or name in of_the_model]
    if replaced:
        found["replaces"] = {name: stated.get(name, changed[name]) for name in replaced}
    if layer.order is not None:
        found["order"] = layer.order
    bias, state = layer.expert_bias.value, layer.expert_bias
    if bias is not None and (state.calibrated or has_added_bias(layer) or not beside_weights):
        found |= {"choice_bias": bias.tolist(), "calibrated": state.calibrated}
        if state.uncalibrated is not None:
            found["uncalibrated"] = state.uncalibrated.tolist()
    return found


def write_file(model: nn.Module, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / FILE, json.dumps(describe(model), indent=1).encode() + b"\n")
    return folder / FILE


def parse(text: str | bytes, source: object) -> Record:
    """Today's form of a stored record, with every key and value checked."""
    try:
        record = json.loads(text)
        if record["format_version"] not in (1, FORMAT_VERSION):
            raise ValueError(
                f"it has format version {record['format_version']!r}, and this capmoe reads 1 and "
                f"{FORMAT_VERSION}"
            )
        record = _from_version_1(record)
        _check_keys(record, KEYS)
        for layer in record["layers"].values():
            _check_layer(layer)
        for arguments in record.get("upcycled", {}).values():
            _check_keys(arguments, ("num_experts", "seed", "activation"))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot use the settings in {source}: {problem}") from None
    return record | {"source": source}


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """A capmoe.json of version 1 has every option, and names a model only if it has no twin."""
    if stored["format_version"] != 1:
        return stored
    record = {key: value for key, value in stored.items() if key != "upcycled"}
    if upcycled := stored.get("upcycled"):
        record |= {"type": upcycled["model_type"], "class": upcycled["class"]}
        record["upcycled"] = {
            name: {"num_experts": arguments["num_experts"]}
            for name, arguments in upcycled["layers"].items()
        }
    return record


def _check_keys(found: dict[str, Any], known: Any) -> None:
    if unknown := found.keys() - set(known):
        raise ValueError(f"{min(unknown)!r} is not among {', '.join(known)}")


def _check_layer(layer: Record) -> None:
    _check_keys(layer, LAYER_KEYS)
    _check_keys(layer["options"] | layer.get("replaces", {}), OPTIONS)
    RoutingConfig(num_experts=layer["num_experts"], **{"top_k": 1} | layer["options"])
    if "order" in layer and sorted(layer["order"]) != list(range(layer["num_experts"])):
        raise ValueError("an order must name each expert once")
    if "router" in layer and torch.tensor(layer["router"]).shape != (16,):
        raise ValueError("a router must be sixteen numbers")
    for key in layer.keys() & set(BIASES):
        bias = layer[key] = torch.tensor(layer[key], dtype=torch.float32)
        if bias.shape != (layer["num_experts"],) or not bias.isfinite().all():
            raise ValueError(f"a {key} must be a finite number for each expert")


def without(record: Record, *keys: str) -> Record:
    layers = {n: {k: x[k] for k in x if k not in keys} for n, x in record["layers"].items()}
    return record | {"layers": layers}


def configs_for(
    model: Any, layers: dict[str, MoE], blocks: dict[str, Any], record: Record
) -> tuple[dict[str, RoutingConfig], dict[str, Tensor]]:
    """Each layer's config under the record, and the moves that its experts still need; or an error
    if the record is another model's.

    `blocks` are those that some of the layers have yet to adopt. Nothing changes.
    """

    def refusal(reason: str) -> ValueError:
        named = f", {record['model']}" if record.get("model") else ""
        return ValueError(f"{record['source']} is for another model{named}: {reason}")

    kinds = {record[key] for key in ("type", "saved_as") if record.get(key)}
    if kinds and model.config.model_type not in kinds:
        raise refusal(f"its type is {' or '.join(sorted(kinds))}, not {model.config.model_type}")
    if differing := sorted(layers.keys() ^ record["layers"].keys()):
        raise refusal(f"only one of them has {differing[0]}")
    configs, moves = {}, {}
    for name, layer in layers.items():
        own, stated = record["layers"][name], _stated(layer)
        if own["num_experts"] != layer.num_experts:
            raise refusal(f"its {name} has {own['num_experts']} experts, not {layer.num_experts}")
        orders = (layer.order, own.get("order"))
        now, wanted = (torch.tensor(x or range(layer.num_experts), device="cpu") for x in orders)
        move = now.argsort()[wanted]
        is_moved = not torch.equal(now, wanted)
        if "router" in own:  # plain transformers may have loaded weights that are already placed
            signature = signatures.of_router(layer, blocks.get(name))
            as_it_is, moved = (
                signatures.distance(x, own["router"]) for x in (signature, signature[move])
            )
            if not min(as_it_is, moved) <= ROUNDING:
                raise refusal(f"the router of {name} has other weights")
            is_moved = moved < as_it_is
        if is_moved:
            moves[name] = move
        # Where the config no longer states what an option replaced, someone has asked for that.
        overruled = [n for n, was in own.get("replaces", {}).items() if stated.get(n, was) != was]
        options = {n: value for n, value in own["options"].items() if n not in overruled}
        # Format 1 names no model, so only its routing shows that it is for this one.
        for option, value in () if kinds else layer.routing.values(Kind.MODEL).items():
            if options.get(option, value) != value:
                raise refusal(f"its {name} has {option}={options[option]!r}, not {value!r}")
        configs[name] = layer.configured(**_unchanged(layer) | options)
    return configs, moves


def set_state(model: nn.Module, record: Record) -> None:
    """What the layers know beside their weights, which must already be in the record's order."""
    for name, layer in named_layers(model).items():
        own, bias = record["layers"].get(name, {}), layer.expert_bias
        layer.order = tuple(own["order"]) if "order" in own else None
        if layer.expert_bias.calibrated:
            bias.set(layer.expert_bias.uncalibrated)
        if own.get("calibrated"):
            if "uncalibrated" in own or has_added_bias(layer):
                bias.set(own.get("uncalibrated"))
            bias.set_calibrated(own["choice_bias"])
        elif "choice_bias" in own or has_added_bias(layer):
            bias.set(own.get("choice_bias"))
