"""The routing kernels, in the order that they are launched."""

import torch
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Choices, Routed, RoutedGrads, RoutedSaved
from capmoe.kernels import tiles
from capmoe.kernels.launch import run_cached
from capmoe.kernels.routing.choose import Partials, choose, copy_choices
from capmoe.kernels.routing.group import group
from capmoe.kernels.routing.logit_grad import logit_grad
from capmoe.kernels.routing.pools import assign_pool_slots
from capmoe.kernels.routing.rank import rank
from capmoe.kernels.routing.reroute import admit, propose
from capmoe.kernels.routing.route_few import route_few


def route_forward(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: RouteOptions,
    forced: Tensor | None = None,
    layout: Tensor | None = None,
    quotas: Tensor | None = None,
) -> Routed:
    return Routed(*run_cached(_route, logits, mask, bias, forced, layout, quotas, options=options))


def assign_choices(
    choices: Choices,
    mask: Tensor | None,
    num_experts: int,
    options: RouteOptions,
    layout: Tensor | None = None,
    quotas: Tensor | None = None,
) -> Routed:
    settings = {"num_experts": num_experts, "options": options}
    return Routed(*run_cached(_assign, choices, mask, layout, quotas, **settings))


def route_backward(grads: RoutedGrads, saved: RoutedSaved, options: RouteOptions) -> Tensor:
    return run_cached(logit_grad, saved, grads, options=options)[0]


def _route(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    forced: Tensor | None,
    layout: Tensor | None,
    quotas: Tensor | None,
    options: RouteOptions,
) -> Routed:
    out = Routed.empty(logits, logits.shape[1], options)
    if (num_tokens := logits.shape[0]) <= tiles.FEW_TOKENS[-1] and quotas is None:
        route_few(logits, None, mask, bias, forced, layout, options, out)
        return out
    partials = choose(logits, mask, bias, forced, options, out)
    _fill_slots(partials, num_tokens, layout, quotas, options, out)
    for _ in range(options.reroute):
        # The assignments that have no slot propose other experts, and compete as the first did.
        proposals, filled = propose(logits, mask, bias, layout, options, out, partials)
        _fill_slots(partials, num_tokens, layout, quotas, options, proposals, filled)
        admit(proposals, filled, out)
    return out


def _assign(
    choices: Choices,
    mask: Tensor | None,
    layout: Tensor | None,
    quotas: Tensor | None,
    num_experts: int,
    options: RouteOptions,
) -> Routed:
    out = Routed.empty(choices.weights, num_experts, options)
    if out.slots.shape[0] <= tiles.FEW_TOKENS[-1] and quotas is None:
        route_few(None, choices, mask, None, None, layout, options, out)
    else:  # a token may name one expert in all its choices
        partials = copy_choices(choices, mask, options, out)
        _fill_slots(partials, out.slots.numel(), layout, quotas, options, out)
    return out


def _fill_slots(
    partials: Partials,
    longest: int,
    layout: Tensor | None,
    quotas: Tensor | None,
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
    has_pools = options.competing_experts > 1 or quotas is not None
    ranked = torch.empty_like(keys) if has_pools else None
    rank(keys, starts, longest, ranked, out)
    if ranked is not None:
        assign_pool_slots(
            ranked, starts, longest, filled, layout, quotas, options.competing_experts, out
        )
