"""The fused experts op: gather each expert's tokens, run its MLP, and combine the outputs."""

from typing import Any

import torch
from torch import Tensor

from capmoe import reference
from capmoe.core.activations import spec_of
from capmoe.core.records import ExpertNeeds, ExpertWeights, RowPlan
from capmoe.ops.backend import as_dtype, stages
from capmoe.ops.register import Context, Gradients, register, stage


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
    return _experts(x, gates, weights, *casts, plan, activation, keep and not recompute, backend)[0]


def _forward(
    x: Tensor,
    gates: Tensor,
    weights: ExpertWeights,
    up_cast: Tensor | None,
    down_cast: Tensor | None,
    plan: RowPlan,
    activation: str,
    keep: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The output and, if `keep`, the pre-activations, whose rows from offsets[E] on are unused."""
    up = weights.up if up_cast is None else up_cast
    down = weights.down if down_cast is None else down_cast
    biases = [bias if bias is None else as_dtype(bias, x.dtype) for bias in weights[2:]]
    weights = ExpertWeights(up, down, *biases)
    return stages(backend).experts_forward(x, gates, weights, plan, activation, keep)


def _forward_fake(x: Tensor, _: Tensor, weights: ExpertWeights, *args: Any) -> tuple[Tensor, ...]:
    plan, activation, keep = args[-4:-1]
    width = weights.up.shape[2 if spec_of(activation).is_interleaved else 1]
    return x.new_empty(x.shape), x.new_empty(plan.assignment_of_row.shape[0] if keep else 0, width)


def _setup(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gates, up, down, up_bias, down_bias, up_cast, down_cast, *plan = inputs[:-3]
    ctx.activation, _, ctx.backend = inputs[-3:]
    ctx.weight_dtype = up.dtype
    up, down = up if up_cast is None else up_cast, down if down_cast is None else down_cast
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, gates, output[1], up, down, up_bias, down_bias, *plan)


def _backward(ctx: Context, grad: Tensor | None, _: None) -> Gradients:
    if grad is None:
        return ()
    x, gates, saved, up, down, up_bias, down_bias, *plan = ctx.saved_tensors
    biases = [bias if bias is None else as_dtype(bias, x.dtype) for bias in (up_bias, down_bias)]
    needs = ExpertNeeds(*ctx.needs_input_grad[: len(ExpertNeeds._fields)])
    settings = ctx.activation, needs, ctx.weight_dtype, ctx.backend
    grads = iter(_experts_backward(grad, x, gates, saved, up, down, *biases, *plan, *settings))
    return tuple([next(grads) if needed else None for needed in ctx.needs_input_grad])


def _gradients_fake(grad: Tensor, x: Tensor, gates: Tensor, *args: Any) -> list[Tensor]:
    _, weights, *_, needs, weight_dtype, _ = args
    dtypes = (x.dtype, gates.dtype, *[weight_dtype] * len(weights))
    inputs = zip((x, gates, *weights), dtypes, needs, strict=True)
    return [t.new_empty(t.shape, dtype=dtype) for t, dtype, needed in inputs if needed]


_experts = register("experts", _forward, _forward_fake, _setup, _backward)
_experts_backward = register("experts_backward", stage(reference.experts_backward), _gradients_fake)
