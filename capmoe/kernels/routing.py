"""The routing stages in order."""

from torch import Tensor

from capmoe.kernels.choose import choose
from capmoe.kernels.group import group
from capmoe.kernels.logit_grad import logit_grad
from capmoe.kernels.rank import rank
from capmoe.options import RouteOptions
from capmoe.records import Routed

route_backward = logit_grad


def route_forward(logits: Tensor, mask: Tensor | None, options: RouteOptions) -> Routed:
    out = Routed.empty(logits, options)
    partials = choose(logits, mask, options, out)
    keys, starts = group(partials, options, out)
    rank(keys, starts, out)
    return out
