"""`convert`: a transformers model's MoE blocks, replaced in place."""

from typing import Any, Literal, TypeVar

from torch import nn

from capmoe.core.config import Kind
from capmoe.core.options import Backend, Balance, Priority
from capmoe.integrations.transformers.blocks import ConvertedBlock, router_name
from capmoe.integrations.transformers.own_router import OwnRouterLayer
from capmoe.integrations.transformers.recognition import goes_through_the_interface, replacement_for
from capmoe.integrations.transformers.twins import balance_weight_for
from capmoe.integrations.transformers.wiring import wire
from capmoe.layers.model import layers_in
from capmoe.layers.moe import MoE

Model = TypeVar("Model", bound=nn.Module)
Replacement = tuple[str, Any, ConvertedBlock | OwnRouterLayer]
EXPERT_COUNTS = ("num_experts", "moe_num_experts", "num_local_experts")
NO_INTERFACE = (
    "its experts do not go through transformers' ExpertsInterface, so "
    "experts_implementation='capmoe' does nothing for it either"
)


def convert(
    model: Model,
    capacity_factor: float | None = None,
    *,
    eval_capacity_factor: float | Literal["same"] | None = None,
    min_capacity: int = 0,
    pools: int | None = None,
    priority: Priority = "score",
    reroute: int = 0,
    balance_weight: float | None = None,
    balance: Balance = "batch",
    z_weight: float = 0.0,
    recompute: bool = False,
    backend: Backend = "auto",
) -> Model:
    """Put the model's MoE blocks on capmoe, in place, and return it. The options are `MoE`'s.

    The parameters and their names stay as they are. Call it again to replace all the settings.
    A block whose router capmoe does not have keeps it, and takes no option that needs the logits.
    Eval mode is dropless by default, and `generate` unless `eval_capacity_factor` is a number.
    `balance_weight=None` gives the balance loss the strength that the model's config asks for.
    """
    settings: dict[str, Any] = {
        "capacity_factor": capacity_factor,
        "eval_capacity_factor": eval_capacity_factor,
        "min_capacity": min_capacity,
        "pools": pools,
        "priority": priority,
        "reroute": reroute,
        "balance": balance,
        "z_weight": z_weight,
        "recompute": recompute,
        "backend": backend,
    }
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    replacements = plan_conversion(model)
    layers = [*(layer for _, _, layer in replacements), *layers_in(model)]
    configs = [  # before anything is changed
        layer.configured(**settings, balance_weight=_chosen(balance_weight, layer))
        for layer in layers
    ]
    configs[0].warn_if_not_causal()
    install(model, replacements)
    for layer, config in zip(layers, configs, strict=True):
        layer.routing = config
    return model


def _chosen(balance_weight: float | None, layer: MoE) -> float:
    """An upcycled layer's config asks for nothing, so that layer keeps its weight."""
    default = getattr(layer, "stated", {}).get("balance_weight", layer.balance_weight)
    return default if balance_weight is None else balance_weight


def _stated_coefficient(model: Any) -> float:
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0.0)) or 0.0


def plan_conversion(model: nn.Module) -> list[Replacement]:
    """Each block that is not yet converted, and what would serve it. This changes nothing."""
    replacements = [
        (name, block, _replacement(name, block))
        for name, block in model.named_modules()
        if isinstance(experts := block._modules.get("experts"), nn.Module)
        and not isinstance(block, MoE)
        and not layers_in(experts)
    ]
    for _, block, layer in replacements:
        coefficient = _stated_coefficient(model if hasattr(model, "config") else block.experts)
        if isinstance(layer, ConvertedBlock):
            weight = balance_weight_for(coefficient, layer.top_k, len(replacements))
            layer.stated = layer.routing.values(Kind.MODEL) | {"balance_weight": weight}
        else:  # without logits, a weight says only that the model's own loss is wanted
            layer.stated = {"balance_weight": layer.balance_weight if coefficient else 0.0}
    if replacements or layers_in(model):
        return replacements
    kind = type(model).__name__
    if any(getattr(part, name, 0) for part in model.modules() for name in EXPERT_COUNTS):
        raise ValueError(f"cannot convert {kind}: {NO_INTERFACE}")
    raise ValueError(
        f"model must hold an MoE block, but this {kind} has no MoE layer: upcycle gives a dense "
        "model some"
    )


def install(model: nn.Module, replacements: list[Replacement]) -> None:
    for name, block, layer in replacements:
        layer.adopt(block)
        if isinstance(layer, ConvertedBlock):
            model.set_submodule(name, layer)
    wire(model)


def _replacement(name: str, block: Any) -> ConvertedBlock | OwnRouterLayer:
    if not name:
        kind = type(block).__name__
        raise ValueError(f"model must hold the MoE block, but it is the {kind} itself")
    router = block._modules.get(router_name(block))
    for part in (block, block.experts, *([] if router is None else [router])):
        hook = getattr(part, "_hf_hook", None)  # a device map's, which only moves the inputs
        if "forward" in vars(part) if hook is None else getattr(hook, "offload", True):
            raise ValueError(
                f"cannot convert {name}: its {type(part).__name__} is offloaded, or another "
                "library has replaced its forward; convert first"
            )
    if not goes_through_the_interface(block.experts):
        raise ValueError(
            f"cannot convert {name}, which has a {type(block.experts).__name__}: {NO_INTERFACE}, "
            "or they are quantized or wrapped"
        )
    try:
        return replacement_for(block) or OwnRouterLayer(block)
    except (ValueError, TypeError) as error:
        raise type(error)(f"cannot convert {name}: {error}") from None
