"""Every stage in plain PyTorch: the CPU backend, and the oracle of the kernels."""

from capmoe.reference.experts import experts_backward, experts_forward, pre_activations
from capmoe.reference.linear import combine_rows, grouped_linear, linear_weight_grads
from capmoe.reference.routing import route_backward, route_forward
from capmoe.reference.slots import assign_choices

__all__ = [
    "assign_choices",
    "combine_rows",
    "experts_backward",
    "experts_forward",
    "grouped_linear",
    "linear_weight_grads",
    "pre_activations",
    "route_backward",
    "route_forward",
]
