"""A decoding step after the router's matmul, replayed from the first step of its kind."""

import functools
from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import ExpertWeights, Routed
from capmoe.kernels import tiles
from capmoe.kernels.device import dot_precision
from capmoe.kernels.experts.stage import experts_forward
from capmoe.kernels.launch import Replay, can_replay, recording
from capmoe.kernels.routing.stage import route_forward
from capmoe.kernels.tiles.matmul import Problem

# With any fewer, torch has taken a stage, and a replay would leave it out.
LAUNCHES = 4


@functools.lru_cache(maxsize=1024)
def _replay_for(*kind: Any) -> list[Replay | None]:
    """Empty until a step of this kind has run. It then holds None if that cannot be replayed."""
    return []


def decode(
    x: Tensor,
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    weights: ExpertWeights,
    options: RouteOptions,
    activation: str,
) -> tuple[Tensor, Callable[[], Routed]] | None:
    """The output and a way to its routing; None for more tokens than a decoding step has."""
    if not 0 < x.shape[0] <= tiles.FEW_TOKENS[-1]:
        return None
    given, rows = (x, logits, mask, bias, *weights), options.max_rows(*logits.shape)
    inputs = [each for each in given if each is not None]
    known = _replay_for(
        None if triton.knobs.runtime.interpret else triton.runtime.driver.active,
        tiles.matmul_tiles(Problem.of(weights, rows, activation)),
        options, activation, dot_precision(x.dtype),
        *[t if t is None else (t.shape, t.dtype, t.device, t.data_ptr() & 15) for t in given],
    )  # fmt: skip
    if known and known[0] is not None:
        y, kept = known[0](inputs)
        return y, lambda: Routed(*kept())

    with recording() as launches:
        routed = route_forward(logits, mask, bias, options)
        y, _ = experts_forward(x, routed.gates, weights, routed.plan, activation, False)
    # Where two inputs are one tensor, a launch does not show which of them it was given.
    if not known and len({each.data_ptr() for each in inputs}) == len(inputs):
        possible = len(launches) == LAUNCHES and all(map(can_replay, launches))
        known.append(Replay(launches, inputs, y, routed) if possible else None)
    return y, lambda: routed
