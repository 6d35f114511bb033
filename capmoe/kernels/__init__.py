"""Every stage in Triton, with the signatures of `capmoe.reference`."""

# ruff: noqa: F401
from capmoe.kernels.decoding import decode
from capmoe.kernels.device import check_runs_on
from capmoe.kernels.experts.combine import combine as combine_rows
from capmoe.kernels.experts.stage import (
    experts_backward,
    experts_forward,
    grouped_linear,
    linear_weight_grads,
)
from capmoe.kernels.quantized import multiply_quantized
from capmoe.kernels.routing.replicas import plan_replicas
from capmoe.kernels.routing.stage import assign_choices, route_backward, route_forward
