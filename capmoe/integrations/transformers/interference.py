"""What other libraries do to a model that would make its MoE layers wrong, or leave them out."""

import warnings

import torch
from torch import nn

from capmoe.layers.moe import MoE


def check(decoder: nn.Module, layers: list[MoE]) -> None:
    for layer in layers:
        for part in (layer, layer.experts):
            # A device map's hook calls the forward that it found.
            if "forward" in vars(part) and "_hf_hook" not in vars(part):
                raise RuntimeError(
                    f"another library has replaced the forward of a {type(part).__name__}, which "
                    "capmoe computes; with Liger, pass swiglu=False"
                )
    if decoder.training and torch.is_grad_enabled() and "_capmoe_has_trained" not in vars(decoder):
        vars(decoder)["_capmoe_has_trained"] = True
        _warn_if_experts_stay_copies(decoder, layers)


def _warn_if_experts_stay_copies(decoder: nn.Module, layers: list[MoE]) -> None:
    def trains(module: nn.Module) -> bool:
        return any(weight.requires_grad for weight in module.parameters())

    upcycled = [layer.experts for layer in layers if hasattr(layer, "dense_projections")]
    if upcycled and trains(decoder) and not any(map(trains, upcycled)):
        warnings.warn(
            "this model trains, but none of its upcycled experts does. LoRA's target_modules do "
            "not reach them: add target_parameters=['experts.gate_up_proj', 'experts.down_proj']",
            stacklevel=2,
        )
