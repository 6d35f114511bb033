"""Every stage in plain PyTorch. This is the CPU backend, and the kernels are tested against it."""

# ruff: noqa: F401
from capmoe.reference.experts import (
    combine_rows,
    decode,
    experts_backward,
    experts_forward,
    grouped_linear,
    linear_weight_grads,
)
from capmoe.reference.replicas import plan_replicas
from capmoe.reference.routing import assign_choices, route_backward, route_forward
