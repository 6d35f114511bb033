"""The parts of an MoE layer in memory, by the names that a file gives them."""

from torch import Tensor, nn

from capmoe.core.activations import ACTIVATIONS
from capmoe.core.config import Options
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import Router
from capmoe.storage.formats.names import PROJECTIONS


def storable_layers(model: nn.Module) -> dict[str, MoE]:
    layers = moe_layers(model)
    for name, layer in layers.items():
        layer.require_logits("a file of experts", name)
        experts, gate, cannot = layer.experts, layer.gate, f"cannot store {name or 'the layer'}"
        if experts.activation not in ACTIVATIONS:
            raise ValueError(
                f"{cannot}: its {type(experts).__name__} has a layout or an activation of its own, "
                f"not one of {', '.join(ACTIVATIONS)}"
            )
        is_matrix = isinstance(gate, Router) or (type(gate) is nn.Linear and gate.bias is None)
        if not is_matrix or hasattr(layer, "balancer"):
            raise ValueError(
                f"{cannot}: a file holds a router as one matrix, but its gate is a "
                f"{type(gate).__name__}; merge any adapter into it first"
            )
        if not layer.dispatcher.is_local:
            raise ValueError(f"{cannot}: its experts are on other ranks")
    return layers


def shared_expert(layer: MoE) -> nn.Module | None:
    return layer.shared_expert or getattr(layer, "shared_experts", None)


def small_tensors(layer: MoE) -> dict[str, Tensor]:
    """Return the router, the expert bias and the shared expert's gate, which stay in memory."""
    tensors = {
        "gate.weight": layer.gate.weight,
        "gate.e_score_correction_bias": layer.expert_bias.value,
        "shared_expert_gate.weight": getattr(layer.shared_expert_gate, "weight", None),
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def expert_tensors(layer: MoE) -> dict[str, Tensor]:
    """Return the experts' weights and biases, with the gate and up projections split."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in layer.experts.named_parameters(recurse=False):
        if name.startswith("gate_up"):
            for kind, half in zip(PROJECTIONS, tensor.chunk(2, 1), strict=False):
                tensors[f"experts.{name.replace('gate_up', kind)}"] = half
        else:
            tensors[f"experts.{name}"] = tensor
    if (shared := shared_expert(layer)) is not None:
        tensors |= dict(shared.named_parameters("shared_expert"))
    return tensors


def routing_of(layer: MoE) -> Options:
    """Return the options that decide what the weights compute."""
    return {"activation": layer.activation, **layer.routing.of_the_model()}
