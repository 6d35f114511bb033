"""Every stage in plain PyTorch: the CPU backend, and the oracle of the kernels."""

from capmoe.reference.experts import experts_backward, experts_forward
from capmoe.reference.routing import route_backward, route_forward

__all__ = ["experts_backward", "experts_forward", "route_backward", "route_forward"]
