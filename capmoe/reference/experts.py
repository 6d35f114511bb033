"""The experts and the combine, one expert at a time, so that its rows stay in cache.

Backward follows SonicMoE: <dOut W2, A> = <dOut, Y>, so only x and the pre-activations are kept.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe._compat import replaced
from capmoe.core.activations import Clamp, Nonlinearity, clamp_of, halves_of, is_interleaved
from capmoe.core.records import ExpertNeeds, ExpertWeights, RowPlan
from capmoe.reference.linear import product_into

_aten = torch.ops.aten
# So few rows stay in cache together, and a Python loop would cost as much as their matmuls.
FEW_ROWS = 256
# MKL picks its kernels by the CPU's maker. For a few rows, those for AMD are faster with the weight
# on the left, and those for Intel with the rows there. Timing both forms would not do: they round
# differently, so the bits could change from run to run.
WEIGHT_ON_THE_LEFT = (
    torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)


def _relu2_backward(grad: Tensor, pre: Tensor, grad_input: Tensor | None = None) -> Tensor:
    return torch.mul(grad, 2 * pre.relu(), out=grad_input)


_GELU = (F.gelu, _aten.gelu_backward)
_GELU_TANH = (partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh"))
_RELU2 = (lambda pre: pre.relu().square(), _relu2_backward)
# Each nonlinearity, and its backward as a function of (gradient, input).
NONLINEARITIES: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "swiglu": (F.silu, _aten.silu_backward),
    "geglu": _GELU,
    "gelu": _GELU,
    "geglu_tanh": _GELU_TANH,
    "gelu_tanh": _GELU_TANH,
    "reglu2": _RELU2,
    "relu2": _RELU2,
    "relu": (F.relu, lambda grad, pre: _aten.threshold_backward(grad, pre, 0)),
}


def _clamped(gate: Tensor, up: Tensor, clamp: Clamp) -> Tensor:
    gate = gate.clamp(max=clamp.limit)
    return (
        gate * (gate * clamp.alpha).sigmoid() * (up.clamp(-clamp.limit, clamp.limit) + clamp.shift)
    )


def _clamped_backward(
    grad: Tensor, pre: Tensor, activation: str, clamp: Clamp
) -> tuple[Tensor, Tensor]:
    (gate, up), d_pre = _halves(pre, activation), torch.empty_like(pre)
    d_gate, d_up = _halves(d_pre, activation)
    low, other = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit).add_(clamp.shift)
    opened = low * (low * clamp.alpha).sigmoid_()
    d_up.copy_(grad * opened).masked_fill_(up.abs() > clamp.limit, 0.0)
    # g * sigmoid(alpha * g) has the slope that SiLU has at alpha * g.
    d_gate.copy_(_aten.silu_backward(grad * other, low * clamp.alpha))
    d_gate.masked_fill_(gate > clamp.limit, 0.0)
    return opened.mul_(other), d_pre


def _halves(pre: Tensor, activation: str) -> tuple[Tensor, ...]:
    return (pre[:, 0::2], pre[:, 1::2]) if is_interleaved(activation) else pre.chunk(2, dim=1)


def _outputs_first(weights: ExpertWeights, activation: str) -> ExpertWeights:
    if not is_interleaved(activation):
        return weights
    return replaced(weights, up=weights.up.mT, down=weights.down.mT)


def activate(activation: str | Nonlinearity, pre: Tensor, up: Tensor | None = None) -> Tensor:
    """With autograd, for experts whose two projections are apart."""
    if isinstance(activation, str) and (clamp := clamp_of(activation)) and up is not None:
        return _clamped(pre, up, clamp)
    opened = activation(pre) if callable(activation) else NONLINEARITIES[activation][0](pre)
    return opened if up is None else opened * up


def _activate(pre: Tensor, activation: str) -> Tensor:
    if clamp := clamp_of(activation):
        gate, up = _halves(pre, activation)
        return _clamped(gate, up, clamp)
    function, _ = NONLINEARITIES[activation]
    if halves_of(activation) == 1:
        return function(pre)
    gate, up = pre.chunk(2, dim=1)
    return function(gate).mul_(up)


def _activate_backward(grad: Tensor, pre: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The activations again, and the gradient of the pre-activations. Overwrites `grad`."""
    if clamp := clamp_of(activation):
        return _clamped_backward(grad, pre, activation, clamp)
    function, backward = NONLINEARITIES[activation]
    if halves_of(activation) == 1:
        return function(pre), backward(grad, pre)
    gate, up = pre.chunk(2, dim=1)
    opened, d_pre = function(gate), torch.empty_like(pre)
    d_gate, d_up = d_pre.chunk(2, dim=1)
    torch.mul(grad, opened, out=d_up)
    backward(grad.mul_(up), gate, grad_input=d_gate)
    return opened.mul_(up), d_pre


def _segments(plan: RowPlan) -> Iterator[tuple[int, slice, Tensor]]:
    """Each expert that has rows, with those rows and their tokens, which are distinct."""
    tokens = plan.assignment_of_row.long() // plan.row_of_assignment.shape[1]
    for expert, (start, end) in enumerate(itertools.pairwise(plan.offsets.tolist())):
        if end > start:
            yield expert, slice(start, end), tokens[start:end]


def _row_gates(gates: Tensor, plan: RowPlan) -> Tensor:
    return gates.flatten()[plan.assignment_of_row, None]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, expert: int, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(x, weight[expert].T, out=out)
    return torch.addmm(bias[expert], x, weight[expert].T, out=out)


def _has_few_rows(x: Tensor, weights: ExpertWeights, plan: RowPlan) -> bool:
    """And torch's grouped_mm takes them: no float64, no bias, and whole 16-byte pieces."""
    return (
        x.is_cpu
        and len(plan.assignment_of_row) <= FEW_ROWS
        and weights.up.is_contiguous()
        and x.dtype != torch.float64
        and weights.up_bias is weights.down_bias is None
        and all(width * x.itemsize % 16 == 0 for width in weights.down.shape[1:])
    )


def _grouped(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if not WEIGHT_ON_THE_LEFT:
        return F.grouped_mm(rows, weight.mT, offs=ends)
    return F.grouped_mm(weight, rows.T, offs=ends).T.clone(memory_format=torch.contiguous_format)


def _forward_of_few_rows(
    x: Tensor, gates: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    ends, assignments = plan.offsets[1:], plan.assignment_of_row
    used = assignments[: int(ends[-1])].long()
    tokens = used.div(gates.shape[1], rounding_mode="floor")
    pre = _grouped(x.index_select(0, tokens), weights.up, ends)
    hidden = _activate(pre.to(gates.dtype), activation).to(x.dtype)
    y = _grouped(hidden, weights.down, ends).to(gates.dtype)
    out = _no_output(x, gates).index_add_(0, tokens, y.mul_(gates.take(used).unsqueeze(1)))
    saved = F.pad(pre, (0, 0, 0, len(assignments) - len(used))) if keep else pre[:0]
    return out.to(x.dtype), saved


def _no_output(x: Tensor, gates: Tensor) -> Tensor:
    """Zero, or NaN for a token whose gates are NaN."""
    return gates.new_empty(x.shape).copy_(gates.sum(1, keepdim=True).mul_(0))


def experts_forward(
    x: Tensor, gates: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    """The output [T, d] and, if `keep`, the pre-activations [R, 2h or h] that backward needs."""
    weights = _outputs_first(weights, activation)
    if _has_few_rows(x, weights, plan):
        return _forward_of_few_rows(x, gates, weights, plan, activation, keep)
    width = weights.up.shape[1]
    saved = x.new_empty(len(plan.assignment_of_row) if keep else 0, width)
    saved[int(plan.offsets[-1]) :] = 0
    out, row_gates = _no_output(x, gates), _row_gates(gates, plan)
    for expert, rows, tokens in _segments(plan):
        inputs = x.index_select(0, tokens)
        pre = saved[rows] if keep else x.new_empty(len(tokens), width)
        _linear(inputs, weights.up, weights.up_bias, expert, out=pre)
        hidden = _activate(pre.to(gates.dtype), activation).to(x.dtype)
        y = _linear(hidden, weights.down, weights.down_bias, expert, out=inputs)
        out.index_add_(0, tokens, y.to(gates.dtype).mul_(row_gates[rows]))
    return out.to(x.dtype), saved


def pre_activations(x: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str) -> Tensor:
    weights, used = _outputs_first(weights, activation), int(plan.offsets[-1])
    saved = x.new_empty(len(plan.assignment_of_row), weights.up.shape[1])
    saved[used:] = 0
    if _has_few_rows(x, weights, plan):
        tokens = plan.assignment_of_row[:used].long() // plan.row_of_assignment.shape[1]
        saved[:used] = _grouped(x.index_select(0, tokens), weights.up, plan.offsets[1:])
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
    """The gradients that `needs` asks for, in its order."""
    wide, weights = gates.dtype, _outputs_first(weights, activation)
    d_x = x.new_zeros(x.shape if needs.x else 0, dtype=wide)
    row_gates = _row_gates(gates, plan)
    d_row_gates = gates.new_zeros(len(row_gates) + 1)  # row -1 stays zero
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
        hidden, d_pre = _activate_backward(d_hidden * gate, saved[rows].to(wide), activation)
        d_pre = d_pre.to(x.dtype)

        torch.sum(d_hidden.mul_(hidden), 1, out=d_row_gates[rows])
        if weights.down_bias is not None:
            d_row_gates[rows] += (d_out.to(wide) * weights.down_bias[expert]).sum(1)
        if needs.down:
            product_into(d_down[expert], d_out.T, hidden.mul_(gate).to(x.dtype))
        if needs.down_bias:
            d_down_bias[expert] = (d_out * gate).sum(0)
        if needs.up:
            product_into(d_up[expert], d_pre.T, torch.index_select(x, 0, tokens, out=d_out))
        if needs.up_bias:
            d_up_bias[expert] = d_pre.sum(0)
        if needs.x:
            d_x.index_add_(0, tokens, torch.mm(d_pre, weights.up[expert], out=d_out).to(wide))

    d_gates = d_row_gates[plan.row_of_assignment]
    if is_interleaved(activation):
        d_up, d_down = (each.mT.contiguous() if len(each) else each for each in (d_up, d_down))
    grads = (d_x.to(x.dtype), d_gates, d_up, d_down, d_up_bias, d_down_bias)
    return [tensor for tensor, needed in zip(grads, needs, strict=True) if needed]
