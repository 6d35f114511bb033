"""The routing stages in order."""

from torch import Tensor

from capmoe.kernels import tiles
from capmoe.kernels.choose import choose
from capmoe.kernels.group import group
from capmoe.kernels.logit_grad import logit_grad
from capmoe.kernels.rank import rank
from capmoe.kernels.reroute import admit, bid
from capmoe.kernels.route_few import route_few
from capmoe.options import RouteOptions
from capmoe.records import Routed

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
