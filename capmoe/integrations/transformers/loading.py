"""Loading a saved model.

A loader builds the model that the config describes, calls `restructure`, loads the weights that the
model still lacks, and then applies the settings that depend on those weights.
"""

import contextlib
import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from capmoe.core.config import OPTIONS, Options
from capmoe.integrations.transformers.conversion import Model, convert, install, plan_conversion
from capmoe.integrations.transformers.modules import PART_MARKER, Block, ConvertedBlock, origin_of
from capmoe.integrations.transformers.saving import ADAPTER_WEIGHTS, UPCYCLED_TYPE, base_of
from capmoe.integrations.transformers.settings import (
    BIAS_FIELDS,
    FILE,
    KEY,
    ModelSettings,
    changed_weights,
    named_layers,
    parse,
    plan_changes,
    restore_bias,
    saved_order,
)
from capmoe.integrations.transformers.upcycling import upcycle_named
from capmoe.layers.model import layers_in
from capmoe.layers.moe import MoE
from capmoe.layers.renumbering import ROUTERS, renumber_in_place
from capmoe.layers.router import BIAS

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER_CONFIG, WEIGHTS = "adapter_config.json", "model*.safetensors"
HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only", "force_download")


def apply_settings(model: Model, path: str | os.PathLike[str]) -> Model:
    """Convert the model if need be, give it saved settings, and return it.

    `path` is a capmoe.json, or the folder of one, of a checkpoint or of an adapter. If the settings
    do not fit, the model is left as it was.
    """
    if not (saved := read_settings(Path(path))):
        raise ValueError(f"{path} holds no settings of capmoe's")
    apply_to(base_of(model), saved[-1])
    return model


def apply_to(model: PreTrainedModel, settings: ModelSettings) -> None:
    replacements = plan_conversion(model)
    layers, blocks = named_layers(model) if layers_in(model) else {}, {}
    for name, block, new in replacements:
        name = name if new.has_logits else f"{name}.experts.capacity"
        layers[name], blocks[name] = new, block
    settings = with_layouts(settings, layers, blocks)
    configs = plan_changes(model, settings, layers, blocks)
    install(model, replacements)
    renumber_for_adapter(model, settings)
    for name, layer in layers.items():
        layer.routing = configs[name]
        if settings.is_native and isinstance(layer, ConvertedBlock):
            layer.mark_as_upcycled()
    restore_bias(model, settings)


def _adapts_experts(settings: ModelSettings) -> bool:
    """Whether these are the settings of an adapter that has tensors for experts or routers."""
    if settings.source is None or settings.source.name != ADAPTER_WEIGHTS:
        return False
    with safe_open(settings.source, "pt") as file:
        return bool({"experts", *ROUTERS} & set(".".join(file.keys()).split(".")))


def with_layouts(
    settings: ModelSettings, layers: dict[str, MoE], blocks: dict[str, Block]
) -> ModelSettings:
    """Settings of a renumbered model give the original one a layout with the same pools."""
    translated = dict(settings.layers)
    for name in () if _adapts_experts(settings) else layers.keys() & translated.keys():
        layer, saved = layers[name], translated[name]
        fits = saved.num_experts == layer.num_experts
        if fits and (order := saved_order(layer, saved, blocks.get(name))):
            translated[name] = saved.renumbered([order.index(n) for n in range(len(order))])
    return replace(settings, layers=translated)


def renumber_for_adapter(model: nn.Module, settings: ModelSettings) -> None:
    """An adapter that 0.3.0 trained on renumbered experts has its rows in their order."""
    orders = {}
    for name, layer in named_layers(model).items() if _adapts_experts(settings) else ():
        if (order := saved_order(layer, settings.layers[name])) and order != sorted(order):
            orders[layer] = order
    renumber_in_place(model, orders)


def find_folder(
    name_or_path: str | os.PathLike[str], *patterns: str, subfolder: str = "", **hub: object
) -> Path:
    """A local folder, or else a download of the JSON files and `patterns` from the hub."""
    folder = Path(name_or_path)
    if not folder.exists():
        wanted = [posixpath.join(subfolder, pattern) for pattern in ("*.json", *patterns)]
        folder = Path(snapshot_download(str(name_or_path), allow_patterns=wanted, **hub))
    return folder / subfolder


def read_settings(path: Path) -> list[ModelSettings]:
    """The settings in a capmoe.json or a folder, in the order in which they apply.

    Those that were saved with the weights come first, and then any capmoe.json beside them.
    """
    if not path.is_dir():
        return [parse(path.read_bytes(), path)]
    config_path, saved = path / "config.json", []
    config = json.loads(config_path.read_bytes()) if config_path.is_file() else {}
    if (of_adapter := adapter_settings(path)) is not None:
        if _weight_files(path):
            raise ValueError(f"{path} holds a checkpoint and an adapter: give each its own folder")
        saved.append(of_adapter)
    elif KEY in config:
        saved.append(parse(json.dumps(config[KEY]), config_path))
    if (path / FILE).is_file():
        beside = parse((path / FILE).read_bytes(), path / FILE)
        if beside.format_version != 1 or not saved:  # otherwise it is older than the weights
            saved.append(beside)
    return [replace(settings, checkpoint_type=config.get("model_type")) for settings in saved]


def adapter_settings(folder: Path) -> ModelSettings | None:
    if not (path := folder / ADAPTER_WEIGHTS).is_file():
        return None
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get(KEY)
    return None if text is None else parse(text, path)


def _weight_files(folder: Path, variant: str | None = None) -> dict[str, Path]:
    """The file of each tensor that `from_pretrained` reads, if those files are safetensors."""
    infix = f".{variant}" if variant else ""
    if (single := folder / f"model{infix}.safetensors").exists():
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single)
    if not (index := folder / f"model.safetensors.index{infix}.json").exists():
        return {}
    weight_map = json.loads(index.read_bytes())["weight_map"]
    return {key: folder / name for key, name in weight_map.items()}


class Checkpoint:
    """A checkpoint's folder, with a config that transformers can build, and checked settings."""

    def __init__(self, folder: Path, name: str, variant: str | None = None) -> None:
        self.name = name  # adapters and TRL find the model again by this name alone
        self.folder, self.config_path = folder, folder / "config.json"
        self.settings = read_settings(folder)
        if not self.config_path.is_file():
            problem = f"{folder} must be a checkpoint's folder, but it has no config.json"
            advice = ". It holds settings: load the model, and call apply_settings(model, folder)"
            raise ValueError(problem + advice if self.settings else problem)
        self.config = json.loads(self.config_path.read_bytes())
        self.config.pop(KEY, None)
        # If this is true, the config describes a dense model, which must then be upcycled.
        self.is_upcycled = self.config.get("model_type") == UPCYCLED_TYPE
        if self.is_upcycled:
            if not (self.settings and (first := self.settings[0]).upcycled):
                raise ValueError(
                    f"{folder} holds an upcycled model, but not the settings that describe it"
                )
            self.config |= {"model_type": first.model_type, "architectures": [first.class_name]}
        self.files = _weight_files(folder, variant)
        if any(key.endswith(PART_MARKER) for key in self.files):
            raise ValueError(
                f"only a part of the model in {folder} was given to upcycle, so its config is a "
                "dense one: upcycle the dense model again, with `within`, load_state_dict these "
                "tensors, and save it anew"
            )
        if self.files and self.settings and self.settings[0].source == self.config_path:
            self.settings[0] = self._without_stale_biases(self.settings[0])

    def tensor(self, key: str) -> Tensor:
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key)

    def _without_stale_biases(self, settings: ModelSettings) -> ModelSettings:
        """Plain transformers saves the settings again unchanged, even if the bias has changed."""
        biases = {name: x.choice_bias for name, x in settings.layers.items() if x.choice_bias}
        keys = [key for key in self.files if biases and key.endswith(BIAS)]
        if biases and not keys:
            raise ValueError(
                f"the settings in {self.config_path} have a choice bias that the weights lack, "
                f"so plain transformers has saved the model since: delete its key {KEY!r}"
            )
        tensors = [self.tensor(key) for key in keys if self.files[key].is_file()]
        layers, unbiased = dict(settings.layers), settings.without(*BIAS_FIELDS).layers
        for name, bias in biases.items() if tensors else ():
            if not any(torch.equal(tensor.new_tensor(bias), tensor) for tensor in tensors):
                layers[name] = unbiased[name]
        return replace(settings, layers=layers)


def restructure(model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """Give the model the checkpoint's MoE layers, but no setting that depends on the weights."""
    model.name_or_path = model.config.name_or_path = checkpoint.name
    vars(model.config).pop(KEY, None)  # from here on, the layers hold the settings
    if checkpoint.is_upcycled:
        _upcycle(model, checkpoint.settings[0])
    if checkpoint.settings:
        apply_to(model, checkpoint.settings[0].without("router", *BIAS_FIELDS))
        for name, layer in named_layers(model).items():
            if checkpoint.settings[0].source == checkpoint.config_path:
                order = checkpoint.settings[0].layers[name].order
                layer.origin = replace(origin_of(layer), checkpoint_order=order)


def _upcycle(model: nn.Module, settings: ModelSettings) -> None:
    """Upcycle the MLPs that the settings name, unless they are MoE layers already."""
    modules = dict(model.named_modules())
    if absent := sorted(settings.upcycled.keys() - modules.keys()):
        raise ValueError(f"{settings.source} is for another model: this one has no {absent[0]}")
    options = {  # applying the settings will replace this top_k
        name: {"num_experts": saved.num_experts, "seed": saved.seed, "top_k": 1}
        for name, saved in settings.upcycled.items()
        if not isinstance(modules[name], MoE)
    }
    upcycle_named(model, options, probe=False)
    for name, saved in settings.upcycled.items():
        if saved.activation is not None:
            model.get_submodule(name).activation = saved.activation  # type: ignore[assignment]


def _load_checkpoint(
    folder: Path, name: str, model_class: type[PreTrainedModel] | None, **options: Any
) -> PreTrainedModel:
    checkpoint = Checkpoint(folder, name, options.get("variant"))
    kind = model_class or _class_named(checkpoint.config["architectures"][0], folder)
    upcycled: tuple[str, ...] = ()  # the prefixes of the tensors that transformers cannot load
    if checkpoint.is_upcycled:
        upcycled = tuple(f"{mlp}." for mlp in checkpoint.settings[0].upcycled)
        dtype = options.pop("dtype", "auto")
        dense, options = kind.config_class.from_dict(
            checkpoint.config, return_unused_kwargs=True, **options
        )
        options |= {"config": dense, "dtype": dtype, "ignore_mismatched_sizes": True}
    with _without_loading_report() if checkpoint.settings else contextlib.nullcontext():
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    if upcycled or (checkpoint.settings and model_class is None):  # another class may add a head
        missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        _refuse_missing(folder, [key for key in missing if not key.startswith(upcycled)])

    restructure(model, checkpoint)
    if upcycled:
        keys = [key for key in model.state_dict() if key.startswith(upcycled)]
        _refuse_missing(folder, [key for key in keys if key not in checkpoint.files])
        model.load_state_dict({key: checkpoint.tensor(key) for key in keys}, strict=False)
    for settings in checkpoint.settings:
        if settings.source == checkpoint.config_path:
            restore_bias(model, settings)
        else:
            apply_to(model, settings)
    return model


def _refuse_missing(folder: Path, keys: list[str]) -> None:
    if keys:
        raise ValueError(f"{folder}: {min(keys)} is missing, or has another shape")


def _class_named(name: str, folder: Path) -> type[PreTrainedModel]:
    if (kind := getattr(transformers, name, None)) is None:
        raise ValueError(f"{folder} holds a {name}, which transformers lacks: pass model_class")
    return kind


@contextlib.contextmanager
def _without_loading_report() -> Iterator[None]:
    """transformers would report as unexpected the tensors that capmoe goes on to load."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    model_class: type[PreTrainedModel] | None = None,
    **options: Any,
) -> "PreTrainedModel | PeftModel":
    """A checkpoint or an adapter, on capmoe, with the settings that it was saved with.

    `model_class` is needed if the class is not transformers'. `options` are `from_pretrained`'s,
    and any of `convert`'s, which replace the saved ones.
    """
    hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    # `top_k` is left to transformers, for which it is a setting of generation.
    overrides = {key: options.pop(key) for key in OPTIONS if key in options and key != "top_k"}
    folder = find_folder(name_or_path, WEIGHTS, ADAPTER_WEIGHTS, **hub)
    if (folder / ADAPTER_CONFIG).is_file() and not _weight_files(folder):
        model = _load_adapter(folder, model_class, hub, **options)
    else:
        is_inside = hub.get("subfolder") and Path(name_or_path).exists()
        name = str(folder if is_inside else name_or_path)
        model = _load_checkpoint(folder, name, model_class, **options)
        if not layers_in(model):
            convert(model)
    for layer in layers_in(model):
        layer.routing = layer.configured(**overrides)
    return model


def _load_adapter(
    folder: Path, model_class: type[PreTrainedModel] | None, hub: Options, **options: Any
) -> "PeftModel":
    import peft

    if not (saved := read_settings(folder)):
        raise ValueError(
            f"the adapter in {folder} does not say what capmoe did to the model beneath it: save "
            "it with save_adapter or a prepared trainer, or convert or upcycle that model as "
            "before, and give it to PeftModel.from_pretrained"
        )
    settings, config = saved[0], json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if not (base_name := config.get("base_model_name_or_path")):
        raise ValueError(
            f"the adapter in {folder} names no base model: build that as before, call "
            "apply_settings on it with this folder, and give it to PeftModel.from_pretrained"
        )
    if model_class is None and settings.class_name:
        model_class = _class_named(settings.class_name, folder)
    is_trainable = options.pop("is_trainable", False)
    hub = hub | {"subfolder": "", "revision": config.get("revision")}
    base_folder = find_folder(base_name, WEIGHTS, **hub)
    base = _load_checkpoint(base_folder, base_name, model_class, **options)
    _upcycle(base, settings)
    apply_to(base, settings)
    model = peft.PeftModel.from_pretrained(base, str(folder), is_trainable=is_trainable)
    # This check comes after loading, since an adapter may hold some of the base's weights too.
    if changed := next(changed_weights(base, settings), None):
        raise ValueError(
            f"{settings.source} was trained on another {changed} than {base_name} has, as happens "
            f"after a merge: set base_model_name_or_path in its {ADAPTER_CONFIG} to a checkpoint "
            "of that model, or build the model and give it to PeftModel.from_pretrained"
        )
    for later in saved[1:]:  # this capmoe.json was written for the model with its adapter
        apply_to(base, later)
    return model
