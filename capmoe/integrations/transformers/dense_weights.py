"""What a model with mapped experts still lacks, from its checkpoint or from a GGUF file."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from capmoe.integrations.transformers.checkpoints import renamed_as_loaded
from capmoe.integrations.transformers.gguf_config import family_of
from capmoe.storage.expert_file import ExpertFile
from capmoe.storage.formats.checkpoint import INDEX, WHOLE, read_checkpoint, read_index
from capmoe.storage.formats.tensors import Stored
from capmoe.storage.modules import PackedEmbedding, PackedLinear, has_kernel

FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
SCALES = ("_scale_inv", "_scale")  # after the name of an fp8 weight; both are factors
NORM = "model.norm.weight"


def _lacking(model: Any) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.state_dict().items() if tensor.is_meta}


def _tensors(folder: Path, hub_name: str | None, wanted: set[str]) -> dict[str, Stored]:
    """Opens, and with `hub_name` downloads, only the shards that hold a wanted tensor."""
    if hub_name is not None:
        shards = read_index(folder, wanted).values() if (folder / INDEX).exists() else [WHOLE]
        snapshot_download(hub_name, allow_patterns=sorted(set(shards)))
    return read_checkpoint(folder, wanted)


def dtype_of(folder: Path, hub_name: str | None) -> torch.dtype:
    """For a config that does not say."""
    norm = _tensors(folder, hub_name, {NORM}).get(NORM)
    return norm.checked(*norm.shape).load().dtype if norm else torch.float32


def from_checkpoint(model: Any, folder: Path, hub_name: str | None, device: torch.device) -> None:
    lacking = _lacking(model)
    # Some families store a tensor under another name, or in pieces.
    as_stored = revert_weight_conversion(model, dict(lacking))
    shapes = {name: tuple(empty.shape) for name, empty in (as_stored | lacking).items()}
    tensors = _tensors(folder, hub_name, {name + end for name in shapes for end in ("", *SCALES)})

    def read(name: str) -> Tensor:
        if tensors[name].type_name in FP8:
            return _scaled(tensors, name, shapes[name], folder)
        return tensors[name].checked(*shapes[name]).load()

    def placed(name: str, values: Tensor) -> Tensor:
        return values.to(device, lacking[name].dtype)

    state = {name: placed(name, read(name)) for name in lacking if name in tensors}
    others = {name: read(name) for name in as_stored if name in tensors and name not in lacking}
    for name, values in renamed_as_loaded(model, lacking, others).items():
        if name in lacking and values.shape == lacking[name].shape:
            state[name] = placed(name, values)
    if missing := [n for n in lacking if n not in state and n not in model.all_tied_weights_keys]:
        raise ValueError(f"{folder}: {missing[0]} is missing")
    model.load_state_dict(state, strict=False, assign=True)
    for target, source in model.all_tied_weights_keys.items():
        if target not in state:
            owner, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(source))


def _scaled(tensors: dict[str, Stored], name: str, shape: tuple[int, ...], folder: Path) -> Tensor:
    """An fp8 matrix times its factors: one in all, one for each row, or one for each block."""
    matrix = tensors[name]
    stored = next((tensors[name + end] for end in SCALES if name + end in tensors), None)
    if stored is None or len(shape) != 2 or matrix.shape != shape:
        raise matrix.refuse(
            f"is fp8, so it must be a {list(shape)} matrix with a {name}{SCALES[0]}"
        )
    config = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    factors = stored._replace(shape=(*stored.shape, 1, 1)[:2])
    block = config.get("weight_block_size") or [
        size if count == 1 else 1 for size, count in zip(matrix.shape, factors.shape, strict=True)
    ]
    if len(block) != 2 or not all(type(each) is int and each > 0 for each in block):
        raise ValueError(f"{folder}: weight_block_size must be two sizes, got {block}")
    counts = [-(-size // each) for size, each in zip(matrix.shape, block, strict=True)]
    rows, columns = (
        torch.arange(size) // each for size, each in zip(matrix.shape, block, strict=True)
    )
    matrix.span.hint()
    values = matrix.span.view().view(FP8[matrix.type_name]).view(matrix.shape).float()
    return values * factors.checked(*counts).load().float()[rows][:, columns]


def from_gguf(model: Any, file: ExpertFile, device: torch.device) -> None:
    """On a CPU, a matrix of a type that has a kernel stays quantized."""
    path, catalog = file.path, file.catalog
    metadata, config = catalog.metadata or {}, model.config
    interleaves = family_of(path, metadata).interleaves_rope
    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(
        codes[metadata["general.architecture"]], config.num_hidden_layers
    )
    state, packed, used = {}, {}, set()
    for name, empty in _lacking(model).items():
        if name in model.all_tied_weights_keys:
            continue
        theirs = names.get_name(name, (".weight", ".bias")) or name
        if theirs not in catalog.tensors:
            raise ValueError(f"{path}: {theirs} is missing")
        matrix = catalog.tensors[theirs].checked(*empty.shape)
        stays = device.type == "cpu" and empty.dim() == 2 and has_kernel(matrix.kind, "torch")
        values = matrix.copy() if stays else matrix.load().to(device, empty.dtype)
        if interleaves and name.split(".")[-2] in ("q_proj", "k_proj"):
            pairs = values.unflatten(0, (-1, config.head_dim // 2, 2))
            values = pairs.transpose(1, 2).reshape(values.shape)
        if stays:
            packed[name.removesuffix(".weight")] = matrix, values
        else:
            state[name] = values
        used.add(theirs)
    for layer in catalog.layers.values():
        used |= {
            m.name for part in (*layer.routed, layer.shared, layer.small) for m in part.values()
        }
    for name in catalog.tensors.keys() - used:
        raise catalog.tensors[name].refuse(f"has no place in a {type(model).__name__}")
    model.load_state_dict(state, strict=False, assign=True)
    for target, source in model.all_tied_weights_keys.items():
        owner, source_owner = target.removesuffix(".weight"), source.removesuffix(".weight")
        if source_owner in packed:
            packed[owner] = packed[source_owner]
            # Packed modules have no `weight` for transformers to tie again.
            model.all_tied_weights_keys, config.tie_word_embeddings = {}, False
        else:
            model.get_submodule(owner).weight = model.get_parameter(source)
    for name, (matrix, rows) in packed.items():
        old = model.get_submodule(name)
        if isinstance(old, nn.Embedding):
            model.set_submodule(name, PackedEmbedding(matrix, rows, old.weight.dtype))
        else:
            model.set_submodule(name, PackedLinear(matrix, rows, old.bias, file.exact))
