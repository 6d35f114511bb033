"""The native MoE architecture that computes what an upcycled model does, if there is one."""

from typing import Any

import torch
import transformers
from torch import Tensor

from capmoe.core.config import RoutingConfig
from capmoe.integrations.transformers.blocks import ConvertedBlock
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import Router

TWINS = {"Llama": "Mixtral", "Mistral": "Mixtral", "Qwen2": "Qwen2Moe", "Qwen3": "Qwen3Moe"}
# Qwen2-MoE always has a shared expert. This one is all zeros.
SHARED_WIDTH = 8


def balance_weight_for(coefficient: float, top_k: int, num_layers: int) -> float:
    """transformers' loss is a mean over the layers, and is `top_k` where ours is 1."""
    return coefficient * top_k / num_layers


def upcycled_layers(model: Any) -> dict[str, MoE]:
    layers = moe_layers(model).items()
    return {
        name: layer
        for name, layer in layers
        if layer.has_logits and not isinstance(layer, ConvertedBlock)
    }


def _is_plain(layer: MoE) -> bool:
    plain = RoutingConfig(num_experts=layer.num_experts, top_k=layer.top_k, normalize_gates=True)
    return (
        layer.activation == "swiglu"
        and layer.routing.of_the_model() == plain.of_the_model()
        and not (layer.choice_bias or layer.shared_hidden)
        and layer.experts.down_proj_bias is None
        and type(layer.gate) is Router
    )


def twin_of(model: Any) -> Any:
    """On the meta device, or None."""
    config, layers = model.config, upcycled_layers(model)
    family = type(config).__name__.removesuffix("Config")
    twin = TWINS.get(family)
    kind = getattr(transformers, type(model).__name__.replace(family, twin or "", 1), None)
    if not (twin and kind and layers and type(model).__module__.startswith("transformers.")):
        return None
    sizes = {(layer.num_experts, layer.top_k, layer.d_hidden) for layer in layers.values()}
    upcycled = {int(name.split(".")[-2]) for name in layers}
    dense = [number for number in range(config.num_hidden_layers) if number not in upcycled]
    if (
        len(sizes) > 1
        or kind.base_model_prefix != model.base_model_prefix
        or not all(map(_is_plain, layers.values()))
        or getattr(config, "use_sliding_window", False)  # the twins slide in other layers
        or (twin == "Mixtral" and (dense or getattr(config, "attention_bias", False)))
    ):
        return None
    ((num_experts, top_k, d_hidden),) = sizes
    options = config.to_dict() | {"num_experts_per_tok": top_k}
    options["router_aux_loss_coef"] = sum(each.balance_weight for each in layers.values()) / top_k
    for name in ("model_type", "architectures", "transformers_version"):
        options.pop(name, None)
    if twin == "Mixtral":
        options["num_local_experts"] = num_experts
        if family == "Llama":  # which ignores the key
            options["sliding_window"] = None
    else:
        options |= {"num_experts": num_experts, "moe_intermediate_size": d_hidden}
        options |= {"norm_topk_prob": True, "mlp_only_layers": dense}
    if twin == "Qwen2Moe":
        options["shared_expert_intermediate_size"] = SHARED_WIDTH
    with torch.device("meta"):
        found = kind._from_config(kind.config_class(**options), dtype=model.dtype)
    if hasattr(model, "generation_config"):
        found.generation_config = model.generation_config
    return found


def shared_zeros(twin: Any) -> dict[str, Tensor]:
    state = twin.state_dict().items()
    return {key: torch.zeros_like(t, device="cpu") for key, t in state if ".shared_expert" in key}


def as_upcycled(layer: ConvertedBlock) -> None:
    """Give a twin's layer the trained parameters of the one that was saved, in the same order.

    An optimizer's saved state finds its parameters by their places.
    """
    layer.is_twin = True
    for name in sorted(layer._modules, key=lambda name: name != "gate"):
        layer._modules[name] = layer._modules.pop(name)
        if name.startswith("shared_expert") and layer._modules[name] is not None:
            layer.get_submodule(name).requires_grad_(False)
