"""A layer's stored forms: the plain data in its pickle, and the state dicts that it accepts."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from capmoe.core.config import OPTIONS, Kind, RoutingConfig
from capmoe.layers.dispatch import Dispatcher
from capmoe.layers.expert_bias import ExpertBias
from capmoe.layers.router import BIAS
from capmoe.layers.scope import LayerState

if TYPE_CHECKING:
    from capmoe.layers.moe import MoE

State = dict[str, Any]
_BIAS_FIELDS = ("is_present", "load", "master", "calibrated", "uncalibrated")


def pickled_state(layer: "MoE", attributes: State) -> State:
    """The layer's attributes, with its options and bias as plain data, and without its calls."""
    plain = {name: value for name, value in attributes.items() if name not in ("routing", "state")}
    return plain | {
        "options": layer.routing.values(*Kind),
        "expert_bias": {name: getattr(layer.expert_bias, name) for name in _BIAS_FIELDS},
    }


def attributes_from(layer: "MoE", state: State) -> State:
    """The inverse of `pickled_state`. An option that the state lacks gets its default."""
    if "options" not in state:
        state = _from_0_3(state if "routing" in state else _to_0_3(state))
    attributes, bias = dict(state), ExpertBias(layer, is_present=False)
    vars(bias).update(state["expert_bias"])
    routing = RoutingConfig(num_experts=state["num_experts"], **attributes.pop("options"))
    return attributes | {"routing": routing, "expert_bias": bias, "state": LayerState()}


def _from_0_3(old: State) -> State:
    state = {name: value for name, value in old.items() if name != "shortcut"}
    bias = state.pop("bias_state")
    bias = bias if isinstance(bias, dict) else vars(bias)
    values = [
        bias.get(name) for name in ("present", "demand", "last", "calibrated", "uncalibrated")
    ]
    state["expert_bias"] = dict(zip(_BIAS_FIELDS, values, strict=True))
    state["options"] = state.pop("routing").values(*Kind)
    state["original_numbers"] = state.pop("order", None)
    state["routes_padding"] = state.pop("computes_padding", False)
    return state


def _to_0_3(old: State) -> State:
    """From the attributes of a layer that 0.1.0 or 0.2.0 pickled."""
    renamed = {
        "_factor": "capacity_factor",
        "_eval_factor": "eval_capacity_factor",
        "_gate_scale": "gate_scale",
        "_mirrors_original": "computes_padding",
        "_computes_padding": "computes_padding",
        "_flops_per_row": "flops_per_row",
        "_exchange": "dispatcher",
        "_dispatcher": "dispatcher",
        "_has_own_bias": "has_own_bias",
    }
    state = {renamed.get(name, name): value for name, value in old.items()}
    options = {name: state.pop(name) for name in OPTIONS if name in state}
    modules = [
        module for child in state["_modules"].values() if child for module in child.modules()
    ]
    for module in modules:  # sharded experts of 0.1.0 had a replaced `forward`
        if not callable(vars(module).get("forward", print)):
            del module.forward
    owners = [state, *(module.__dict__ for module in modules)]
    loads = [owner.pop("demand") for owner in owners if "demand" in owner]
    is_biased = state.get("_choice_bias", bool(loads))
    if isinstance(state.get("gate"), nn.Identity):  # this marked a layer without a router
        state["gate"] = None
    new = {
        "routing": RoutingConfig(num_experts=state["num_experts"], **options),
        "dispatcher": state.pop("dispatcher") or Dispatcher(),
        "has_own_bias": state.pop("has_own_bias", is_biased and "_masks" in state),
        "bias_state": {
            "present": is_biased,
            "demand": loads[0] if is_biased else None,
            "calibrated": state.get("_calibrated", False),
            "uncalibrated": state.get("_bias_before_calibration"),
        },
    }
    of_any_module = vars(nn.Module())
    return {n: v for n, v in state.items() if n in of_any_module or not n.startswith("_")} | new


def prepare_to_load(layer: "MoE", state_dict: dict[str, Tensor], prefix: str) -> None:
    """Adapt the layer and the state dict to each other, before `load_state_dict` copies tensors."""
    if layer.shared_hidden is not None:  # DeepSeek calls its one shared expert `shared_experts`
        plural, singular = f"{prefix}shared_experts.", f"{prefix}shared_expert."
        for key in [key for key in state_dict if key.startswith(plural)]:
            state_dict[singular + key.removeprefix(plural)] = state_dict.pop(key)
    if any(key.startswith(prefix) and key.endswith(BIAS) for key in state_dict):
        if not layer.choice_bias:  # the saved layer got its bias from `calibrate`
            layer.expert_bias.set(torch.zeros(layer.num_experts))
        layer.expert_bias.note_changed()
