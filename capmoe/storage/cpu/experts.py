"""A layer's routed and shared experts, fused into one pass on a CPU.

Each thread computes a slice of every expert's hidden units, and then a slice of the output's
columns. So the threads synchronize once, and their number does not change any sum's order.
"""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from capmoe.core.records import RowPlan
from capmoe.storage.cpu import products
from capmoe.storage.cpu.products import Floats, Ints, aligned, jit, jit_parallel, split_range
from capmoe.storage.mapping import Expert

# The gates [T, k], and the `offsets` and `assignment_of_row` of a `RowPlan`.
Plan = tuple[Floats, Ints, Ints]
# The matrices' descriptions, the experts' hidden widths, their biases, and the activation's code.
Layer = tuple[Ints, Ints, Floats, int]
# x, the three parts of a `Plan`, the shared expert's gates, and the output.
Batch = tuple[Floats, Floats, Ints, Ints, Floats, Floats]

WITHOUT_SHARED = np.empty(0, np.float32)
_SILU, _GELU, _GELU_TANH, _RELU2, _RELU = range(5)
_FUNCTIONS = {
    "swiglu": _SILU, "geglu": _GELU, "gelu": _GELU, "geglu_tanh": _GELU_TANH,
    "gelu_tanh": _GELU_TANH, "reglu2": _RELU2, "relu2": _RELU2, "relu": _RELU,
}  # fmt: skip


def numpy_plan(gates: Tensor, plan: RowPlan) -> Plan:
    return gates.detach().contiguous().numpy(), plan.offsets.numpy(), plan.assignment_of_row.numpy()


class FusedExperts:
    """If there is a shared expert, it is the last of `experts`."""

    def __init__(self, experts: list[Expert], activation: str, exact: bool) -> None:
        self.experts = experts  # these keep alive the memory that the descriptions point to
        matrices = [
            [products.describe(matrix.rows(), matrix.kind, exact) for matrix in expert.values()]
            for expert in experts
        ]
        widths = [expert["up"].shape[0] for expert in experts]
        has_bias = any(m.bias is not None for expert in experts for m in expert.values())
        longest = max(*widths, experts[0]["down"].shape[0]) if has_bias else 0
        biases = np.zeros((len(experts), len(experts[0]), longest), np.float32)
        for number, expert in enumerate(experts):
            for projection, matrix in enumerate(expert.values()):
                if (bias := matrix.bias) is not None:
                    biases[number, projection, : len(bias)] = bias.float().numpy()
        self.layer = np.array(matrices), np.array(widths), biases, _FUNCTIONS[activation]

    def __call__(self, x: Tensor, plan: Plan, shared_gates: Floats) -> Tensor:
        """`shared_gates` has each token's weight for the shared expert, or is `WITHOUT_SHARED`."""
        out = torch.empty_like(x, dtype=torch.float32)
        batch = x.detach().float().numpy(), *plan, shared_gates, out.numpy()
        if torch.get_num_threads() == 1:  # this avoids OpenMP, which a forked child cannot use
            _run_serial(self.layer, batch)
        else:
            with products.torch_threads() as threads:
                _run_parallel(*self.layer, *batch, threads)
        return out.to(x.dtype)


@jit
def _activate(function: int, value: np.float32) -> np.floating:
    one, half = np.float32(1), np.float32(0.5)
    if function == _SILU:
        return value / (one + math.exp(-value))
    if function == _GELU:
        return half * value * (one + math.erf(value * np.float32(0.5**0.5)))
    if function == _GELU_TANH:
        inner = np.float32((2 / math.pi) ** 0.5) * (value + np.float32(0.044715) * value**3)
        return half * value * (one + math.tanh(inner))
    positive = np.float32(0) if value < 0 else value
    return positive * positive if function == _RELU2 else positive


@jit
def _rows_of(layer: Layer, batch: Batch) -> tuple[Ints, Ints]:
    """Count each expert's rows, and find where its hidden activations start in their buffer."""
    widths, (_, _, offsets, _, shared, _) = layer[1], batch
    counts, starts = np.full(len(widths), len(shared)), np.zeros(len(widths) + 1, np.int64)
    for expert in range(len(widths)):
        if expert + 1 < len(offsets):
            counts[expert] = offsets[expert + 1] - offsets[expert]
        starts[expert + 1] = starts[expert] + counts[expert] * widths[expert]
    return counts, starts


@jit
def _linear(layer: Layer, expert: int, projection: int, first: int, x: Floats, out: Floats) -> None:
    matrices, _, biases, _ = layer
    products.project(matrices[expert, projection], first, first + out.shape[1], x, out)
    for row in range(len(out) if biases.shape[2] else 0):
        for column in range(out.shape[1]):
            out[row, column] += biases[expert, projection, first + column]


@jit
def _up(layer: Layer, batch: Batch, hidden: Floats, part: int, parts: int) -> None:
    (matrices, widths, _, function), (x, gates, offsets, assignments, _, _) = layer, batch
    (counts, starts), gated = _rows_of(layer, batch), matrices.shape[1] == 3
    gathered = aligned(counts.max() * x.shape[1]).reshape(-1, x.shape[1])
    scratch = aligned(2 * (counts * (widths // parts + 1)).max())
    for expert in np.flatnonzero(counts):
        count, (first, end) = counts[expert], split_range(widths[expert], part, parts)
        for row in range(count):
            is_routed = expert + 1 < len(offsets)
            token = assignments[offsets[expert] + row] // gates.shape[1] if is_routed else row
            for column in range(x.shape[1]):
                gathered[row, column] = x[token, column]
        pre = scratch[: 2 * count * (end - first)].reshape(2, count, end - first)
        for projection in range(1 + gated):
            _linear(layer, expert, projection, first, gathered[:count], pre[projection])
        for row in range(count):
            hidden_row = hidden[starts[expert] + row * widths[expert] + first :]
            for unit in range(end - first):
                activated = _activate(function, pre[0, row, unit])
                hidden_row[unit] = activated * pre[1, row, unit] if gated else activated


@jit
def _down(layer: Layer, batch: Batch, hidden: Floats, part: int, parts: int) -> None:
    (matrices, widths, _, _), (x, gates, offsets, assignments, shared, out) = layer, batch
    (counts, starts), (first, end) = _rows_of(layer, batch), split_range(x.shape[1], part, parts)
    results = aligned(counts.max() * (end - first)).reshape(counts.max(), end - first)
    for token in range(len(x)):
        out[token, first:end] = gates[token].sum() * 0  # this is NaN if the gates are NaN
    for expert in np.flatnonzero(counts):
        inputs = hidden[starts[expert] : starts[expert + 1]].reshape(-1, widths[expert])
        _linear(layer, expert, matrices.shape[1] - 1, first, inputs, results[: len(inputs)])
        for row in range(len(inputs)):
            if expert + 1 < len(offsets):
                token, choice = divmod(assignments[offsets[expert] + row], gates.shape[1])
                gate = gates[token, choice]
            else:
                token, gate = row, shared[row]
            total = out[token, first:end]
            for column in range(end - first):
                total[column] += gate * results[row, column]


@jit
def _run_serial(layer: Layer, batch: Batch) -> None:
    hidden = aligned(_rows_of(layer, batch)[1][-1])
    part, parts = np.int64(0), np.int64(1)  # Numba would compile the callees again for literals
    _up(layer, batch, hidden, part, parts)
    _down(layer, batch, hidden, part, parts)


@jit_parallel
def _run_parallel(
    matrices: Ints, widths: Ints, biases: Floats, function: int, x: Floats, gates: Floats,
    offsets: Ints, assignments: Ints, shared: Floats, out: Floats, parts: int,
) -> None:  # fmt: skip
    layer = matrices, widths, biases, function
    batch = x, gates, offsets, assignments, shared, out
    hidden = aligned(_rows_of(layer, batch)[1][-1])
    for part in numba.prange(parts):
        _up(layer, batch, hidden, np.int64(part), parts)
    for part in numba.prange(parts):
        _down(layer, batch, hidden, np.int64(part), parts)
