"""Every MoE architecture of the installed transformers, tiny and random."""

import importlib
import inspect
import re
from pathlib import Path

import torch

from tests.support.tiny_models import transformers

# isort: split
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

MOE_PATTERN = (
    r"self\.experts\b|class \w*Experts\w*\(|num_experts|num_local_experts|n_routed_experts"
)


def is_installed(name, pattern=MOE_PATTERN):
    path = Path(transformers.__file__).parent / "models" / name / f"modeling_{name}.py"
    return path.exists() and re.search(pattern, path.read_text("utf-8")) is not None


def all_set_to(value, names):
    return dict.fromkeys(names.split(), value)


SMALL = {
    **all_set_to(64, "vocab_size vocab_size_per_layer_input"),
    **all_set_to(32, "hidden_size d_model text_hidden_size out_hidden_size ple_embed_dim"),
    **all_set_to(
        48,
        """intermediate_size ffn_hidden_size intermediate_size_mlp dense_intermediate_size d_ff
        first_dense_intermediate_size mlp_only_intermediate_size encoder_ffn_dim decoder_ffn_dim""",
    ),
    **all_set_to(
        24,
        """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_intermediate_size shared_experts_intermediate_size
        moe_shared_expert_intermediate_size share_expert_dim""",
    ),
    **all_set_to(
        4,
        """num_hidden_layers n_layers encoder_layers decoder_layers num_decoder_layers num_layers
        num_attention_heads num_key_value_heads n_heads num_heads encoder_attention_heads
        decoder_attention_heads swa_num_attention_heads swa_num_key_value_heads linear_num_heads
        linear_num_key_heads linear_num_value_heads index_n_heads index_num_heads mamba_n_heads
        mamba_num_heads num_sliding_attention_heads mamba_dt_rank zero_expert_num""",
    ),
    **all_set_to(
        8,
        """num_experts num_local_experts n_routed_experts moe_num_experts head_dim swa_head_dim
        global_head_dim d_kv kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim
        linear_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size mamba_chunk_size
        chunk_size hidden_size_per_layer_input hc_lowrank loop_gate_rank""",
    ),
    **all_set_to(
        16,
        """kv_lora_rank q_lora_rank o_lora_rank index_head_dim mamba_d_head mamba_head_dim
        router_hidden_size moe_hidden_size""",
    ),
    **all_set_to(
        2,
        """num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts n_group
        num_expert_group o_groups""",
    ),
    **all_set_to(1, "topk_group first_k_dense_replace num_dense_layers n_groups"),
    "max_position_embeddings": 128,
    "ngram_vocab_size_base": 512,
    "split_ngram_parts": 2,
    "initializer_range": 0.1,
    "rotary_dim": 4,
    "use_cache": False,
}


def rope(section):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": section}
    }


EXTRA = {
    "aria": {"intermediate_size": 24},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {
            "hidden_size": 32,
            "ffn_hidden_size": 32,
            "moe_num_experts": 8,
            "moe_top_k": 2,
        },
    },
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "gemma4": {"enable_moe_block": True},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "switch_transformers": {
        "num_sparse_encoder_layers": 2,
        "num_sparse_decoder_layers": 2,
        "decoder_start_token_id": 0,
    },
    "nllb_moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "vitpose_backbone": {"part_features": 8, "image_size": [32, 32]},
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "dots3_note": {
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
        "swa_v_head_dim": 8,
        "head_dim": 16,
    },
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 16], **rope([1, 1, 2])},
    "glm4v_moe": {"head_dim": 16, "hidden_size": 64, **rope([2, 1, 1])},
    "glm5_next": {"qk_rope_head_dim": 0},
    "hy_v4_vl": rope([2, 1, 1]),
    **all_set_to({"unpadded_vocab_size": 64}, "inkling2 inkling2_loop"),
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "step3p7": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}
TYPE = {"inkling": "inkling_text", "step3p7": "step3p5", "nllb_moe": "nllb-moe"}


def build(name, **more):
    types = [t for t in CONFIG_MAPPING_NAMES if model_type_to_module_name(t) == name]
    kind = TYPE.get(name) or (f"{name}_text" if f"{name}_text" in types else name)
    config_class = CONFIG_MAPPING[kind]
    fields = set(config_class.__dataclass_fields__)
    default = config_class().to_dict()
    options = {k: v for k, v in SMALL.items() if k in fields}
    options |= {
        k: None if "eos" in k else 1 for k in fields if re.fullmatch("(pad|bos)_token_id", k)
    }
    if "eos_token_id" in fields and default.get("eos_token_id") is not None:
        options["eos_token_id"] = 2
    options |= EXTRA.get(name, {}) | more
    config = config_class(**options)
    source = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    classes = [
        c
        for n, c in vars(source).items()
        if inspect.isclass(c)
        and issubclass(c, PreTrainedModel)
        and c.__module__ == source.__name__
        and "PreTrained" not in n
    ]
    matching = [c for c in classes if c.config_class is config_class] or [
        c for c in classes if "TextModel" in c.__name__
    ]
    cls = min(
        matching,
        key=lambda c: ("CausalLM" not in c.__name__, "For" in c.__name__, "Encoder" in c.__name__),
    )
    torch.manual_seed(0)
    model = cls._from_config(config, experts_implementation="eager", attn_implementation="eager")
    with torch.no_grad():  # zero routers make ties, and zero biases or unit norms hide faults
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and re.search(r"expert|router|\.gate\.|moe", key):
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model.float().eval()


def inputs_of(model):
    ids = torch.randint(3, 60, (2, 12), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.ones(2, 3, 32, 32), "dataset_index": torch.tensor([0, 3])}
    decoder = {"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", 0) else {}
    return {"input_ids": ids, "attention_mask": mask, **decoder}


def run(model):
    """The output and the gradients, by name."""
    model.zero_grad()
    torch.manual_seed(2)
    y = model(**inputs_of(model))[0]
    (y * torch.randn(y.shape, generator=torch.Generator().manual_seed(3))).sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": y.detach()} | grads


def worst_error(ours, theirs):
    """The worst error, relative to its tensor's size, and that tensor's name."""
    theirs = {name: tensor for name, tensor in theirs.items() if tensor.numel()}
    floor = 1e-3 * max(tensor.abs().max() for tensor in theirs.values())
    errors = {
        name: (ours.get(name, 0) - tensor).abs().max() / max(tensor.abs().max(), floor)
        for name, tensor in theirs.items()
    }
    return max((error.nan_to_num(9).item(), name) for name, error in errors.items())
