"""What the keys of one of llama.cpp's files say of its routing."""

import re
from typing import Any

# llama.cpp keeps these facts in its code, so its files do not hold them. All use SwiGLU.
NORMALIZES_GATES = {
    "llama": True, "qwen2moe": False, "qwen3moe": True, "olmoe": False, "deepseek2": False,
    "granitemoe": True,
}  # fmt: skip
SOFTMAX, SIGMOID, SOFTMAX_OF_THE_CHOSEN = 1, 2, 3
OPTIONS = {
    "expert_used_count": "top_k",
    "expert_weights_scale": "gate_scale",
    "expert_group_count": "num_groups",
    "expert_group_used_count": "top_groups",
}
# The tensors' shapes, and which of them there are, say the same.
SIZES = (
    "expert_count", "expert_feed_forward_length", "expert_shared_feed_forward_length",
    "expert_shared_count", "moe_every_n_layers", "interleave_moe_layer_step",
)  # fmt: skip
OF_EXPERTS = re.compile(r"(expert|moe|swiglu)\w*|interleave_moe_layer_step")


def keys_of(metadata: dict[str, Any]) -> dict[str, Any]:
    """Those of the file's architecture, without its name."""
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def read_routing(
    metadata: dict[str, Any], number: int, biased: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """A layer's options of `MoE`, and the stated keys that none of them can honour, in words."""
    architecture = str(metadata.get("general.architecture"))
    keys = {
        key: value[number] if isinstance(value, list) and number < len(value) else value
        for key, value in keys_of(metadata).items()
        if OF_EXPERTS.fullmatch(key) and key not in SIZES
    }
    options: dict[str, Any] = {}
    if architecture in NORMALIZES_GATES:
        options = {"activation": "swiglu", "normalize_gates": NORMALIZES_GATES[architecture]}
        options |= {"gate_scale": 1.0, "num_groups": 1}
        if not biased:  # with a bias, llama.cpp tells by the model's sizes
            options["score"] = "softmax"
    if (normalizes := keys.pop("expert_weights_norm", None)) is not None:
        options["normalize_gates"] = bool(normalizes)
    # For llama.cpp, zero is the same as no key.
    keys = {key: value for key, value in keys.items() if value}
    options |= {option: keys.pop(key) for key, option in OPTIONS.items() if key in keys}
    if "num_groups" in options:
        options.setdefault("top_groups", options["num_groups"])
    function = keys.get("expert_gating_func")
    if function in (SOFTMAX, SIGMOID) or (function == SOFTMAX_OF_THE_CHOSEN and not biased):
        del keys["expert_gating_func"]
        options["score"] = "sigmoid" if function == SIGMOID else "softmax"
        if function == SOFTMAX_OF_THE_CHOSEN:
            options["normalize_gates"] = True
    elif function is not None:
        options.pop("score", None)
    return options, {key: f"{architecture}.{key} = {value}" for key, value in keys.items()}
