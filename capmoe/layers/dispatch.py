"""Taking a layer's tokens to its experts, and bringing the outputs back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from capmoe._compat import replaced, waited_for
from capmoe.core.options import DROPLESS, RouteOptions
from capmoe.core.pickling import Pickled
from capmoe.core.records import ExpertWeights, Routed, RouteInputs, Routing, RowPlan
from capmoe.ops.backend import as_dtype
from capmoe.ops.routing import plan_replicas

if TYPE_CHECKING:
    from capmoe.layers.inputs import Call


# This gives the outputs for a batch's tokens, from some experts' weights and rows.
Compute = Callable[[ExpertWeights, RowPlan], Tensor]


class ExpertBatch(NamedTuple):
    """The work of the experts on this device. It is the one argument of an experts module."""

    tokens: Tensor  # [T, d]
    gates: Tensor  # [T, k]
    plan: RowPlan
    backend: str
    recompute: bool = False
    run_sharded: Callable[[Compute, ExpertWeights], Tensor] | None = None
    combine: Callable[[Tensor], Tensor] | None = None  # returns the outputs to their tokens' ranks

    def run(self, compute: Compute, weights: ExpertWeights) -> Tensor:
        """Apply `compute` to the weights or, if sharded, to this rank's experts and replicas."""
        if self.run_sharded is None:
            return compute(weights, self.plan)
        return self.run_sharded(compute, weights)


class Dispatcher(Pickled):
    """The dispatcher for experts on this device. `capmoe.parallel` has one for other ranks."""

    is_local = True

    def share_counts(self, counts: Tensor) -> tuple[Tensor, int]:
        """The counts of every rank that sends tokens to these experts, and this rank's index."""
        return counts[None], 0

    def dispatch(
        self, tokens: Tensor, routed: Routed, call: "Call", experts: object
    ) -> ExpertBatch:
        return ExpertBatch(tokens, routed.gates, routed.plan, call.backend, call.recompute)

    def check_routing(self, routing: Routing, options: RouteOptions) -> None:
        """Raise if a routing that was made outside the layer cannot be dispatched."""


def route_call(
    route: Callable[..., Routed], dispatcher: Dispatcher, call: "Call", bias: Tensor | None = None
) -> tuple[Routed, "Call"]:
    """Run `route`. With replicas, count the loads and make the plan before the capacity applies."""
    inputs = RouteInputs(call.mask, bias, call.forced_experts, call.layout)
    options = counting = call.options
    if not options.replicas:
        return route(inputs, options, call.backend), call
    if not options.dropless:
        no_limit = {"factor_numerator": DROPLESS[0], "factor_denominator": DROPLESS[1]}
        counting = replaced(options, **no_limit, dropless=1, competing_experts=1, loads_only=1)
    routed = route(inputs, counting, call.backend)
    counts, sender = dispatcher.share_counts(torch.cat([routed.offsets, routed.totals[:1]]))
    plan = plan_replicas(counts, sender, call.layout, options, call.backend)
    if not options.dropless:
        routed = route(replaced(inputs, quotas=plan.quotas), options, call.backend)
    return routed, replaced(call, replicas=plan)


def apply_experts(
    dispatcher: Dispatcher,
    experts: Callable[[ExpertBatch], Tensor],
    tokens: Tensor,
    routed: Routed,
    call: "Call",
    shared_expert: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, plus the shared expert's output."""
    batch = dispatcher.dispatch(as_dtype(tokens, call.dtype), routed, call, experts)
    # The shared expert runs while the tokens travel to other ranks.
    shared = None if shared_expert is None else shared_expert(call.tokens)
    if batch.combine is None:
        y = experts(batch)
    else:
        y = batch.combine(experts(replaced(batch, tokens=waited_for(batch.tokens))))
    if shared is None:
        return y
    if call.mask is not None and not call.options.routes_padding:
        shared = shared.masked_fill(~call.mask[:, None], 0.0)
    return y + shared
