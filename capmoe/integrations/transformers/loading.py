"""A model as it was saved: the one way from a folder to a model with its settings."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open

from capmoe.core.config import OPTIONS
from capmoe.integrations.transformers import adapters, folders, settings, twins
from capmoe.integrations.transformers.blocks import ConvertedBlock
from capmoe.integrations.transformers.conversion import Model, convert, install, plan_conversion
from capmoe.integrations.transformers.upcycling import upcycle_named
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS
from capmoe.placement.moves import renumber

PLACE_OPTIONS = (
    "subfolder", "revision", "token", "cache_dir", "local_files_only", "force_download",
)  # fmt: skip


def apply_settings(model: Model, path: str | os.PathLike[str]) -> Model:
    """Convert the model if need be, give it saved settings, and return it.

    `path` is a capmoe.json, or the folder of one, of a checkpoint or of an adapter. If the settings
    do not fit, the model is left as it was.
    """
    if not (records := folders.records_of(Path(path))):
        raise ValueError(f"{path} holds no settings of capmoe's")
    apply_record(adapters.base_of(model), records[-1])
    return model


def apply_record(model: Any, record: settings.Record) -> None:
    replacements = plan_conversion(model)
    layers = settings.named_layers(model) if layers_in(model) else {}
    blocks = {}
    for name, block, new in replacements:
        name = name if isinstance(new, ConvertedBlock) else f"{name}.experts.capacity"
        layers[name], blocks[name] = new, block
    configs, moves = settings.configs_for(model, layers, blocks, record)
    install(model, replacements)
    move_experts(model, layers, moves)
    for name, layer in layers.items():
        layer.routing = configs[name]
        if record.get("is_twin") and isinstance(layer, ConvertedBlock):
            twins.as_upcycled(layer)
    settings.set_state(model, record)


def move_experts(model: Any, layers: dict[str, MoE], moves: dict[str, Any]) -> None:
    if moves:
        names = {layer: name for name, layer in moe_layers(model).items()}
        renumber(model, {names[layers[name]]: order for name, order in moves.items()})


def load_pretrained(
    name_or_path: str | os.PathLike[str], *, model_class: Any = None, **options: Any
) -> Any:
    """A checkpoint or an adapter, on capmoe, with the settings that it was saved with.

    `model_class` is needed if the class is not transformers'. `options` are `from_pretrained`'s,
    and any of `convert`'s, which replace the saved ones.
    """
    place = {key: options.pop(key) for key in PLACE_OPTIONS if key in options}
    # `top_k` is also a setting for generation, and the layers' is stated in the model's config.
    asked = {key: options.pop(key) for key in OPTIONS if key in options and key != "top_k"}
    folder = folders.find_folder(name_or_path, "model*.safetensors", adapters.WEIGHTS, **place)
    if (folder / adapters.CONFIG).is_file() and not folders.weight_files(folder):
        access = {key: place[key] for key in place.keys() - {"subfolder", "revision"}}
        model = _adapted(folder, model_class, options, access)
    else:
        model = _from_folder(folder, model_class, options)
        # Adapters and TRL find the model again by this name alone.
        is_inside = place.get("subfolder") and Path(name_or_path).exists()
        model.name_or_path = model.config.name_or_path = str(folder if is_inside else name_or_path)
        if not layers_in(model):
            convert(model)
    for layer in layers_in(model):
        layer.routing = layer.configured(**asked)
    return model


def config_in(folder: Path, records: list[settings.Record]) -> tuple[dict[str, Any], bool]:
    """A config that transformers can build, and whether that model must then be upcycled."""
    config = folders.read_config(folder)
    config.pop(settings.KEY, None)  # from here on the layers hold the settings
    if config.get("model_type") != folders.UPCYCLED_TYPE:
        return config, False
    if not records or "upcycled" not in records[0]:
        raise ValueError(f"{folder} holds an upcycled model, but not the settings that describe it")
    return config | {
        "model_type": records[0]["type"],
        "architectures": [records[0]["class"]],
    }, True


def upcycle_as(model: Any, record: settings.Record) -> None:
    """Upcycle the MLPs that the record names, unless they already are."""
    modules = dict(model.named_modules())
    if absent := sorted(record.get("upcycled", {}).keys() - modules.keys()):
        raise ValueError(f"{record['source']} is for another model: this one has no {absent[0]}")
    upcycled = record.get("upcycled", {})
    wanted = {  # with any top_k, until the record is applied
        name: {"num_experts": own["num_experts"], "seed": own.get("seed", 0), "top_k": 1}
        for name, own in upcycled.items()
        if not isinstance(modules[name], MoE)
    }
    upcycle_named(model, wanted, was_checked=True)
    for name, own in upcycled.items():
        if "activation" in own:
            model.get_submodule(name).activation = own["activation"]


def _class_named(name: str, model_class: Any, folder: Path) -> Any:
    if (kind := model_class or getattr(transformers, name, None)) is None:
        raise ValueError(f"{folder} holds a {name}, which transformers lacks: pass model_class")
    return kind


def _from_folder(folder: Path, model_class: Any, options: dict[str, Any]) -> Any:
    records = folders.records_of(folder)
    config, is_dense = config_in(folder, records)
    folders.fit_to_tensors(folder, records, options.get("variant"))
    kind = _class_named(config["architectures"][0], model_class, folder)
    if not records:
        return kind.from_pretrained(folder, **options)
    if is_dense:
        dtype = options.pop("dtype", "auto")
        built, options = kind.config_class.from_dict(config, return_unused_kwargs=True, **options)
        options |= {"config": built, "dtype": dtype, "ignore_mismatched_sizes": True}
    with _without_its_report():
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    vars(model.config).pop(settings.KEY, None)
    replaced = tuple(f"{name}." for name in records[0]["upcycled"]) if is_dense else ()
    lacking = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    lacking = [key for key in lacking if not key.startswith(replaced)]
    if is_dense:
        upcycle_as(model, records[0])
        lacking += _load_upcycled(model, folder, replaced, options.get("variant"))
    if lacking and (is_dense or model_class is None):  # another class may bring a new head
        raise ValueError(f"{folder}: {min(lacking)} is missing, or has another shape")
    for record in records:
        if record["source"] == folder / "config.json":  # these weights are its own, in its order
            apply_record(model, settings.without(record, "router", "order"))
            settings.set_state(model, record)
        else:
            apply_record(model, record)
    return model


@contextlib.contextmanager
def _without_its_report() -> Iterator[None]:
    """It would list as unexpected the tensors that capmoe goes on to load."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _load_upcycled(
    model: Any, folder: Path, prefixes: tuple[str, ...], variant: str | None
) -> list[str]:
    """Returns the names that the folder lacks."""
    state = {}
    for key, path in folders.weight_files(folder, variant).items():
        if key.startswith(prefixes) and not key.endswith(BIAS):
            with safe_open(path, "pt") as file:
                state[key] = file.get_tensor(key)
    model.load_state_dict(state, strict=False)
    return [key for key in model.state_dict() if key.startswith(prefixes) and key not in state]


def _adapted(
    folder: Path, model_class: Any, options: dict[str, Any], access: dict[str, Any]
) -> Any:
    import peft

    if not (records := folders.records_of(folder)):
        raise ValueError(
            f"the adapter in {folder} does not say what capmoe did to the model beneath it: save "
            "it with save_adapter or a prepared trainer, or convert or upcycle that model as "
            "before, and give it to PeftModel.from_pretrained"
        )
    record, config = records[0], json.loads((folder / adapters.CONFIG).read_bytes())
    if not (name := config.get("base_model_name_or_path")):
        raise ValueError(
            f"the adapter in {folder} names no base model: build that as before, call "
            "apply_settings on it with this folder, and give it to PeftModel.from_pretrained"
        )
    if "class" in record:
        model_class = _class_named(record["class"], model_class, folder)
    is_trainable = options.pop("is_trainable", False)
    home = folders.find_folder(
        name, "model*.safetensors", revision=config.get("revision"), **access
    )
    base = _from_folder(home, model_class, options)
    base.name_or_path = base.config.name_or_path = name
    upcycle_as(base, record)
    apply_record(base, record)
    adapters.check_base(base, record)
    model = peft.PeftModel.from_pretrained(base, str(folder), is_trainable=is_trainable)
    for later in records[1:]:  # a command wrote it for the model with its adapter
        apply_record(base, later)
    return model
