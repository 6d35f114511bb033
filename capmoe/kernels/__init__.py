"""Every stage in Triton, with the signatures of `capmoe.reference`."""

from capmoe.kernels.device import check_runs_on
from capmoe.kernels.experts import experts_backward, experts_forward
from capmoe.kernels.routing import route_backward, route_forward

__all__ = [
    "check_runs_on",
    "experts_backward",
    "experts_forward",
    "route_backward",
    "route_forward",
]
