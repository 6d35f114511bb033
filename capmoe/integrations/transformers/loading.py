"""A model with the settings that `capmoe frontier` or `save_pretrained` wrote."""

import json
import os
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import nn

from capmoe.integrations.transformers import settings_file
from capmoe.integrations.transformers.conversion import Model, install, plan_conversion
from capmoe.integrations.transformers.own_router import check_needs_no_logits
from capmoe.integrations.transformers.upcycling import upcycle_named
from capmoe.layers.moe import MoE


def apply_settings(model: Model, path: str | os.PathLike[str]) -> Model:
    """Convert the model if need be, give it the settings of a capmoe.json, and return it.

    `path` is the file or its folder. If the settings do not fit, the model is left as it was.
    """
    stored, replacements = settings_file.read(path), plan_conversion(model)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, MoE)}
    for name, _, new in replacements:
        layers[name if new._has_logits else f"{name}.experts.capacity"] = new
    if differing := sorted(layers.keys() ^ stored["layers"].keys()):
        raise ValueError(f"{path} is for another model: only one of them has {differing[0]}")
    for name, layer in layers.items():
        own = stored["layers"][name]
        if own["num_experts"] != layer.num_experts:
            raise ValueError(
                f"{path} is for another model: its {name} has {own['num_experts']} experts, "
                f"not {layer.num_experts}"
            )
        for option, value in () if layer._has_logits else own["options"].items():
            check_needs_no_logits(option, value)
    install(model, replacements)
    for name, layer in layers.items():
        for option, value in stored["layers"][name]["options"].items():
            setattr(layer, option, value)
    settings_file.set_biases(model, stored)
    return model


def load_pretrained(name_or_path: str | os.PathLike[str], **options: Any) -> Any:
    """What a converted or upcycled model's `save_pretrained` wrote, with its settings.

    `options` go to transformers' `from_pretrained`.
    """
    folder = checkpoint_folder(name_or_path, "model*.safetensors")
    upcycled = settings_file.read(folder).get("upcycled")
    config = json.loads((folder / "config.json").read_bytes())
    if upcycled is None:
        model = getattr(transformers, config["architectures"][0]).from_pretrained(folder, **options)
    else:
        config |= {"model_type": upcycled["model_type"], "architectures": [upcycled["class"]]}
        model = _upcycled(folder, config, upcycled, options)
    return apply_settings(model, folder)


def checkpoint_folder(name_or_path: str | os.PathLike[str], *patterns: str) -> Path:
    """A local folder, or the JSON files and `patterns` of a name on the hub."""
    folder = Path(name_or_path)
    if not folder.exists():
        folder = Path(snapshot_download(str(name_or_path), allow_patterns=["*.json", *patterns]))
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} must be a checkpoint's folder, but it has no config.json")
    return folder


def _upcycled(
    folder: Path, config: dict[str, Any], upcycled: dict[str, Any], options: dict[str, Any]
) -> nn.Module:
    kind, verbosity = getattr(transformers, upcycled["class"]), transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report would list the MLPs, which are replaced
    try:
        model, report = kind.from_pretrained(
            folder,
            config=kind.config_class.from_dict(config),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    upcycle_named(model, upcycled["layers"])
    prefixes = tuple(f"{name}." for name in upcycled["layers"])
    state: dict[str, Any] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            state |= {k: file.get_tensor(k) for k in file.keys() if k.startswith(prefixes)}  # noqa: SIM118
    not_loaded = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    missing = [key for key in not_loaded if not key.startswith(prefixes)]
    missing += [key for key in model.state_dict() if key.startswith(prefixes) and key not in state]
    if missing:
        raise ValueError(f"{folder}: {min(missing)} is missing, or has another shape")
    model.load_state_dict(state, strict=False)
    return model
