"""Taking a layer's tokens to its experts, and bringing the outputs back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from capmoe._compat import replaced, waited_for
from capmoe.core.options import RouteOptions
from capmoe.core.pickling import Pickled
from capmoe.core.records import ExpertWeights, Routed, Routing, RowMap, RowPlan
from capmoe.ops.backend import as_dtype

if TYPE_CHECKING:
    from capmoe.layers.inputs import Call


class CombineHandle(NamedTuple):
    """What an all-to-all dispatcher needs to return the experts' outputs to their tokens."""

    rows: RowMap  # where each token lies in the buffer that was sent
    is_nan: Tensor  # [T, 1]: tokens that were not sent, because their routing weights are NaN


class ExpertBatch(NamedTuple):
    """The work of the experts on this device. It is the one argument of an experts module."""

    tokens: Tensor  # [T, d]
    gates: Tensor  # [T, k]
    plan: RowPlan
    backend: str
    recompute: bool = False
    # If the experts are sharded, this gives this rank's part of their weights.
    local_weights: Callable[[ExpertWeights], ExpertWeights] | None = None
    combine_handle: CombineHandle | None = None


class Dispatcher(Pickled):
    """The dispatcher for experts on this device. `capmoe.parallel` has one for other ranks."""

    is_local = True

    def dispatch(self, tokens: Tensor, routed: Routed, call: "Call") -> ExpertBatch:
        return ExpertBatch(tokens, routed.gates, routed.plan, call.backend, call.recompute)

    def combine(self, outputs: Tensor, batch: ExpertBatch) -> Tensor:
        """From the experts' outputs for `batch.tokens` to the outputs for the call's tokens."""
        return outputs

    def check_routing(self, routing: Routing, options: RouteOptions) -> None:
        """Raise if a routing that was made outside the layer cannot be dispatched."""


def apply_experts(
    dispatcher: Dispatcher,
    experts: Callable[[ExpertBatch], Tensor],
    tokens: Tensor,
    routed: Routed,
    call: "Call",
    shared_expert: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, plus the shared expert's output."""
    batch = dispatcher.dispatch(as_dtype(tokens, call.dtype), routed, call)
    # The shared expert runs while the tokens travel to other ranks.
    shared = None if shared_expert is None else shared_expert(call.tokens)
    if not dispatcher.is_local:
        batch = replaced(batch, tokens=waited_for(batch.tokens))
    y = dispatcher.combine(experts(batch), batch)
    if shared is None:
        return y
    if call.mask is not None and not call.options.routes_padding:
        shared = shared.masked_fill(~call.mask[:, None], 0.0)
    return y + shared
