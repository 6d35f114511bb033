"""The parts of an MoE layer in memory, be it capmoe's own or a converted one."""

from typing import Any

from torch import Tensor, nn

from capmoe.core.activations import ACTIVATIONS
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import Router
from capmoe.storage.formats.names import PROJECTIONS


def storable_layers(model: nn.Module) -> dict[str, MoE]:
    layers = moe_layers(model)
    for name, layer in layers.items():
        layer.require_logits("a file of experts", name)
        if layer.experts.activation not in ACTIVATIONS:
            raise ValueError(
                f"cannot store {name or 'the layer'}: its {type(layer.experts).__name__} has a "
                f"layout or an activation of its own, not one of {', '.join(ACTIVATIONS)}"
            )
        if not _is_one_matrix(layer.gate) or hasattr(layer, "balancer"):
            raise ValueError(
                f"cannot store {name or 'the layer'}: a file holds a router as one matrix, but its "
                f"gate is a {type(layer.gate).__name__}; merge any adapter into it first"
            )
        if not layer.dispatcher.is_local:
            raise ValueError(f"cannot store {name or 'the layer'}: its experts are on other ranks")
    return layers


def _is_one_matrix(gate: nn.Module) -> bool:
    return isinstance(gate, Router) or (type(gate) is nn.Linear and gate.bias is None)


def shared_expert(layer: MoE) -> Any:
    return layer.shared_expert or getattr(layer, "shared_experts", None)


def small_tensors(layer: MoE) -> dict[str, Tensor]:
    """The routers, which stay in memory, by their names in the layer."""
    found = {
        "gate.weight": layer.gate.weight,
        "gate.e_score_correction_bias": layer.expert_bias.value,
        "shared_expert_gate.weight": getattr(layer.shared_expert_gate, "weight", None),
    }
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def expert_tensors(layer: MoE) -> dict[str, Tensor]:
    """The experts' weights and biases, with the gate and the up projection apart."""
    found: dict[str, Tensor] = {}
    for name, tensor in layer.experts.named_parameters(recurse=False):
        if name.startswith("gate_up"):
            for kind, half in zip(PROJECTIONS, tensor.chunk(2, 1), strict=False):
                found[f"experts.{name.replace('gate_up', kind)}"] = half
        else:
            found[f"experts.{name}"] = tensor
    if (shared := shared_expert(layer)) is not None:
        found |= dict(shared.named_parameters("shared_expert"))
    return found


def routing_of(layer: MoE) -> dict[str, Any]:
    """The options that decide what the weights compute."""
    return {"activation": layer.activation, **layer.routing.of_the_model()}
