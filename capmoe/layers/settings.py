"""The options of a layer that can be set between calls, each with its check."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from capmoe.core import checks
from capmoe.core.capacity import DROPLESS, as_ratio
from capmoe.core.options import (
    BACKENDS,
    PRIORITIES,
    SCORES,
    RouteOptions,
    as_scale_bits,
    route_options,
)

Ratio = tuple[int, int]


def _check_eval_factor(name: str, factor: Any) -> None:
    if isinstance(factor, str) and factor != "same":
        raise ValueError(f"{name} must be 'same', a number or None, got {factor!r}")
    if factor != "same":
        as_ratio(factor, name)


def _between(low: int, high: int | None) -> Callable[[str, Any], object]:
    return lambda name, value: checks.check_int(name, value, low, high)


def _among(allowed: tuple[object, ...]) -> Callable[[str, Any], object]:
    return lambda name, value: checks.check_option(name, value, allowed)


# Options that must fit each other, as the groups and top_k do, can only be set one at a time. So
# that is checked when the layer is built, and at its next call.
CHECKS: dict[str, Callable[[str, Any], object]] = {
    "top_k": _between(1, checks.MAX_TOP_K),
    "capacity_factor": lambda name, factor: as_ratio(factor, name),
    "eval_capacity_factor": _check_eval_factor,
    "min_capacity": _between(0, checks.MAX_ASSIGNMENTS),
    "normalize_gates": _among((None, True, False)),
    "priority": _among(PRIORITIES),
    "reroute": _between(0, checks.MAX_REROUTE),
    "score": _among(SCORES),
    "gate_scale": lambda name, scale: checks.check_weight(name, scale, positive=True),
    "num_groups": _between(1, None),
    "top_groups": lambda name, count: count is None or checks.check_int(name, count, 1),
    "balance_weight": checks.check_weight,
    "z_weight": checks.check_weight,
    "backend": _among(BACKENDS),
}


def _as_shape(ratio: Ratio) -> Tensor:
    """A ratio as the sizes of an empty tensor, each 2 more.

    torch.compile makes a size symbolic once it has changed, unless it is 0 or 1. It would compile
    again for each value of an attribute.
    """
    return torch.empty(ratio[0] + 2, ratio[1] + 2, 0, device="meta")


class Encoded:
    """A layer's options in the form that the routing op takes. Setting an option replaces it."""

    def __init__(self, layer: Any) -> None:
        training, given = as_ratio(layer.capacity_factor), layer.eval_capacity_factor
        self.ratios = {
            "training": training,
            "eval": training if given == "same" else as_ratio(given),
            "generating": DROPLESS if given == "same" else as_ratio(given),
        }
        self.shapes = {mode: _as_shape(ratio) for mode, ratio in self.ratios.items()}
        self.scale_bits = as_scale_bits(layer.gate_scale)
        self.known: dict[str, RouteOptions] = {}

    def options(self, layer: Any, mode: str) -> RouteOptions:
        if torch.compiler.is_compiling():
            shape = self.shapes[mode].shape
            return self._encode(layer, (shape[0] - 2, shape[1] - 2))
        if mode not in self.known:
            self.known[mode] = self._encode(layer, self.ratios[mode])
        return self.known[mode]

    def _encode(self, layer: Any, ratio: Ratio) -> RouteOptions:
        return route_options(
            layer.num_experts,
            layer.top_k,
            ratio,
            layer.min_capacity,
            layer.normalize_gates,
            layer.priority,
            reroute=layer.reroute,
            score=layer.score,
            scale_bits=self.scale_bits,
            num_groups=layer.num_groups,
            top_groups=layer.top_groups,
        )
