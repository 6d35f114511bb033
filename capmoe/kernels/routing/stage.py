"""The routing stages in order."""

import torch
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Choices, Routed
from capmoe.kernels import tiles
from capmoe.kernels.routing.choose import Partials, choose
from capmoe.kernels.routing.group import group
from capmoe.kernels.routing.logit_grad import logit_grad
from capmoe.kernels.routing.pools import share
from capmoe.kernels.routing.rank import rank
from capmoe.kernels.routing.reroute import admit, bid
from capmoe.kernels.routing.route_few import route_few
from capmoe.kernels.routing.take import take

route_backward = logit_grad


def _assign(
    partials: Partials, longest: int, options: RouteOptions, out: Routed, held: Tensor | None = None
) -> None:
    """Slots for the choices in `out`, of which no expert has more than `longest`.

    `held` has the offsets of the slots that earlier rounds have filled.
    """
    keys, starts = group(partials, held, options, out)
    ranked = torch.empty_like(keys) if options.competing_experts > 1 else None
    rank(keys, starts, longest, ranked, out)
    if ranked is not None:
        share(ranked, starts, longest, held, options.competing_experts, out)


def assign_choices(
    choices: Choices, mask: Tensor | None, num_experts: int, options: RouteOptions
) -> Routed:
    out = Routed.empty(choices.weights, num_experts, options)
    if out.slots.shape[0] <= tiles.FEW_TOKENS[-1]:
        route_few(None, choices, mask, None, None, options, out)
    else:  # a token may name one expert in all its choices
        _assign(take(choices, mask, options, out), out.slots.numel(), options, out)
    return out


def route_forward(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: RouteOptions,
    forced: Tensor | None = None,
) -> Routed:
    out = Routed.empty(logits, logits.shape[1], options)
    if (num_tokens := logits.shape[0]) <= tiles.FEW_TOKENS[-1]:
        route_few(logits, None, mask, bias, forced, options, out)
        return out
    partials = choose(logits, mask, bias, forced, options, out)
    _assign(partials, num_tokens, options, out)
    for _ in range(options.reroute):
        # A round routes the bids of those who wait, with the same stages.
        bids, held = bid(logits, mask, bias, options, out, partials)
        _assign(partials, num_tokens, options, bids, held)
        admit(bids, held, out)
    return out
