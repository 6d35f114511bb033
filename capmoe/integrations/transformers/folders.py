"""A saved model's folder: its config, its tensors' names, and which settings hold for it."""

import json
import os
import posixpath
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open

from capmoe.integrations.transformers import adapters, settings
from capmoe.layers.router import BIAS

UPCYCLED_TYPE = "upcycled_by_capmoe"
# Ends the name of a tensor that the whole's checkpoint has if only a part of it was upcycled.
PART_MARKER = "upcycled_as_a_part"


def find_folder(
    name_or_path: str | os.PathLike[str], *patterns: str, subfolder: str = "", **hub: Any
) -> Path:
    """A local folder, or the JSON files and `patterns` of a name on the hub."""
    folder = Path(name_or_path)
    if not folder.exists():
        wanted = [posixpath.join(subfolder, pattern) for pattern in ("*.json", *patterns)]
        folder = Path(snapshot_download(str(name_or_path), allow_patterns=wanted, **hub))
    return folder / subfolder


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} must be a checkpoint's folder, but it has no config.json")
    return json.loads((folder / "config.json").read_bytes())


def records_of(path: Path) -> list[settings.Record]:
    """Those of a capmoe.json or of a folder, to be applied in this order.

    First comes the one that was saved with the weights, and then any that a command wrote for them.
    """
    if not path.is_dir():
        return [settings.parse(path.read_bytes(), path)]
    config = read_config(path) if (path / "config.json").is_file() else {}
    found = []
    if (of_an_adapter := adapters.record_in(path)) is not None:
        if weight_files(path):
            raise ValueError(f"{path} holds a checkpoint and an adapter: give each its own folder")
        found.append(of_an_adapter)
    elif settings.KEY in config:
        found.append(settings.parse(json.dumps(config[settings.KEY]), path / "config.json"))
    if (path / settings.FILE).is_file():
        loose = records_of(path / settings.FILE)[0]
        if loose["format_version"] != 1 or not found:  # else it is older than the weights
            found.append(loose)
    return [record | {"saved_as": config.get("model_type")} for record in found]


def weight_files(folder: Path, variant: str | None = None) -> dict[str, Path]:
    """The file of each tensor that `from_pretrained` reads; none if they are not safetensors."""
    infix = f".{variant}" if variant else ""
    if (whole := folder / f"model{infix}.safetensors").exists():
        with safe_open(whole, "pt") as file:
            return dict.fromkeys(file.keys(), whole)
    if not (index := folder / f"model.safetensors.index{infix}.json").exists():
        return {}
    return {
        key: folder / name for key, name in json.loads(index.read_bytes())["weight_map"].items()
    }


def fit_to_tensors(
    folder: Path, records: list[settings.Record], variant: str | None = None
) -> None:
    """Plain transformers saves a record again as it found it, whatever became of the weights."""
    names = weight_files(folder, variant)
    if any(name.endswith(PART_MARKER) for name in names):
        raise ValueError(
            f"only a part of the model in {folder} was given to upcycle, so its config is a dense "
            "one: upcycle the dense model again, with `within`, load_state_dict these tensors, and "
            "save it anew"
        )
    if not (names and records and records[0]["source"] == folder / "config.json"):
        return
    biased = any("choice_bias" in layer for layer in records[0]["layers"].values())
    if biased and not any(name.endswith(BIAS) for name in names):
        raise ValueError(
            f"the settings in {folder / 'config.json'} have a choice bias that the weights lack, "
            f"so plain transformers has saved the model since: delete its key {settings.KEY!r}"
        )
    stored = []
    for name, path in names.items():
        if biased and name.endswith(BIAS) and path.is_file():
            with safe_open(path, "pt") as file:
                stored.append(file.get_tensor(name))
    for layer in records[0]["layers"].values() if stored else ():
        bias = layer.get("choice_bias")
        if bias is not None and not any(bias.to(each.dtype).equal(each) for each in stored):
            for key in settings.BIAS_KEYS:
                layer.pop(key, None)
