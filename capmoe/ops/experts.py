"""The fused experts op: gather each expert's tokens, run its MLP, and combine the outputs."""

from typing import Any

import torch
from torch import Tensor

from capmoe.core.activations import spec_of
from capmoe.core.records import ExpertNeeds, ExpertWeights, RowPlan
from capmoe.ops.backend import as_dtype, stages
from capmoe.ops.register import Context, Gradients, register


def run_experts(
    x: Tensor,
    gates: Tensor,
    weights: ExpertWeights,
    plan: RowPlan,
    activation: str,
    backend: str,
    recompute: bool = False,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, from x [T, d] and `gates` [T, k].

    With `recompute`, the pre-activations are not saved, and backward computes them again.
    """
    inputs = (x, gates, *weights)
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    # The experts compute in x's dtype. Autograd does not see these casts, because it would round
    # the weights' gradients to that dtype and then widen them again.
    casts = [None if w.dtype == x.dtype else w.detach().to(x.dtype) for w in weights[:2]]
    return _experts(*inputs, *casts, *plan, activation, keep and not recompute, backend)[0]


def _forward(
    x: Tensor,
    gates: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    up_cast: Tensor | None,
    down_cast: Tensor | None,
    offsets: Tensor,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    activation: str,
    keep: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The output and, if `keep`, the pre-activations, whose rows from offsets[E] on are unused."""
    up, down = up if up_cast is None else up_cast, down if down_cast is None else down_cast
    biases = [bias if bias is None else as_dtype(bias, x.dtype) for bias in (up_bias, down_bias)]
    plan = RowPlan(offsets, assignment_of_row, row_of_assignment)
    weights = ExpertWeights(up, down, *biases)
    return stages(backend).experts_forward(x, gates, weights, plan, activation, keep)


def _forward_fake(x: Tensor, gates: Tensor, up: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    assignment_of_row, _, activation, keep, _ = args[-5:]
    width = up.shape[2 if spec_of(activation).is_interleaved else 1]
    return x.new_empty(x.shape), x.new_empty(assignment_of_row.shape[0] if keep else 0, width)


def _setup(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gates, up, down, up_bias, down_bias, up_cast, down_cast, *plan = inputs[:-3]
    ctx.activation, _, ctx.backend = inputs[-3:]
    ctx.weight_dtype = up.dtype
    up, down = up if up_cast is None else up_cast, down if down_cast is None else down_cast
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], x, gates, up, down, up_bias, down_bias, *plan)


def _backward(ctx: Context, grad: Tensor | None, _: None) -> Gradients:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    needs = list(ctx.needs_input_grad[: len(ExpertNeeds._fields)])
    settings = ctx.activation, ctx.weight_dtype, needs, ctx.backend
    grads = iter(_experts_backward(grad, *ctx.saved_tensors, *settings))
    return tuple([next(grads) if needed else None for needed in ctx.needs_input_grad])


def _gradients(
    grad: Tensor,
    saved: Tensor,
    x: Tensor,
    gates: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    offsets: Tensor,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    activation: str,
    weight_dtype: torch.dtype,
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    biases = [bias if bias is None else as_dtype(bias, x.dtype) for bias in (up_bias, down_bias)]
    weights = ExpertWeights(up, down, *biases)
    plan = RowPlan(offsets, assignment_of_row, row_of_assignment)
    if saved.shape[0] < assignment_of_row.shape[0]:
        saved = stages(backend).pre_activations(x, weights, plan, activation)
    return stages(backend).experts_backward(
        grad, x, gates, saved, weights, plan, activation, ExpertNeeds(*needs), weight_dtype
    )


def _gradients_fake(grad: Tensor, saved: Tensor, *args: Any) -> list[Tensor]:
    x, gates, *_, weight_dtype, needs, _ = args
    dtypes = (x.dtype, gates.dtype, *[weight_dtype] * len(ExpertWeights._fields))
    inputs = zip(args, dtypes, needs, strict=False)
    return [t.new_empty(t.shape, dtype=dtype) for t, dtype, needed in inputs if needed]


_experts = register("experts", _forward, _forward_fake, _setup, _backward)
_experts_backward = register("experts_backward", _gradients, _gradients_fake)
