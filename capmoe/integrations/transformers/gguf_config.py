"""A transformers config from the keys of one of llama.cpp's files.

transformers' own reader has no Granite MoE, takes a Mixtral for a Llama, and ignores the experts'
widths. Here a key is used or refused, and the sizes are those of the tensors.
"""

from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.integrations import GGUF_CONFIG_MAPPING

from capmoe.storage.formats.catalog import Catalog
from capmoe.storage.formats.gguf_header import OF_EXPERTS, keys_of


class Family(NamedTuple):
    name: str
    experts: str  # what its config calls the number of experts
    width: str  # and their hidden width
    interleaves_rope: bool = False  # llama.cpp reorders the rows of q and k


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


def family_of(path: Path, metadata: dict[str, Any]) -> Family:
    architecture = str(metadata.get("general.architecture"))
    if "capmoe.format_version" in metadata:
        raise ValueError(f"{path} holds only experts: give their checkpoint too")
    if architecture not in FAMILIES:
        raise ValueError(
            f"{path} is a {architecture} model, and capmoe loads only {', '.join(FAMILIES)} from a "
            "GGUF file alone: give its checkpoint too"
        )
    return FAMILIES[architecture]


def config_of(path: Path, catalog: Catalog) -> Any:
    metadata = catalog.metadata or {}
    family, keys = family_of(path, metadata), keys_of(metadata)
    prefix = f"{metadata['general.architecture']}."
    keys = {key: value for key, value in keys.items() if value or key not in ZERO_IS_ABSENT}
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
        family.experts: count,
        family.width: width,
        "num_experts_per_tok": layer.options["top_k"],
        "head_dim": head_dim,
        "vocab_size": (catalog.tensors["token_embd.weight"].shape or (0,))[0],
        "tie_word_embeddings": "output.weight" not in catalog.tensors,
        "rope_parameters": _rope(keys, options.pop("rope_theta", 10000.0)),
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
    # The routing has been read. Nothing that llama.cpp leaves at zero does anything.
    for key, value in keys.items():
        is_usual = value is True if key in USUALLY_TRUE else not value
        if not (OF_EXPERTS.fullmatch(key) or is_usual):
            raise ValueError(f"{path} states {prefix}{key} = {value}, which capmoe cannot honour")
    try:
        return getattr(transformers, f"{family.name}Config")(**options)
    except Exception as error:  # its validators have classes of their own
        raise ValueError(f"{path} has keys that transformers refuses: {error}") from error


def _rope(keys: dict[str, Any], base: float) -> dict[str, Any]:
    """Takes the keys that it uses."""
    kind, rope = keys.get("rope.scaling.type"), {"rope_type": "default", "rope_theta": base}
    if kind not in ("none", "linear", "yarn"):
        return rope
    del keys["rope.scaling.type"]
    factor = keys.pop("rope.scaling.factor", 1.0)
    trained = keys.pop("rope.scaling.original_context_length", None)
    if kind != "none":
        keys.pop("rope.scaling.finetuned", None)
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn" and trained:
        rope["original_max_position_embeddings"] = trained
    return rope
