"""An adapter's folder, with the record of what capmoe did to the model beneath it."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from capmoe.core.files import replacing
from capmoe.integrations.transformers import settings, signatures

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def save_adapter(model: Any, folder: str | os.PathLike[str]) -> None:
    """PEFT's `save_pretrained`, with what `load_pretrained` needs to build the base again."""
    if not getattr(model, "peft_config", None):
        raise ValueError(
            f"model must have a PEFT adapter, but this {type(model).__name__} has none"
        )
    model.save_pretrained(str(folder))
    add_record(model, Path(folder), describe(base_of(model)))


def describe(base: Any) -> settings.Record:
    """With a sample of the experts, since a base is found again by no more than its name."""
    record = settings.describe(base)
    for name, layer in settings.named_layers(base).items():
        if (sample := signatures.of_expert(layer)) is not None:
            record["layers"][name]["expert"] = sample.tolist()
    return record


def check_base(base: Any, record: settings.Record) -> None:
    for name, layer in settings.named_layers(base).items():
        ours, theirs = signatures.of_expert(layer), record["layers"][name].get("expert")
        if ours is not None and theirs and not signatures.is_same_expert(ours, theirs):
            raise ValueError(
                f"{record['source']} was trained on other experts than {base.name_or_path} has: "
                f"set base_model_name_or_path in its {CONFIG} to a checkpoint of that model"
            )


def add_record(model: Any, folder: Path, record: settings.Record) -> None:
    """In the header of the adapters' weights, so that it cannot outlive them."""
    for path in (folder / WEIGHTS, *(folder / name / WEIGHTS for name in model.peft_config)):
        if path.is_file():
            with replacing(path) as draft:
                header = {"format": "pt", settings.KEY: json.dumps(record)}
                save_file(load_file(path), draft, header)
    (folder / settings.FILE).unlink(missing_ok=True)


def record_in(folder: Path) -> settings.Record | None:
    if not (folder / WEIGHTS).is_file():
        return None
    with safe_open(folder / WEIGHTS, "pt") as file:
        text = (file.metadata() or {}).get(settings.KEY)
    return None if text is None else settings.parse(text, folder / WEIGHTS)
