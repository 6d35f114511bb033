"""The expert stages. They run one expert at a time, so that its rows stay in cache.

Backward follows SonicMoE. A routing weight's gradient <dOut, Y> equals <dOut W2, A>, so only x and
the pre-activations are saved.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.activations import spec_of
from capmoe.core.options import RouteOptions
from capmoe.core.records import ExpertNeeds, ExpertWeights, Routed, RouteInputs, RowPlan
from capmoe.reference.activations import activate_backward, activate_fused
from capmoe.reference.routing import route_forward
from capmoe.reference.scores import Scored, choose
from capmoe.reference.slots import priority_order

# This few rows fit in cache together, and a Python loop would cost as much as their matmuls.
FEW_ROWS = 256
# MKL picks its kernels by the CPU's maker. For a few rows, those for AMD are faster with the weight
# on the left, and those for Intel with the rows there. Timing both forms would not do: they round
# differently, so the bits could change from run to run.
WEIGHT_ON_THE_LEFT = (
    torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)


def _row_ranges(offsets: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise(offsets.tolist())]


def _segments(plan: RowPlan) -> Iterator[tuple[int, slice, Tensor]]:
    """Each expert that has rows, with those rows and their tokens."""
    tokens = plan.assignment_of_row.long() // plan.row_of_assignment.shape[1]
    for expert, rows in enumerate(_row_ranges(plan.offsets)):
        if rows.stop > rows.start:
            yield expert, rows, tokens[rows]


def _transposed(weights: ExpertWeights) -> ExpertWeights:
    """Interleaved weights have their inputs first. This views them with their outputs first."""
    return weights._replace(up=weights.up.mT, down=weights.down.mT)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, expert: int, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(x, weight[expert].T, out=out)
    return torch.addmm(bias[expert], x, weight[expert].T, out=out)


def _product_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    """`mm` has a wider output only on some GPUs, so a wider `out` gets a rounded product."""
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(left @ right)


def _suits_grouped_mm(x: Tensor, weights: ExpertWeights, num_rows: int) -> bool:
    """Whether there are few rows, in a form that torch's `grouped_mm` takes."""
    return (
        x.is_cpu
        and num_rows <= FEW_ROWS
        and weights.up.is_contiguous()
        and x.dtype != torch.float64
        and weights.up_bias is weights.down_bias is None
        and all(width * x.itemsize % 16 == 0 for width in weights.down.shape[1:])
    )


def _grouped_mm(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if not WEIGHT_ON_THE_LEFT:
        return F.grouped_mm(rows, weight.mT, offs=ends)
    return F.grouped_mm(weight, rows.T, offs=ends).T.clone(memory_format=torch.contiguous_format)


def _add_few_rows(
    out: Tensor, x: Tensor, gates: Tensor, weights: ExpertWeights, activation: str,
    assignments: Tensor, ends: Tensor,
) -> Tensor:  # fmt: skip
    """Add the weighted outputs of these rows to `out`, and return their pre-activations."""
    tokens = assignments.div(gates.shape[1], rounding_mode="floor")
    pre = _grouped_mm(x.index_select(0, tokens), weights.up, ends)
    hidden = activate_fused(pre.to(gates.dtype), activation).to(x.dtype)
    y = _grouped_mm(hidden, weights.down, ends).to(gates.dtype)
    out.index_add_(0, tokens, y.mul_(gates.take(assignments).unsqueeze(1)))
    return pre


def decode(
    x: Tensor,
    logits: Tensor,
    inputs: RouteInputs,
    weights: ExpertWeights,
    options: RouteOptions,
    activation: str,
) -> tuple[Tensor, Callable[[], Routed]] | None:
    """The output of a small dropless call, and a function that builds its routing; or None.

    It gives the same bits as the separate stages, and skips the slots, the counts and the losses.
    """
    suits = _suits_grouped_mm(x, weights, x.shape[0] * options.top_k)
    if not (suits and options.dropless) or spec_of(activation).is_interleaved:
        return None
    scored = Scored(logits, None, options)
    if scored.is_routed is not None or torch.is_autocast_enabled("cpu"):
        return None
    experts, _ = choose(scored, inputs.bias, options)
    order = priority_order(experts, scored.scores.gather(1, experts), options)
    ends = experts.view(-1).bincount(minlength=logits.shape[1]).cumsum(0, dtype=torch.int32)
    out, gates = logits.new_zeros(x.shape), scored.weights(experts, experts, options)
    _add_few_rows(out, x, gates, weights, activation, order, ends)
    if inputs.bias is not None:  # the layer's may change before anyone asks
        inputs = inputs._replace(bias=inputs.bias.clone())
    return out.to(x.dtype), functools.partial(route_forward, logits, inputs, options)


def experts_forward(
    x: Tensor, gates: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    """The output [T, d] and, if `keep`, the pre-activations [R, 2h or h] that backward needs."""
    weights = _transposed(weights) if spec_of(activation).is_interleaved else weights
    assignments, num_used = plan.assignment_of_row, int(plan.offsets[-1])
    # The output starts at zero, or at NaN for a token whose routing weights are NaN.
    out = gates.new_empty(x.shape).copy_(gates.sum(1, keepdim=True).mul_(0))
    if _suits_grouped_mm(x, weights, len(assignments)):
        used = assignments[:num_used].long()
        pre = _add_few_rows(out, x, gates, weights, activation, used, plan.offsets[1:])
        saved = F.pad(pre, (0, 0, 0, len(assignments) - num_used)) if keep else pre[:0].clone()
        return out.to(x.dtype), saved

    width, row_gates = weights.up.shape[1], gates.flatten()[assignments, None]
    saved = x.new_empty(len(assignments) if keep else 0, width)
    saved[num_used:] = 0
    for expert, rows, tokens in _segments(plan):
        inputs = x.index_select(0, tokens)
        pre = saved[rows] if keep else x.new_empty(len(tokens), width)
        _linear(inputs, weights.up, weights.up_bias, expert, out=pre)
        hidden = activate_fused(pre.to(gates.dtype), activation).to(x.dtype)
        y = _linear(hidden, weights.down, weights.down_bias, expert, out=inputs)
        out.index_add_(0, tokens, y.to(gates.dtype).mul_(row_gates[rows]))
    return out.to(x.dtype), saved


def _pre_activations(x: Tensor, weights: ExpertWeights, plan: RowPlan) -> Tensor:
    """The same bits that `experts_forward` would have saved."""
    used = int(plan.offsets[-1])
    saved = x.new_empty(len(plan.assignment_of_row), weights.up.shape[1])
    saved[used:] = 0
    if _suits_grouped_mm(x, weights, len(saved)):
        tokens = plan.assignment_of_row[:used].long() // plan.row_of_assignment.shape[1]
        saved[:used] = _grouped_mm(x.index_select(0, tokens), weights.up, plan.offsets[1:])
        return saved
    for expert, rows, tokens in _segments(plan):
        _linear(x.index_select(0, tokens), weights.up, weights.up_bias, expert, out=saved[rows])
    return saved


def experts_backward(
    grad: Tensor,
    x: Tensor,
    gates: Tensor,
    saved: Tensor,
    weights: ExpertWeights,
    plan: RowPlan,
    activation: str,
    needs: ExpertNeeds,
    weight_dtype: torch.dtype,
) -> list[Tensor]:
    """The gradients that `needs` asks for, in its order. An empty `saved` is computed again."""
    wide, is_interleaved = gates.dtype, spec_of(activation).is_interleaved
    weights = _transposed(weights) if is_interleaved else weights
    if len(saved) < len(plan.assignment_of_row):
        saved = _pre_activations(x, weights, plan)
    d_x = x.new_zeros(x.shape if needs.x else 0, dtype=wide)
    row_gates = gates.flatten()[plan.assignment_of_row, None]
    d_row_gates = gates.new_zeros(len(row_gates) + 1)  # the extra one is for row -1, and stays zero
    d_up = x.new_empty(weights.up.shape if needs.up else 0, dtype=weight_dtype)
    d_down = x.new_empty(weights.down.shape if needs.down else 0, dtype=weight_dtype)
    d_up_bias, d_down_bias = (
        d_up.new_zeros(weight.shape[:2]) for weight in (weights.up, weights.down)
    )
    idle = (plan.offsets.diff() == 0).nonzero().squeeze(1)
    for d_weight in (d_up, d_down):
        if len(d_weight):
            d_weight.index_fill_(0, idle, 0)

    for expert, rows, tokens in _segments(plan):
        d_out, gate = grad.index_select(0, tokens), row_gates[rows]
        d_hidden = (d_out @ weights.down[expert]).to(wide)
        hidden, d_pre = activate_backward(d_hidden * gate, saved[rows].to(wide), activation)
        d_pre = d_pre.to(x.dtype)

        torch.sum(d_hidden.mul_(hidden), 1, out=d_row_gates[rows])
        if weights.down_bias is not None:
            d_row_gates[rows] += (d_out.to(wide) * weights.down_bias[expert]).sum(1)
        if needs.down:
            _product_into(d_down[expert], d_out.T, hidden.mul_(gate).to(x.dtype))
        if needs.down_bias:
            d_down_bias[expert] = (d_out * gate).sum(0)
        if needs.up:
            _product_into(d_up[expert], d_pre.T, torch.index_select(x, 0, tokens, out=d_out))
        if needs.up_bias:
            d_up_bias[expert] = d_pre.sum(0)
        if needs.x:
            d_x.index_add_(0, tokens, torch.mm(d_pre, weights.up[expert], out=d_out).to(wide))

    d_gates = d_row_gates[plan.row_of_assignment]
    if is_interleaved:
        d_up, d_down = (d.mT.contiguous() if len(d) else d for d in (d_up, d_down))
    grads = (d_x.to(x.dtype), d_gates, d_up, d_down, d_up_bias, d_down_bias)
    return [tensor for tensor, needed in zip(grads, needs, strict=True) if needed]


def grouped_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, inputs_first: bool
) -> Tensor:
    matrices = weight.mT if inputs_first else weight
    out = rows.new_zeros(len(rows), matrices.shape[1])
    for expert, selected in enumerate(_row_ranges(offsets)):
        if selected.stop > selected.start:
            out[selected] = F.linear(
                rows[selected], matrices[expert], bias if bias is None else bias[expert]
            )
    return out


def linear_weight_grads(
    grad: Tensor,
    rows: Tensor,
    offsets: Tensor,
    inputs_first: bool,
    dtype: torch.dtype,
    weight: bool,
    bias: bool,
) -> list[Tensor]:
    segments, grads = _row_ranges(offsets), []
    if weight:
        left, right = (rows, grad) if inputs_first else (grad, rows)
        grads.append(rows.new_empty(len(segments), left.shape[1], right.shape[1], dtype=dtype))
        for selected, d_matrix in zip(segments, grads[0], strict=True):
            _product_into(d_matrix, left[selected].T, right[selected])
    if bias:
        grads.append(torch.stack([grad[selected].sum(0, dtype=dtype) for selected in segments]))
    return grads


def combine_rows(rows: Tensor, gates: Tensor | None, row_of_assignment: Tensor) -> Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    total = rows.new_zeros(len(row_of_assignment), rows.shape[1], dtype=wide)
    for choice, selected in enumerate(row_of_assignment.T):
        values = rows[selected].where(selected[:, None] >= 0, 0.0)
        total += values if gates is None else values * gates[:, choice, None]
    return total.to(rows.dtype)
