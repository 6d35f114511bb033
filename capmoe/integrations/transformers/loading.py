"""A model with the settings that `capmoe frontier` or `save_pretrained` wrote."""

import json
import os
import posixpath
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import nn

from capmoe.integrations.transformers import settings_file
from capmoe.integrations.transformers.blocks import ConvertedBlock
from capmoe.integrations.transformers.conversion import Model, install, plan_conversion
from capmoe.integrations.transformers.upcycling import upcycle_named
from capmoe.layers.moe import MoE

PLACE_OPTIONS = (
    "subfolder",
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
)


def apply_settings(model: Model, path: str | os.PathLike[str]) -> Model:
    """Convert the model if need be, give it the settings of a capmoe.json, and return it.

    `path` is the file or its folder. If the settings do not fit, the model is left as it was.
    """
    stored, replacements = settings_file.read(path), plan_conversion(model)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, MoE)}
    for name, _, new in replacements:
        layers[name if isinstance(new, ConvertedBlock) else f"{name}.experts.capacity"] = new
    if differing := sorted(layers.keys() ^ stored["layers"].keys()):
        raise ValueError(f"{path} is for another model: only one of them has {differing[0]}")
    for name, layer in layers.items():
        own = stored["layers"][name]
        if own["num_experts"] != layer.num_experts:
            raise ValueError(
                f"{path} is for another model: its {name} has {own['num_experts']} experts, "
                f"not {layer.num_experts}"
            )
        layer.configured(**own["options"])
    install(model, replacements)
    for name, layer in layers.items():
        layer.routing = layer.configured(**stored["layers"][name]["options"])
    settings_file.set_biases(model, stored)
    return model


def load_pretrained(
    name_or_path: str | os.PathLike[str], *, model_class: Any = None, **options: Any
) -> Any:
    """What a converted or upcycled model's `save_pretrained` wrote, with its settings.

    `model_class` is needed if the class is not transformers'. `options` are `from_pretrained`'s.
    """
    place = {key: options.pop(key) for key in PLACE_OPTIONS if key in options}
    folder = checkpoint_folder(name_or_path, "model*.safetensors", **place)
    upcycled = settings_file.read(folder).get("upcycled")
    config = json.loads((folder / "config.json").read_bytes())
    if upcycled is not None:
        config |= {"model_type": upcycled["model_type"], "architectures": [upcycled["class"]]}
    name = config["architectures"][0]
    if (kind := model_class or getattr(transformers, name, None)) is None:
        raise ValueError(f"{folder} holds a {name}, which transformers lacks: pass model_class")
    if upcycled is None:
        return apply_settings(kind.from_pretrained(folder, **options), folder)
    return apply_settings(_upcycled(kind, folder, config, upcycled, options), folder)


def checkpoint_folder(
    name_or_path: str | os.PathLike[str], *patterns: str, subfolder: str = "", **hub: Any
) -> Path:
    """A local folder, or the JSON files and `patterns` of a name on the hub."""
    folder = Path(name_or_path)
    if not folder.exists():
        wanted = [posixpath.join(subfolder, pattern) for pattern in ("*.json", *patterns)]
        folder = Path(snapshot_download(str(name_or_path), allow_patterns=wanted, **hub))
    if not (folder / subfolder / "config.json").is_file():
        raise ValueError(f"{folder} must be a checkpoint's folder, but it has no config.json")
    return folder / subfolder


def _weight_files(folder: Path, variant: str | None) -> set[Path]:
    """Those that `from_pretrained` reads."""
    infix = f".{variant}" if variant else ""
    if (whole := folder / f"model{infix}.safetensors").exists():
        return {whole}
    index = json.loads((folder / f"model.safetensors.index{infix}.json").read_bytes())
    return {folder / name for name in index["weight_map"].values()}


def _upcycled(
    kind: Any,
    folder: Path,
    config: dict[str, Any],
    upcycled: dict[str, Any],
    options: dict[str, Any],
) -> nn.Module:
    dtype = options.pop("dtype", "auto")
    built, options = kind.config_class.from_dict(config, return_unused_kwargs=True, **options)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report would list the MLPs, which are replaced
    try:
        model, report = kind.from_pretrained(
            folder,
            config=built,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    upcycle_named(model, upcycled["layers"])
    prefixes = tuple(f"{name}." for name in upcycled["layers"])
    state: dict[str, Any] = {}
    for path in _weight_files(folder, options.get("variant")):
        with safe_open(path, "pt") as file:
            state |= {k: file.get_tensor(k) for k in file.keys() if k.startswith(prefixes)}  # noqa: SIM118
    not_loaded = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    missing = [key for key in not_loaded if not key.startswith(prefixes)]
    missing += [key for key in model.state_dict() if key.startswith(prefixes) and key not in state]
    if missing:
        raise ValueError(f"{folder}: {min(missing)} is missing, or has another shape")
    model.load_state_dict(state, strict=False)
    return model
