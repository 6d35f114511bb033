"""capmoe.json: each MoE layer's options, and any choice bias that its checkpoint lacks."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import cached_file

from capmoe.core.config import OPTIONS, Kind
from capmoe.core.files import write_atomically
from capmoe.layers.choice_bias import ChoiceBias
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE

FILE = "capmoe.json"
FORMAT_VERSION = 1


def has_added_bias(layer: MoE) -> bool:
    """A bias for which the model's own architecture has no tensor."""
    return layer.choice_bias and not getattr(layer, "has_own_bias", False)


def routing_of(layer: MoE) -> dict[str, Any]:
    return {} if layer.gate is None else layer.routing.values(Kind.MODEL)


def find(name_or_path: str | os.PathLike[str]) -> Path | None:
    """That of a checkpoint's folder, or of a name on the hub."""
    path = Path(name_or_path)
    if path.exists() or path.suffix == ".gguf":
        return path / FILE if (path / FILE).exists() else None
    found = cached_file(str(name_or_path), FILE, _raise_exceptions_for_missing_entries=False)
    return found and Path(found)


def write(
    model: nn.Module, folder: Path, upcycled: dict[str, Any] | None = None, every_bias: bool = False
) -> Path:
    layers = {}
    for name, layer in moe_layers(model).items():
        options = layer.routing.values(Kind.CAPACITY, Kind.TRAINING) | routing_of(layer)
        bias = (
            ChoiceBias(layer).value
            if every_bias or layer.bias_state.calibrated or has_added_bias(layer)
            else None
        )
        layers[name] = {"num_experts": layer.num_experts, "options": options}
        if bias is not None:
            layers[name] |= {
                "choice_bias": bias.tolist(),
                "calibrated": layer.bias_state.calibrated,
            }
    stored = {"format_version": FORMAT_VERSION, "layers": layers, "upcycled": upcycled}
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / FILE, json.dumps(stored, indent=1, default=float).encode() + b"\n")
    return folder / FILE


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """From the file or its folder, with every value checked."""
    path = Path(path) / FILE if Path(path).is_dir() else Path(path)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {stored['format_version']!r}, and this capmoe reads "
                f"{FORMAT_VERSION}"
            )
        for layer in stored["layers"].values():
            if unknown := layer["options"].keys() - OPTIONS.keys():
                raise ValueError(f"{min(unknown)!r} is not among {', '.join(OPTIONS)}")
            MoE(1, 1, layer["num_experts"], device="meta", **{"top_k": 1} | layer["options"])
            if "choice_bias" in layer:
                bias = layer["choice_bias"] = torch.tensor(
                    layer["choice_bias"], dtype=torch.float32
                )
                if bias.shape != (layer["num_experts"],) or not bias.isfinite().all():
                    raise ValueError("a choice_bias must be a finite number for each expert")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot use the settings in {path}: {problem}") from None
    return stored


def set_biases(model: nn.Module, stored: dict[str, Any]) -> None:
    for name, layer in moe_layers(model).items():
        own = stored["layers"].get(name, {})
        if own.get("calibrated"):
            ChoiceBias(layer).set_calibrated(own["choice_bias"])
        elif "choice_bias" in own:
            ChoiceBias(layer).set(own["choice_bias"])
        elif has_added_bias(layer) or layer.bias_state.calibrated:
            ChoiceBias(layer).set(None if has_added_bias(layer) else layer.bias_state.uncalibrated)
