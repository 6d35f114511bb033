"""A layer's routed and shared experts in one pass.

Each thread computes a share of every expert's hidden units, and then a share of the output's
columns. So the threads meet once, and no sum's order depends on their number.
"""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from capmoe.storage.cpu.products import aligned, describe, jit, jit_threads, project, share
from capmoe.storage.cpu.threads import torch_threads
from capmoe.storage.formats.tensors import Stored

_SILU, _GELU, _GELU_TANH, _RELU2, _RELU = range(5)
_FUNCTIONS = {
    "swiglu": _SILU, "geglu": _GELU, "gelu": _GELU, "geglu_tanh": _GELU_TANH,
    "gelu_tanh": _GELU_TANH, "reglu2": _RELU2, "relu2": _RELU2, "relu": _RELU,
}  # fmt: skip


class Step:
    """`experts` and `biases` have each expert's projections by name, and any shared one last."""

    def __init__(
        self,
        experts: Sequence[dict[str, Stored]],
        biases: Sequence[dict[str, Tensor]],
        activation: str,
        exact: bool,
    ) -> None:
        self.experts, self.function = experts, _FUNCTIONS[activation]
        self.matrices = np.array(
            [[describe(m.rows(), m.kind, exact) for m in e.values()] for e in experts]
        )
        self.widths = np.array([expert["up"].shape[0] for expert in experts])
        longest = max(*self.widths, experts[0]["down"].shape[0]) if any(biases) else 0
        self.biases = np.zeros((*self.matrices.shape[:2], longest), np.float32)
        for number, own in enumerate(biases):
            for place, kind in enumerate(experts[number]):
                if kind in own:
                    self.biases[number, place, : len(own[kind])] = own[kind].float().numpy()

    def __call__(
        self, x: Tensor, gates: Any, offsets: Any, assignments: Any, shared: Any
    ) -> Tensor:
        """For a row plan in NumPy. `shared` has each token's gate for that expert, or none."""
        out = torch.empty_like(x, dtype=torch.float32)
        layer = self.matrices, self.widths, self.biases, self.function
        call = x.detach().float().numpy(), gates, offsets, assignments, shared, out.numpy()
        if torch.get_num_threads() == 1:  # without OpenMP, which a forked child may not use
            _alone(layer, call)
        else:
            with torch_threads() as threads:
                _together(*layer, *call, threads)
        return out.to(x.dtype)


@jit
def _activate(function: int, value: float) -> Any:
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
def _rows_of(layer: Any, call: Any) -> Any:
    """Each expert's number of rows, and where its hidden units start."""
    widths, (_, _, offsets, _, shared, _) = layer[1], call
    counts, starts = np.full(len(widths), len(shared)), np.zeros(len(widths) + 1, np.int64)
    for expert in range(len(widths)):
        if expert + 1 < len(offsets):
            counts[expert] = offsets[expert + 1] - offsets[expert]
        starts[expert + 1] = starts[expert] + counts[expert] * widths[expert]
    return counts, starts


@jit
def _biased(layer: Any, expert: int, place: int, first: int, x: Any, out: Any) -> None:
    matrices, _, biases, _ = layer
    project(matrices[expert, place], first, first + out.shape[1], x, out)
    for row in range(len(out) if biases.shape[2] else 0):
        for column in range(out.shape[1]):
            out[row, column] += biases[expert, place, first + column]


@jit
def _up(layer: Any, call: Any, hidden: Any, part: int, parts: int) -> None:
    (matrices, widths, _, function), (x, gates, offsets, assignments, _, _) = layer, call
    (counts, starts), gated = _rows_of(layer, call), matrices.shape[1] == 3
    gathered = aligned(counts.max() * x.shape[1]).reshape(-1, x.shape[1])
    spare = aligned(2 * (counts * (widths // parts + 1)).max())
    for expert in np.flatnonzero(counts):
        count, (first, end) = counts[expert], share(widths[expert], part, parts)
        for row in range(count):
            is_routed = expert + 1 < len(offsets)
            token = assignments[offsets[expert] + row] // gates.shape[1] if is_routed else row
            for column in range(x.shape[1]):
                gathered[row, column] = x[token, column]
        pre = spare[: 2 * count * (end - first)].reshape(2, count, end - first)
        for place in range(1 + gated):
            _biased(layer, expert, place, first, gathered[:count], pre[place])
        for row in range(count):
            own = hidden[starts[expert] + row * widths[expert] + first :]
            for unit in range(end - first):
                opened = _activate(function, pre[0, row, unit])
                own[unit] = opened * pre[1, row, unit] if gated else opened


@jit
def _down(layer: Any, call: Any, hidden: Any, part: int, parts: int) -> None:
    (matrices, widths, _, _), (x, gates, offsets, assignments, shared, out) = layer, call
    (counts, starts), (first, end) = _rows_of(layer, call), share(x.shape[1], part, parts)
    results = aligned(counts.max() * (end - first)).reshape(counts.max(), end - first)
    for token in range(len(x)):
        out[token, first:end] = gates[token].sum() * 0  # NaN for a token whose gates are NaN
    for expert in np.flatnonzero(counts):
        own = hidden[starts[expert] : starts[expert + 1]].reshape(-1, widths[expert])
        _biased(layer, expert, matrices.shape[1] - 1, first, own, results[: len(own)])
        for row in range(len(own)):
            if expert + 1 < len(offsets):
                token, choice = divmod(assignments[offsets[expert] + row], gates.shape[1])
                gate = gates[token, choice]
            else:
                token, gate = row, shared[row]
            total = out[token, first:end]
            for column in range(end - first):
                total[column] += gate * results[row, column]


@jit
def _alone(layer: Any, call: Any) -> None:
    hidden = aligned(_rows_of(layer, call)[1][-1])
    _up(layer, call, hidden, 0, 1)
    _down(layer, call, hidden, 0, 1)


@jit_threads
def _together(
    matrices: Any, widths: Any, biases: Any, function: int,
    x: Any, gates: Any, offsets: Any, assignments: Any, shared: Any, out: Any, parts: int,
) -> None:  # fmt: skip
    layer, call = (
        (matrices, widths, biases, function),
        (x, gates, offsets, assignments, shared, out),
    )
    hidden = aligned(_rows_of(layer, call)[1][-1])
    for part in numba.prange(parts):
        _up(layer, call, hidden, np.int64(part), parts)
    for part in numba.prange(parts):
        _down(layer, call, hidden, np.int64(part), parts)
