"""`load_mapped`, which loads a pretrained model and leaves its experts in their file.

Whatever needs the `storage` extra is imported only when it is called.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
import transformers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.core_model_loading import revert_weight_conversion

from capmoe.core.checks import FLOAT_DTYPES, check_option
from capmoe.core.state import forked_rng
from capmoe.integrations.transformers.conversion import convert
from capmoe.integrations.transformers.loading import (
    WEIGHTS,
    Checkpoint,
    apply_to,
    find_folder,
    restructure,
)
from capmoe.integrations.transformers.modules import origin_of
from capmoe.integrations.transformers.saving import convert_saved_tensors
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.router import BIAS

if TYPE_CHECKING:
    from capmoe.storage import ExpertFile
    from capmoe.storage.mapping import Stored

Dtype = torch.dtype | Literal["auto"]
FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
SCALE_SUFFIXES = ("_scale_inv", "_scale")  # despite the first name, both multiply an fp8 weight
FINAL_NORM = "model.norm.weight"


def load_mapped(
    name_or_path: str | os.PathLike[str],
    experts: str | os.PathLike[str] | None = None,
    *,
    dtype: Dtype = "auto",
    device: torch.device | str = "cpu",
    hints: bool = True,
    predict: bool = False,
    exact: bool = True,
) -> PreTrainedModel:
    """A causal language model for inference, with all but its experts loaded on `device`.

    `name_or_path` is a checkpoint, or one of llama.cpp's GGUF files, whose tokenizer is then
    `model.tokenizer`. The experts are mapped from it, or from the GGUF file `experts`.
    `model.expert_file` is the `capmoe.storage.ExpertFile`, which takes the last three options.
    """
    from capmoe.integrations.transformers import gguf_model
    from capmoe.storage import ExpertFile
    from capmoe.storage.parts import storable_layers

    check_option("dtype", dtype, ("auto", *FLOAT_DTYPES))
    device, options = torch.device(device), {"hints": hints, "predict": predict, "exact": exact}
    if _is_one_file(name_or_path):
        if experts is not None:
            raise ValueError(
                f"experts goes with a checkpoint's folder, and {name_or_path} is a file"
            )
        if dtype == "auto":
            dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        file = ExpertFile(name_or_path, **options)
        model = convert(_empty_model(gguf_model.config_of(file.path, file.catalog), dtype, device))
        gguf_model.fill(model, file, device)
    else:
        folder = find_folder(name_or_path, *([] if experts else [WEIGHTS]))
        checkpoint = Checkpoint(folder, str(name_or_path))
        model = _build(checkpoint, dtype, device, may_be_fp8=experts is not None)
        restructure(model, checkpoint)
        # This check comes first, or the file's reader would blame a valid checkpoint.
        storable_layers(model if layers_in(model) else convert(model))
        _attach(model, checkpoint, ExpertFile(experts or folder, **options), device)
        _load_other_weights(model, checkpoint, device)
        for settings in checkpoint.settings:
            apply_to(model, settings)
        if (folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.requires_grad_(False).eval()


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    if _is_one_file(name_or_path):
        from capmoe.integrations.transformers.gguf_tokenizer import tokenizer_of
        from capmoe.storage.formats.catalog import read_catalog

        path = Path(name_or_path)
        tokenizer = tokenizer_of(path, read_catalog(path).metadata or {})
    else:
        tokenizer = AutoTokenizer.from_pretrained(name_or_path)
        # For a folder without a tokenizer, transformers makes one that has only special tokens.
        tokenizer = tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) else None
    if tokenizer is None:
        raise ValueError(f"{name_or_path} holds no tokenizer")
    return tokenizer


def _is_one_file(name_or_path: str | os.PathLike[str]) -> bool:
    path = Path(name_or_path)
    return path.is_file() or (path.suffix == ".gguf" and not path.is_dir())


def _empty_model(
    config: PreTrainedConfig, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """A model on the meta device, except for buffers that are not saved, such as rotary ones."""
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


def _build(
    checkpoint: Checkpoint, dtype: Dtype, device: torch.device, may_be_fp8: bool
) -> PreTrainedModel:
    if checkpoint.is_upcycled:
        config = AutoConfig.for_model(**checkpoint.config)
    else:
        config = AutoConfig.from_pretrained(checkpoint.folder)
    quantization = vars(config).pop("quantization_config", None)
    method = quantization.get("quant_method", "that it is quantized") if quantization else None
    if method is not None and not (method == "fp8" and may_be_fp8):
        raise ValueError(
            f"{checkpoint.folder} must be an unquantized checkpoint, or an fp8 one beside a "
            f"GGUF file of experts, but its config says {method}"
        )
    if dtype == "auto" and config.dtype is None:
        norm = _open(checkpoint, {FINAL_NORM}).get(FINAL_NORM)
        dtype = norm.checked(*norm.shape).load().dtype if norm else torch.float32
    return _empty_model(config, config.dtype if dtype == "auto" else dtype, device)


def _attach(
    model: PreTrainedModel, checkpoint: Checkpoint, file: "ExpertFile", device: torch.device
) -> None:
    stored = file.catalog.layers.values()
    has_biases = any(f"gate.{BIAS}" in layer.small for layer in stored)
    for name, layer in moe_layers(model).items() if checkpoint.settings else ():
        # The file may hold a bias that the settings add, or lack a shared expert of zeros.
        bias = checkpoint.settings[0].layers[name].choice_bias
        if has_biases and bias and not layer.choice_bias:
            layer.expert_bias.set(torch.tensor(bias))
        if origin_of(layer).was_upcycled and not any(x.shared for x in stored):
            layer.shared_expert = layer.shared_expert_gate = None
    file.attach(model, device=device)
    model.expert_file = file


def _open(checkpoint: Checkpoint, wanted: set[str]) -> dict[str, "Stored"]:
    """Open only the shards that hold a wanted tensor, and download them if need be."""
    from capmoe.storage.formats.checkpoint import INDEX, WHOLE, read_checkpoint, read_index

    folder, files = checkpoint.folder, set(checkpoint.files.values())
    if not (files and all(path.exists() for path in files)):
        shards = read_index(folder, wanted).values() if (folder / INDEX).exists() else [WHOLE]
        find_folder(checkpoint.name, *sorted(set(shards)))
    return read_checkpoint(folder, wanted)


def _load_other_weights(
    model: PreTrainedModel, checkpoint: Checkpoint, device: torch.device
) -> None:
    empty = {name: tensor for name, tensor in model.state_dict().items() if tensor.is_meta}
    # Some families store a tensor under another name, or in pieces.
    as_stored = revert_weight_conversion(model, dict(empty))
    shapes = {name: tuple(tensor.shape) for name, tensor in (as_stored | empty).items()}
    tensors = _open(checkpoint, {n + end for n in shapes for end in ("", *SCALE_SUFFIXES)})

    def read(name: str) -> Tensor:
        if tensors[name].type_name in FP8:
            return _dequantize_fp8(tensors, name, shapes[name], checkpoint)
        return tensors[name].checked(*shapes[name]).load()

    state = {n: read(n).to(device, empty[n].dtype) for n in empty if n in tensors}
    others = {name: read(name) for name in as_stored if name in tensors and name not in empty}
    for name, values in convert_saved_tensors(model, empty, others).items():
        if name in empty and values.shape == empty[name].shape:
            state[name] = values.to(device, empty[name].dtype)
    tied = model.all_tied_weights_keys
    if missing := [name for name in empty if name not in state and name not in tied]:
        raise ValueError(f"{checkpoint.folder}: {missing[0]} is missing")
    model.load_state_dict(state, strict=False, assign=True)
    for target, source in tied.items():
        if target not in state or torch.equal(state[target], model.get_parameter(source)):
            owner, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(source))


def _dequantize_fp8(
    tensors: dict[str, "Stored"], name: str, shape: tuple[int, ...], checkpoint: Checkpoint
) -> Tensor:
    """An fp8 matrix has one scale in all, one for each row, or one for each block."""
    matrix = tensors[name]
    scales = next((tensors[name + end] for end in SCALE_SUFFIXES if name + end in tensors), None)
    if scales is None or len(shape) != 2 or matrix.shape != shape:
        raise matrix.refuse(
            f"is fp8, so it must be a {list(shape)} matrix with a {name}{SCALE_SUFFIXES[0]}"
        )
    scales = scales._replace(shape=(*scales.shape, 1, 1)[:2])
    block = (checkpoint.config.get("quantization_config") or {}).get("weight_block_size") or [
        size if count == 1 else 1 for size, count in zip(shape, scales.shape, strict=True)
    ]
    if len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        raise ValueError(f"{checkpoint.folder}: weight_block_size must be two sizes, got {block}")
    counts = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    rows, columns = (torch.arange(size) // side for size, side in zip(shape, block, strict=True))
    matrix.span.hint()
    values = matrix.span.view().view(FP8[matrix.type_name]).view(shape).float()
    return values * scales.checked(*counts).load().float()[rows][:, columns]
