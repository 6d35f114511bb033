"""The routing stages in order."""

from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Routed
from capmoe.kernels import tiles
from capmoe.kernels.routing.choose import choose
from capmoe.kernels.routing.group import group
from capmoe.kernels.routing.logit_grad import logit_grad
from capmoe.kernels.routing.rank import rank
from capmoe.kernels.routing.reroute import admit, bid
from capmoe.kernels.routing.route_few import route_few

route_backward = logit_grad


def route_forward(
    logits: Tensor, mask: Tensor | None, bias: Tensor | None, options: RouteOptions
) -> Routed:
    out = Routed.empty(logits, options)
    if len(logits) <= tiles.FEW_TOKENS[-1]:
        route_few(logits, mask, bias, options, out)
        return out
    partials = choose(logits, mask, bias, options, out)
    rank(*group(partials, options, out), out)
    asked = out.load
    for _ in range(options.reroute):
        # A round routes the bids of those who wait, with the same two stages.
        bids = bid(logits, mask, bias, asked, options, out, partials)
        rank(*group(partials, options, bids), bids)
        asked = admit(bids, asked, out)
    return out
