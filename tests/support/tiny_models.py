"""Tiny random transformers models."""

import pytest
import torch

from tests.support.marks import exhaustive

transformers = pytest.importorskip("transformers")

COMMON = {
    "vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
FAMILIES = {
    "Mixtral": {"num_local_experts": 6},
    "Qwen2Moe": {
        "num_experts": 6, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20,
    },
    "Qwen3Moe": {"num_experts": 6, "moe_intermediate_size": 12, "norm_topk_prob": True},
    "Olmoe": {"num_experts": 6},
    "DeepseekV3": {
        "n_routed_experts": 6, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 12,
        "first_k_dense_replace": 1, "num_hidden_layers": 3, "q_lora_rank": 8, "kv_lora_rank": 8,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8,
    },
    "GptOss": {"num_local_experts": 6, "head_dim": 8, "initializer_range": 1.0},
}  # fmt: skip
# capmoe lacks the routing of these families, so their blocks keep their own routers.
OWN_ROUTERS = {
    "Phimoe": {"num_local_experts": 6},
    "HunYuanMoEV1": {"num_experts": 6, "moe_topk": 2, "head_dim": 8},
}


def sampled(cases, *quick):
    """The parameters of a test. `make test` runs the `quick` ones, and the rest are exhaustive."""
    assert all(case in cases for case in quick)
    return [
        case if case in quick else exhaustive(*(case if type(case) is tuple else [case]))
        for case in cases
    ]


def tiny_model(family, experts="eager", **settings):
    torch.manual_seed(0)
    known = FAMILIES | OWN_ROUTERS
    moe = {"num_experts_per_tok": 2, **known[family]} if family in known else {}
    with torch.device("cpu"):
        config = getattr(transformers, f"{family}Config")(**COMMON | moe | settings)
        model = transformers.AutoModelForCausalLM.from_config(
            config, **({"experts_implementation": experts} if moe else {})
        )
        for name, tensor in model.state_dict().items():
            if name.endswith("bias"):
                tensor.normal_(std=0.2)
    return model.to(torch.get_default_device())


def text_batch(padded=False):
    """Two rows of tokens; `padded` pads one on the left and the other on the right."""
    ids = torch.randint(
        1, 40, (2, 12), generator=torch.Generator("cpu").manual_seed(0), device="cpu"
    )
    ids = ids.to(torch.get_default_device())
    mask = torch.ones_like(ids)
    if padded:
        mask[0, :3] = mask[1, -4:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def results(model, batch, **options):
    """The logits, the loss and every gradient."""
    model.zero_grad()
    output = model(**batch, **options)
    output.loss.backward()
    grads = [parameter.grad for parameter in model.parameters()]
    return [output.logits, output.loss, *grads]
