"""Every stage in plain PyTorch. This is the CPU backend, and the kernels are tested against it."""

from capmoe.reference.experts import (
    combine_rows,
    decode,
    experts_backward,
    experts_forward,
    grouped_linear,
    linear_weight_grads,
    pre_activations,
)
from capmoe.reference.replicas import plan_replicas
from capmoe.reference.routing import assign_choices, route_backward, route_forward

__all__ = [
    "assign_choices",
    "combine_rows",
    "decode",
    "experts_backward",
    "experts_forward",
    "grouped_linear",
    "linear_weight_grads",
    "plan_replicas",
    "pre_activations",
    "route_backward",
    "route_forward",
]
