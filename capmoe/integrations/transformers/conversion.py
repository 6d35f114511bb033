"""`convert`: a transformers model's MoE blocks, replaced in place."""

from typing import Any, Literal, TypeVar

from torch import nn

from capmoe.core.options import Backend, Priority
from capmoe.integrations.transformers.blocks import BLOCKS, ConvertedBlock
from capmoe.integrations.transformers.wiring import wire
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    capacity_factor: float | None = None,
    *,
    eval_capacity_factor: float | Literal["same"] | None = "same",
    min_capacity: int = 0,
    priority: Priority = "score",
    reroute: int = 0,
    balance_weight: float = 0.01,
    z_weight: float = 0.0,
    backend: Backend = "auto",
) -> Model:
    """Put the model's MoE blocks on capmoe, in place, and return it. The options are `MoE`'s.

    The parameters and their names stay as they are. Call it again to replace all the settings.
    `generate` is dropless unless `eval_capacity_factor` is a number.
    """
    settings: dict[str, Any] = {
        "capacity_factor": capacity_factor,
        "eval_capacity_factor": eval_capacity_factor,
        "min_capacity": min_capacity,
        "priority": priority,
        "reroute": reroute,
        "balance_weight": balance_weight,
        "z_weight": z_weight,
        "backend": backend,
    }
    MoE(1, 1, 1, 1, device="meta", **settings)  # checks them before anything is changed
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    replacements = [
        (name, block, _replacement(name, block))
        for name, block in model.named_modules()
        if isinstance(getattr(block, "experts", None), nn.Module) and not isinstance(block, MoE)
    ]
    if not replacements and not any(isinstance(module, MoE) for module in model.modules()):
        raise ValueError(
            f"model must hold an MoE block, but this {type(model).__name__} has no MoE layer: "
            "upcycle gives a dense model some"
        )
    for name, block, layer in replacements:
        layer.adopt(block)
        model.set_submodule(name, layer)
    for each in moe_layers(model).values():
        for option, value in settings.items():
            setattr(each, option, value)
    wire(model)
    return model


def _replacement(name: str, block: Any) -> ConvertedBlock:
    kind = type(block)
    if not name:
        raise ValueError(f"model must hold the MoE block, but it is the {kind.__name__} itself")
    # A subclass, or a model's remote code of the same name, may compute something else.
    if kind.__name__ not in BLOCKS or not kind.__module__.startswith("transformers.models."):
        raise ValueError(
            f"cannot convert {name}, a {kind.__module__}.{kind.__name__}: the supported blocks "
            f"are transformers' {', '.join(BLOCKS)}; experts_implementation='capmoe' may serve it"
        )
    ours = BLOCKS[kind.__name__]
    for part in (getattr(block, ours.router_name), block.experts):
        hook = getattr(part, "_hf_hook", None)  # a device map's, which only moves the inputs
        replaced = "forward" in vars(part) if hook is None else getattr(hook, "offload", True)
        if replaced or type(part).__module__ != kind.__module__:
            raise ValueError(
                f"cannot convert {name}: its {type(part).__name__} is not the model's plain "
                "module; it must not be quantized, offloaded or wrapped"
            )
    try:
        return ours(block)
    except (ValueError, TypeError) as error:
        raise type(error)(f"cannot convert {name}: {error}") from None
