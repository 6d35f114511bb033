"""`load_mapped`: a pretrained model whose experts stay in their file."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from capmoe.core.checks import FLOAT_DTYPES, check_option
from capmoe.core.config import OPTIONS
from capmoe.core.state import forked_rng
from capmoe.integrations.transformers import folders, loading, settings
from capmoe.integrations.transformers.conversion import convert
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.router import BIAS

if TYPE_CHECKING:  # what needs the storage extra is imported when it is called
    from capmoe.storage import ExpertFile

Dtype = torch.dtype | Literal["auto"]


def load_mapped(
    name_or_path: str | os.PathLike[str],
    experts: str | os.PathLike[str] | None = None,
    *,
    dtype: Dtype = "auto",
    device: torch.device | str = "cpu",
    hints: bool = True,
    predict: bool = False,
    exact: bool = True,
) -> Any:
    """A causal language model for inference, with all but its experts loaded on `device`.

    `name_or_path` is a checkpoint, or one of llama.cpp's GGUF files, whose tokenizer is then
    `model.tokenizer`. The experts are mapped from it, or from the GGUF file `experts`.
    `model.expert_file` is the `capmoe.storage.ExpertFile`, which takes the last three options.
    """
    from capmoe.storage import ExpertFile

    check_option("dtype", dtype, ("auto", *FLOAT_DTYPES))
    device, options = torch.device(device), {"hints": hints, "predict": predict, "exact": exact}
    if _is_one_file(name_or_path):
        if experts is not None:
            raise ValueError(
                f"experts goes with a checkpoint's folder, and {name_or_path} is a file"
            )
        model = _from_gguf(ExpertFile(name_or_path, **options), dtype, device)
    else:
        folder = folders.find_folder(name_or_path, *([] if experts else ["model*.safetensors"]))
        hub_name = str(name_or_path) if experts and not Path(name_or_path).exists() else None
        model = _from_checkpoint(folder, hub_name, experts, options, dtype, device)
        model.name_or_path = model.config.name_or_path = str(name_or_path)
    return model.requires_grad_(False).eval()


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> Any:
    if not _is_one_file(name_or_path):
        tokenizer = AutoTokenizer.from_pretrained(name_or_path)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # which is what it makes up
            raise ValueError(f"{name_or_path} holds no tokenizer")
        return tokenizer
    from capmoe.integrations.transformers.gguf_tokenizer import tokenizer_of
    from capmoe.storage.formats.catalog import read_catalog

    path = Path(name_or_path)
    if (tokenizer := tokenizer_of(path, read_catalog(path).metadata or {})) is None:
        raise ValueError(f"{path} holds no tokenizer")
    return tokenizer


def _is_one_file(name_or_path: str | os.PathLike[str]) -> bool:
    path = Path(name_or_path)
    return path.is_file() or (path.suffix == ".gguf" and not path.is_dir())


def _empty(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """On the meta device, but for buffers that are computed and not saved, as rotary ones are."""
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        build = AutoModelForCausalLM.from_config if kind is None else kind._from_config
        model = build(config, dtype=dtype).eval()
    saved = model.state_dict().keys()
    computed = [(name, buffer) for name, buffer in model.named_buffers() if name not in saved]
    for name, buffer in computed:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.empty_like(buffer, device=device))
    if computed:
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        with forked_rng(0):
            model.initialize_weights()
    for name, parameter in model.named_parameters():
        if any(kept in name for kept in model._keep_in_fp32_modules_strict or ()):
            parameter.data = parameter.data.float()
    return model


def _attach(file: "ExpertFile", model: Any, device: torch.device) -> None:
    file.attach(model, device=device)
    model.expert_file = file


def _check_quantization(config: Any, folder: Path, has_other_experts: bool) -> None:
    stated = vars(config).pop("quantization_config", None)
    method = stated.get("quant_method", "that it is quantized") if stated else None
    if method is not None and not (method == "fp8" and has_other_experts):
        raise ValueError(
            f"{folder} must be an unquantized checkpoint, or an fp8 one beside a GGUF file of "
            f"experts, but its config says {method}"
        )


def _from_checkpoint(
    folder: Path,
    hub_name: str | None,
    experts: str | os.PathLike[str] | None,
    options: dict[str, bool],
    dtype: Dtype,
    device: torch.device,
) -> Any:
    from capmoe.integrations.transformers import dense_weights
    from capmoe.storage import ExpertFile
    from capmoe.storage.parts import storable_layers

    records = folders.records_of(folder)
    stored, is_dense = loading.config_in(folder, records)
    config = AutoConfig.for_model(**stored) if is_dense else AutoConfig.from_pretrained(folder)
    vars(config).pop(settings.KEY, None)
    _check_quantization(config, folder, experts is not None)
    folders.fit_to_tensors(folder, records)
    if dtype == "auto":
        dtype = config.dtype or dense_weights.dtype_of(folder, hub_name)
    model = _empty(config, dtype, device)
    if is_dense:
        loading.upcycle_as(model, records[0])
    storable_layers(convert(model))  # else the file's reader would blame a valid checkpoint
    file = ExpertFile(experts or folder, **options)
    if records:  # the rest of it depends on the weights, and waits until they are there
        options_alone = settings.without(records[0], "router", "order", *settings.BIAS_KEYS)
        loading.apply_record(model, options_alone)
    _fit_to(file, model, records[0]["layers"] if records else {})
    _attach(file, model, device)
    dense_weights.from_checkpoint(model, folder, hub_name, device)
    for record in records:
        loading.apply_record(model, record)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _fit_to(file: "ExpertFile", model: Any, described: dict[str, settings.Record]) -> None:
    """A file may hold a bias that the settings add, or lack a twin's shared expert of zeros."""
    stored = file.catalog.layers.values()
    has_biases = any(f"gate.{BIAS}" in each.small for each in stored)
    for name, layer in moe_layers(model).items():
        if has_biases and not layer.choice_bias and "choice_bias" in described.get(name, {}):
            layer.expert_bias.set(described[name]["choice_bias"])
        if getattr(layer, "is_twin", False) and not any(each.shared for each in stored):
            layer.shared_expert = layer.shared_expert_gate = None


def _from_gguf(file: "ExpertFile", dtype: Dtype, device: torch.device) -> Any:
    from capmoe.integrations.transformers import dense_weights, gguf_config, gguf_tokenizer

    metadata = file.catalog.metadata
    if metadata is None:
        raise ValueError(f"{file.path} is not a GGUF file: give a checkpoint by its folder")
    config = gguf_config.config_of(file.path, file.catalog)
    if dtype == "auto":
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = convert(_empty(config, dtype, device))
    for number, layer in enumerate(layers_in(model)):
        stated = file.routable(number).options
        layer.routing = layer.configured(**{name: stated[name] for name in stated.keys() & OPTIONS})
    _attach(file, model, device)
    dense_weights.from_gguf(model, file, device)
    try:
        model.tokenizer = gguf_tokenizer.tokenizer_of(file.path, metadata)
    except ValueError as error:
        model.tokenizer = None
        warnings.warn(f"{error}; so model.tokenizer is None", stacklevel=3)
    model.generation_config = GenerationConfig(
        bos_token_id=config.bos_token_id,
        eos_token_id=gguf_tokenizer.end_tokens(metadata) or None,
        pad_token_id=metadata.get("tokenizer.ggml.padding_token_id", config.eos_token_id),
    )
    return model
