"""The routing kernels, in the order that they are launched."""

import torch
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Choices, Routed, RouteInputs
from capmoe.kernels import tiles
from capmoe.kernels.launch import cached_launches
from capmoe.kernels.routing.choose import Partials, choose, copy_choices
from capmoe.kernels.routing.group import group
from capmoe.kernels.routing.logit_grad import logit_grad
from capmoe.kernels.routing.pools import assign_pool_slots
from capmoe.kernels.routing.rank import rank
from capmoe.kernels.routing.reroute import admit, propose
from capmoe.kernels.routing.route_few import route_few

route_backward = cached_launches(logit_grad)


@cached_launches
def route_forward(logits: Tensor, inputs: RouteInputs, options: RouteOptions) -> Routed:
    out = Routed.empty(logits, logits.shape[1], options)
    if (num_tokens := logits.shape[0]) <= tiles.FEW_TOKENS[-1] and inputs.quotas is None:
        route_few(logits, inputs, options, out)
        return out
    partials = choose(logits, inputs, options, out)
    _fill_slots(partials, num_tokens, inputs, options, out)
    for _ in range(options.reroute):
        # The assignments that have no slot propose other experts, and compete as the first did.
        proposals, filled = propose(logits, inputs, options, out, partials)
        _fill_slots(partials, num_tokens, inputs, options, proposals, filled)
        admit(proposals, filled, out)
    return out


@cached_launches
def assign_choices(
    choices: Choices, num_experts: int, inputs: RouteInputs, options: RouteOptions
) -> Routed:
    out = Routed.empty(choices.weights, num_experts, options)
    if out.slots.shape[0] <= tiles.FEW_TOKENS[-1] and inputs.quotas is None:
        route_few(choices, inputs, options, out)
    else:  # a token may name one expert in all its choices
        partials = copy_choices(choices, inputs.mask, options, out)
        _fill_slots(partials, out.slots.numel(), inputs, options, out)
    return out


def _fill_slots(
    partials: Partials,
    longest: int,
    inputs: RouteInputs,
    options: RouteOptions,
    out: Routed,
    filled: Tensor | None = None,
) -> None:
    """Give slots to the choices in `out`, of which no expert has more than `longest`.

    `filled` has the offsets of the slots that earlier rounds of rerouting have filled.
    """
    keys, starts = group(partials, filled, options, out)
    if options.loads_only:
        return
    has_pools = options.competing_experts > 1 or inputs.quotas is not None
    ranked = torch.empty_like(keys) if has_pools else None
    rank(keys, starts, longest, ranked, out)
    if ranked is not None:
        assign_pool_slots(ranked, starts, longest, filled, inputs, options.competing_experts, out)
