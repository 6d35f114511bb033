"""A transformers model from one of llama.cpp's GGUF files.

transformers' own reader has no Granite MoE, takes a Mixtral for a Llama, and ignores the experts'
widths. Here every key and tensor is either used or refused, and the tensors give the sizes.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
import transformers
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations import GGUF_CONFIG_MAPPING

from capmoe.core.config import OPTIONS
from capmoe.integrations.transformers.gguf_tokenizer import end_tokens, tokenizer_of
from capmoe.layers.model import layers_in
from capmoe.storage.expert_file import ExpertFile
from capmoe.storage.formats.catalog import Catalog
from capmoe.storage.formats.gguf_header import OF_EXPERTS, keys_of
from capmoe.storage.modules import PackedEmbedding, PackedLinear, has_kernel


class Family(NamedTuple):
    name: str
    experts_key: str  # the config's name for the number of experts
    width_key: str  # the config's name for their hidden width
    interleaves_rope: bool = False  # whether llama.cpp reorders the rows of q and k


FAMILIES = {
    "granitemoe": Family("GraniteMoe", "num_local_experts", "intermediate_size", True),
    "llama": Family("Mixtral", "num_local_experts", "intermediate_size", True),
    "olmoe": Family("Olmoe", "num_experts", "intermediate_size"),
    "qwen2moe": Family("Qwen2Moe", "num_experts", "moe_intermediate_size"),
    "qwen3moe": Family("Qwen3Moe", "num_experts", "moe_intermediate_size"),
}
GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
EPSILON = "attention.layer_norm_rms_epsilon"
REQUIRED = (
    "context_length", "block_count", "embedding_length", "attention.head_count",
    "expert_used_count", EPSILON,
)  # fmt: skip
# For llama.cpp, zero is the same as no key.
ZERO_IS_ABSENT = ("attention.scale", "embedding_scale", "residual_scale", "rope.scaling.factor")
REALS = (*ZERO_IS_ABSENT, EPSILON, "logit_scale", "rope.freq_base")
USUALLY_TRUE = ("attention.causal", "rope.scaling.finetuned")
HEAD_WIDTHS = ("attention.key_length", "attention.value_length", "rope.dimension_count")


def _family_of(path: Path, metadata: Mapping[str, object] | None) -> Family:
    if metadata is None:
        raise ValueError(f"{path} is not a GGUF file: give a checkpoint by its folder")
    architecture = str(metadata.get("general.architecture"))
    if "capmoe.format_version" in metadata:
        raise ValueError(f"{path} holds only experts: give their checkpoint too")
    if architecture not in FAMILIES:
        raise ValueError(
            f"{path} is a {architecture} model, and capmoe loads only {', '.join(FAMILIES)} from a "
            "GGUF file alone: give its checkpoint too"
        )
    return FAMILIES[architecture]


def config_of(path: Path, catalog: Catalog) -> PreTrainedConfig:
    family, metadata = _family_of(path, catalog.metadata), catalog.metadata or {}
    prefix = f"{metadata['general.architecture']}."
    keys = {key: x for key, x in keys_of(metadata).items() if x or key not in ZERO_IS_ABSENT}
    optional = (*REALS, *HEAD_WIDTHS, "attention.head_count_kv")
    for key in (*REQUIRED, *(key for key in optional if key in keys)):
        value, kind = keys.get(key), int | float if key in REALS else int
        if not (isinstance(value, kind) and 0 < keys[key] < 2**31):
            raise ValueError(f"{path}: {prefix}{key} must be a positive number, got {value}")
    if "token_embd.weight" not in catalog.tensors:
        raise ValueError(f"{path}: token_embd.weight is missing")
    if list(catalog.layers) != [*range(min(keys["block_count"], len(catalog.layers) + 1))]:
        raise ValueError(
            f"{path} has {keys['block_count']} layers, and experts in {list(catalog.layers)}"
        )
    widths = {key: keys.pop(key) for key in HEAD_WIDTHS if key in keys}
    head_dim = widths.get(HEAD_WIDTHS[0], keys["embedding_length"] // keys["attention.head_count"])
    names = GGUF_CONFIG_MAPPING["llama"] | (GRANITE_SCALES if family.name == "GraniteMoe" else {})
    options = {name: keys.pop(key) for key, name in names.items() if key in keys}
    layer = catalog.layers[0]
    _, width, count = layer.sizes
    options |= {
        family.experts_key: count,
        family.width_key: width,
        "num_experts_per_tok": layer.options["top_k"],
        "head_dim": head_dim,
        "vocab_size": (catalog.tensors["token_embd.weight"].shape or (0,))[0],
        "tie_word_embeddings": "output.weight" not in catalog.tensors,
        "rope_parameters": _pop_rope(keys, options.pop("rope_theta", 10000.0)),
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }
    options.setdefault("num_key_value_heads", options["num_attention_heads"])
    if family.name == "GraniteMoe":
        options.setdefault("attention_multiplier", head_dim**-0.5)
    elif family.name == "Qwen2Moe":
        options["qkv_bias"] = "blk.0.attn_q.bias" in catalog.tensors
        if layer.shared:
            options["shared_expert_intermediate_size"] = layer.shared["up"].shape[0]
    if family.name not in ("GraniteMoe", "Mixtral"):
        options["norm_topk_prob"] = layer.options["normalize_gates"]
    keys |= {key: width for key, width in widths.items() if width != head_dim}
    # The catalog has read the routing keys. Any other key that is left must have no effect.
    for key, value in keys.items():
        is_usual = value is True if key in USUALLY_TRUE else not value
        if not (OF_EXPERTS.fullmatch(key) or is_usual):
            raise ValueError(f"{path} states {prefix}{key} = {value}, which capmoe cannot honour")
    try:
        return getattr(transformers, f"{family.name}Config")(**options)
    except Exception as error:  # the config's validators raise their own exception classes
        raise ValueError(f"{path} has keys that transformers refuses: {error}") from error


def _pop_rope(keys: dict[str, Any], base: float) -> dict[str, object]:
    """The config's `rope_parameters`. The keys that were used are removed from `keys`."""
    kind, rope = keys.get("rope.scaling.type"), {"rope_type": "default", "rope_theta": base}
    if kind not in ("none", "linear", "yarn"):
        return rope
    del keys["rope.scaling.type"]
    factor = keys.pop("rope.scaling.factor", 1.0)
    original_length = keys.pop("rope.scaling.original_context_length", None)
    if kind != "none":
        keys.pop("rope.scaling.finetuned", None)
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn" and original_length:
        rope["original_max_position_embeddings"] = original_length
    return rope


def fill(model: PreTrainedModel, file: ExpertFile, device: torch.device) -> None:
    """Give an empty, converted model the file's routing options, weights and tokenizer."""
    metadata, config = file.catalog.metadata or {}, model.config
    for number, layer in enumerate(layers_in(model)):
        options = file.routable(number).options
        layer.routing = layer.configured(**{n: options[n] for n in options.keys() & OPTIONS})
    file.attach(model, device=device)
    model.expert_file = file
    _load_dense_weights(model, file, device)
    try:
        model.tokenizer = tokenizer_of(file.path, metadata)
    except ValueError as error:
        model.tokenizer = None
        warnings.warn(f"{error}; so model.tokenizer is None", stacklevel=3)
    model.generation_config = GenerationConfig(
        bos_token_id=config.bos_token_id,
        eos_token_id=end_tokens(metadata) or None,
        pad_token_id=metadata.get("tokenizer.ggml.padding_token_id", config.eos_token_id),
    )


def _load_dense_weights(model: PreTrainedModel, file: ExpertFile, device: torch.device) -> None:
    """On a CPU, a quantized matrix stays packed if there is a kernel for its type."""
    path, catalog = file.path, file.catalog
    metadata, config = catalog.metadata or {}, model.config
    interleaves = _family_of(path, metadata).interleaves_rope
    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    architecture = codes[metadata["general.architecture"]]
    gguf_names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    state, packed, used = {}, {}, set()
    for name, empty in model.state_dict().items():
        if not empty.is_meta or name in model.all_tied_weights_keys:
            continue
        gguf_name = gguf_names.get_name(name, (".weight", ".bias")) or name
        if gguf_name not in catalog.tensors:
            raise ValueError(f"{path}: {gguf_name} is missing")
        matrix = catalog.tensors[gguf_name].checked(*empty.shape)
        is_packed = device.type == "cpu" and empty.dim() == 2 and has_kernel(matrix.kind, "torch")
        values = matrix.copy() if is_packed else matrix.load().to(device, empty.dtype)
        if interleaves and name.split(".")[-2] in ("q_proj", "k_proj"):
            pairs = values.unflatten(0, (-1, config.head_dim // 2, 2))
            values = pairs.transpose(1, 2).reshape(values.shape)
        if is_packed:
            packed[name.removesuffix(".weight")] = matrix, values
        else:
            state[name] = values
        used.add(gguf_name)
    for layer in catalog.layers.values():
        parts = (*layer.routed, layer.shared, layer.small)
        used |= {tensor.name for part in parts for tensor in part.values()}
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
