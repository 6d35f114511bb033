"""The fast path for decoding: routing and the experts as one cached sequence of launches."""

from collections.abc import Callable

from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import ExpertWeights, Routed, RouteInputs
from capmoe.kernels import tiles
from capmoe.kernels.experts.stage import can_cache, forward_launches, tiles_for
from capmoe.kernels.launch import run_cached_lazily
from capmoe.kernels.routing.stage import route_forward
from capmoe.kernels.tiles.matmul import MatmulTiles


def decode(
    x: Tensor,
    logits: Tensor,
    inputs: RouteInputs,
    weights: ExpertWeights,
    options: RouteOptions,
    activation: str,
) -> tuple[Tensor, Callable[[], Routed]] | None:
    """The output, and a function that gives the routing; or None if the call is too large."""
    chosen = tiles_for(weights, options.max_rows(*logits.shape), activation)
    if not (0 < x.shape[0] <= tiles.FEW_TOKENS[-1] and can_cache(chosen)):
        return None
    (y,), routing = run_cached_lazily(
        _step, 1, x, logits, inputs, weights,
        options=options, activation=activation, tiles=chosen,
    )  # fmt: skip
    return y, lambda: Routed(*routing())


def _step(
    x: Tensor, logits: Tensor, inputs: RouteInputs, weights: ExpertWeights,
    options: RouteOptions, activation: str, tiles: MatmulTiles,
) -> tuple[Tensor, ...]:  # fmt: skip
    routed = route_forward(logits, inputs, options)
    y, _ = forward_launches(x, routed.gates, weights, routed.plan, activation, False, tiles)
    return y, *routed
