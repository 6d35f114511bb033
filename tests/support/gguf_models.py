"""Tiny models in llama.cpp's layout, written without capmoe's code."""

import functools
import json

import torch

from tests.support.stored import Type, dequantize, gguf, write_gguf
from tests.support.texts import default_text
from tests.support.tiny_models import transformers

VOCABULARY, D, HEADS = 300, 64, 4
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
GRANITE = {
    "attention.scale": ("attention_multiplier", 0.125),
    "embedding_scale": ("embedding_multiplier", 3.0),
    "residual_scale": ("residual_multiplier", 0.5),
    "logit_scale": ("logits_scaling", 2.0),
}
ARCHITECTURES = {
    "granitemoe": (
        "GraniteMoe",
        {"num_local_experts": 4, "tie_word_embeddings": True, **dict(GRANITE.values())},
    ),
    "llama": ("Mixtral", {"num_local_experts": 4}),
    "olmoe": ("Olmoe", {"num_experts": 4, "num_key_value_heads": HEADS}),
    "qwen2moe": ("Qwen2Moe", {**EXPERTS, "shared_expert_intermediate_size": 64}),
    "qwen3moe": ("Qwen3Moe", {**EXPERTS, "head_dim": 32, "norm_topk_prob": True}),
}  # fmt: skip
NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output",
    "model.layers": "blk", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output", "block_sparse_moe.router": "mlp.gate",
    "block_sparse_moe": "mlp", "mlp.gate.": "ffn_gate_inp.",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}  # fmt: skip
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}<s>"


@functools.cache
def tokenizer_keys():
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer()
    text = [default_text()[:20_000].decode()]
    trained.train_from_iterator(text, VOCABULARY, 2, False, ["<s>", "</s>"])
    model = json.loads(trained.to_str())["model"]
    keys = {
        "model": "gpt2", "pre": "gpt-2", "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "merges": [" ".join(pair) for pair in model["merges"]], "bos_token_id": 0,
        "eos_token_id": 1, "token_type": [3, 3] + [1] * (VOCABULARY - 2),
    }  # fmt: skip
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _model(architecture, rope):
    family, options = ARCHITECTURES[architecture]
    common = {
        "vocab_size": VOCABULARY, "hidden_size": D, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": HEADS, "num_key_value_heads": 2, "num_experts_per_tok": 2,
        "rms_norm_eps": 2**-10, "max_position_embeddings": 256, "bos_token_id": 0,
        "eos_token_id": 1, "pad_token_id": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | (rope or {}),
    }  # fmt: skip
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**common | options)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    for name, weight in model.named_parameters():
        weight.normal_(float("norm" in name), 0.1)
    return model


def written(architecture, path, kind="F32", keys=None, tensors=None, rope=None):
    """Write the file, and return a transformers model with the same weights."""
    with torch.device("cpu"):
        model, stored = _model(architecture, rope), {}
    head_dim = model.model.layers[0].self_attn.head_dim
    for name, weight in model.named_parameters():
        name = functools.reduce(lambda text, pair: text.replace(*pair), NAMES.items(), name)
        qtype = kind if weight.dim() > 1 and "_inp" not in name else "F32"
        weight.copy_(dequantize(gguf.quantize(weight.numpy(), Type[qtype]), qtype))
        if architecture in ("llama", "granitemoe") and name.endswith(("_q.weight", "_k.weight")):
            weight = weight.view(-1, 2, head_dim // 2, D).transpose(1, 2).reshape(-1, D)
        parts = {name: weight.flatten() if "inp_shexp" in name else weight}
        if "gate_up" in name:
            names = (name.replace("gate_up", half) for half in ("gate", "up"))
            parts = dict(zip(names, weight.chunk(2, 1), strict=True))
        for part, values in parts.items():
            stored[part] = gguf.quantize(values.contiguous().numpy(), Type[qtype]), qtype
    stated = {
        "context_length": 256, "block_count": 2, "embedding_length": D, "feed_forward_length": 96,
        "attention.head_count": HEADS, "attention.head_count_kv": model.config.num_key_value_heads,
        "attention.key_length": head_dim, "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 2**-10, "rope.freq_base": 500.0, "expert_count": 4,
        "expert_used_count": 2, "tokenizer.chat_template": TEMPLATE, **tokenizer_keys(),
    }  # fmt: skip
    if architecture == "granitemoe":
        stated |= {key: value for key, (_, value) in GRANITE.items()}
    if architecture.startswith("qwen"):
        stated |= {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 64}
    stored, stated = (
        {name: value for name, value in (defaults | (changes or {})).items() if value is not None}
        for defaults, changes in ((stored, tensors), (stated, keys))
    )
    write_gguf(path, architecture, stored, **stated)
    return model
