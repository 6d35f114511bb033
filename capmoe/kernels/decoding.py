"""The fast path for decoding: routing and the experts as one cached sequence of launches."""

from collections.abc import Callable

from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import ExpertWeights, Routed, RouteInputs
from capmoe.kernels import tiles
from capmoe.kernels.experts.stage import experts_forward
from capmoe.kernels.launch import run_cached
from capmoe.kernels.routing.stage import route_forward


def decode(
    x: Tensor,
    logits: Tensor,
    inputs: RouteInputs,
    weights: ExpertWeights,
    options: RouteOptions,
    activation: str,
) -> tuple[Tensor, Callable[[], Routed]] | None:
    """The output, and a function that gives the routing; or None if the call is too large."""
    if not 0 < x.shape[0] <= tiles.FEW_TOKENS[-1]:
        return None
    (y,), routing = run_cached(_step, (x, logits, inputs, weights, options, activation), 1)
    return y, lambda: Routed(*routing())


def _step(
    x: Tensor, logits: Tensor, inputs: RouteInputs, weights: ExpertWeights,
    options: RouteOptions, activation: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    routed = route_forward(logits, inputs, options)
    return experts_forward(x, routed.gates, weights, routed.plan, activation, False)[0], *routed
