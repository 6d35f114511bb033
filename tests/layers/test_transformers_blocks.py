"""The layer loads the state dict of a transformers block, and gives the block's results."""

import pytest
import torch

import capmoe
from tests.support.compare import TOLERANCE, assert_near, step
from tests.support.marks import triton_is_exhaustive

SIZES = {
    "hidden_size": 16, "intermediate_size": 24, "num_experts_per_tok": 3, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 8, "initializer_range": 0.3,
    "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None,
}  # fmt: skip
# Each family has the fields of its config, and the options of the equivalent layer.
FAMILIES = {
    "Mixtral": ({"num_local_experts": 12}, {}),
    "Olmoe": ({"num_experts": 12, "norm_topk_prob": False}, {"normalize_gates": False}),
    "Qwen3Moe": ({"num_experts": 12, "moe_intermediate_size": 24, "norm_topk_prob": True}, {}),
    "Qwen2Moe": (
        {
            "num_experts": 12, "moe_intermediate_size": 24, "norm_topk_prob": False,
            "shared_expert_intermediate_size": 48,
        },
        {"shared_hidden": 48, "shared_gate": True, "normalize_gates": False},
    ),
    "DeepseekV3": (
        {
            "n_routed_experts": 12, "moe_intermediate_size": 24, "norm_topk_prob": True,
            "n_group": 4, "topk_group": 2, "n_shared_experts": 2, "routed_scaling_factor": 2.5,
            "first_k_dense_replace": 0, "q_lora_rank": 4, "kv_lora_rank": 4,
        },
        {
            "shared_hidden": 48, "score": "sigmoid", "gate_scale": 2.5, "choice_bias": True,
            "num_groups": 4, "top_groups": 2,
        },
    ),
}  # fmt: skip


@triton_is_exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_equal_the_blocks(target, family):
    fields, options = FAMILIES[family]
    with torch.device("cpu"):
        transformers = pytest.importorskip("transformers")
        config = getattr(transformers, f"{family}Config")(**SIZES, **fields)
        block = transformers.AutoModel.from_config(config).layers[0].mlp
        for bias in block.buffers():
            bias.normal_(std=0.2)
        x = torch.randn(2, 30, 16, requires_grad=True)
        expected = block(x)
        expected.square().sum().backward()
    expected_grads = {
        name.replace("shared_experts.", "shared_expert."): parameter.grad
        for name, parameter in block.named_parameters()
    }

    layer = capmoe.MoE(16, 24, 12, 3, None, balance_weight=0, backend=target.backend, **options)
    layer.load_state_dict(block.state_dict())
    (y, _, d_x, *grads), _ = step(layer, x.to(target.device))
    assert_near(
        [tensor.cpu() for tensor in (y, d_x, *grads)],
        [expected, x.grad, *(expected_grads[name] for name, _ in layer.named_parameters())],
        TOLERANCE[torch.float32],
    )
