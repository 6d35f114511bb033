"""What earlier releases stored, in today's form. Nothing else in the package knows of them.

A pickle names the module of each class in it, so modules and classes that have moved are found
from here under their old names.
"""

import importlib
import math
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from capmoe.core.config import OPTIONS, RoutingConfig

_TRANSFORMERS = "capmoe.integrations.transformers"
MOVED_MODULES = {
    "capmoe.counts": "capmoe.core.stats",
    "capmoe.records": "capmoe.core.records",
    "capmoe.layers.padding": __name__,
    "capmoe.frontiers.criteria": "capmoe.frontiers.result",
    "capmoe.sweep.gate": "capmoe.frontiers.result",
    "capmoe.sweep.points": "capmoe.frontiers.points",
}
RENAMED_CLASSES = {
    "capmoe.layers.router.ChoiceBias": "capmoe.layers.router.HoldsBias",
    "capmoe.parallel.local.LocalForward": f"{__name__}.LocalForward",
    f"{_TRANSFORMERS}.blocks.BiasedBlock": f"{_TRANSFORMERS}.blocks.ConvertedBlock",
    f"{_TRANSFORMERS}.blocks.DeepseekBlock": f"{_TRANSFORMERS}.blocks.ConvertedBlock",
    f"{_TRANSFORMERS}.blocks.MixtralBlock": f"{_TRANSFORMERS}.blocks.ConvertedBlock",
    f"{_TRANSFORMERS}.own_router.Capacity": f"{_TRANSFORMERS}.own_router.OwnRouterLayer",
    f"{_TRANSFORMERS}.wiring._Padding": f"{__name__}.PaddingHooks",
}


def old_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module whose classes have been renamed or moved."""

    def find(name: str) -> Any:
        moved = f"{MOVED_MODULES[module]}.{name}" if module in MOVED_MODULES else None
        if name.startswith("__") or not (path := RENAMED_CLASSES.get(f"{module}.{name}", moved)):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, new_name = path.rpartition(".")
        return getattr(importlib.import_module(home), new_name)

    return find


for _name in MOVED_MODULES:
    sys.modules[_name] = types.ModuleType(_name)
    vars(sys.modules[_name])["__getattr__"] = old_names(_name)


def layer_state(old: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a layer that 0.1.0 or 0.2.0 pickled."""
    from capmoe.layers.choice_bias import BiasState  # these import this module
    from capmoe.layers.dispatch import Dispatcher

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
    parts = [part for child in state["_modules"].values() if child for part in child.modules()]
    holders: list[Any] = [state, *map(vars, parts)]
    demands = [each.pop("demand") for each in holders if "demand" in each]
    biased = state.get("_choice_bias", bool(demands))
    if isinstance(state.get("gate"), nn.Identity):  # it is handed its choices
        state["gate"] = None
    new = {
        "routing": RoutingConfig(num_experts=state["num_experts"], **options),
        "dispatcher": state.pop("dispatcher") or Dispatcher(),
        "has_own_bias": state.pop("has_own_bias", biased and "_masks" in state),
        "bias_state": BiasState(
            present=biased,
            demand=demands[0] if biased else None,
            calibrated=state.get("_calibrated", False),
            uncalibrated=state.get("_bias_before_calibration"),
        ),
    }
    of_a_module = vars(nn.Module())
    return {n: v for n, v in state.items() if n in of_a_module or not n.startswith("_")} | new


def stats_state(old: dict[str, Any]) -> dict[str, Any]:
    """Before 0.3.0 the busiest pool was not counted, and a sum of calls does not show it."""
    return {"busiest_pool": old["buffer_flops"].new_full((), math.nan)} | old


class MaskSupply:
    """A layer of 0.1.0 holds one, which `layer_state` discards."""


class LocalForward:
    """Sharded experts of 0.1.0 have one of these as their `forward`."""

    experts: nn.Module

    def __call__(self, *args: Any) -> Any:
        return type(self.experts).forward(self.experts, *args)


class PaddingHooks:
    """The pair of hooks on the decoder of a model of 0.1.0.

    They serve its first call, and then give way to what `convert` installs today.
    """

    arguments: tuple[str, ...]
    layers: list[Any]

    def enter(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from capmoe.integrations.transformers.wiring import masked_as_called

        self.block = masked_as_called(self.arguments, self.layers, args, kwargs)
        self.block.__enter__()

    def exit(self, decoder: nn.Module, *_: object) -> None:
        from capmoe.integrations.transformers.wiring import wire

        self.block.__exit__(None, None, None)
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = vars(decoder)[kind]
            for key in [key for key in hooks if getattr(hooks[key], "__self__", None) is self]:
                del hooks[key]
        del vars(decoder)["_capmoe_padding"]
        wire(decoder)


def sweep_run(stored: dict[str, Any]) -> dict[str, Any]:
    """A run of results.json. Version 1 has neither of these."""
    return {"untouched_loss": stored["dropless_loss"], "history": []} | stored


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A capmoe.json of version 1 has every option, and names a model only if it has no twin."""
    if stored["format_version"] != 1:
        return stored
    record = {key: value for key, value in stored.items() if key != "upcycled"}
    if upcycled := stored.get("upcycled"):
        record |= {"type": upcycled["model_type"], "class": upcycled["class"]}
        record["upcycled"] = {
            name: {"num_experts": arguments["num_experts"]}
            for name, arguments in upcycled["layers"].items()
        }
    return record
