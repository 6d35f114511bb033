"""The modules that stand in an `MoE` for its routed experts and its shared expert's projections."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capmoe.core.records import RowPlan
from capmoe.layers.shared import activate
from capmoe.ops.backend import kernels_for, resolve
from capmoe.ops.logits import autocast_dtype, without_autocast
from capmoe.ops.routing import route_logits
from capmoe.storage.cpu import kernels as cpu
from capmoe.storage.formats.tensors import Stored
from capmoe.storage.formats.types import FLOATS
from capmoe.storage.paging.pager import Pager


def multiply(x: Tensor, rows: Tensor, matrix: Stored, bias: Tensor | None, backend: str) -> Tensor:
    """x times the transpose of `matrix`, whose `rows` are on the device of x."""
    if matrix.kind in FLOATS:
        return F.linear(x, rows.to(x.dtype), bias if bias is None else bias.to(x.dtype))
    if x.dtype == torch.float64 or (backend == "torch" and not x.is_cpu):
        raise matrix.refuse(
            f"is {matrix.type_name}, which needs 16- or 32-bit floats on a CPU or on the Triton "
            f"backend, got {x.dtype} on {x.device} with backend={backend!r}"
        )
    if backend == "torch":
        y = cpu.multiply(x, rows, matrix.kind)
    else:
        with kernels_for(x) as kernels:
            y = kernels.multiply_quantized(x.contiguous(), rows, matrix.type_name)
    return y if bias is None else y.add_(bias)


def _refuse_gradients(matrix: Stored, *inputs: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        raise RuntimeError(
            f"{matrix.span.file.path}: {matrix.name} is mapped for inference and has no "
            "gradients; call the model under torch.no_grad()"
        )


class MappedExperts(nn.Module):
    down_proj: Tensor

    def __init__(
        self,
        experts: list[dict[str, Stored]],
        biases: dict[str, Tensor],
        activation: str,
        pager: Pager,
        like: Tensor,
    ) -> None:
        super().__init__()
        self.stored, self.activation, self.pager = experts, activation, pager
        self.spans = [[matrix.span for matrix in expert.values()] for expert in experts]
        in_order = sorted(
            (m for expert in experts for m in expert.values()), key=lambda m: m.span.start
        )
        self.last_in_files = list({matrix.span.file: matrix for matrix in in_order}.values())
        # Only GGUF has these, and there a projection's experts are one tensor of one type.
        self.quantized = all(matrix.kind not in FLOATS for matrix in experts[0].values())
        # Empty: the layer reads its device and dtype here, and `.to` changes them.
        self.register_buffer("down_proj", like.new_empty(0), persistent=False)
        for kind in experts[0]:
            bias = biases[kind].to(like) if kind in biases else None
            self.register_buffer(f"{kind}_bias", bias, persistent=False)
        # The next MoE layer, if its experts are to be guessed; in a list, as it is no submodule.
        self.following: list[Any] = []

    def forward(self, x: Tensor, gates: Tensor, plan: RowPlan, backend: str) -> Tensor:
        _refuse_gradients(self.stored[0]["up"], x, gates)
        bounds = itertools.pairwise(plan.offsets.tolist())  # on a GPU, a host sync
        chosen = {at: slice(start, end) for at, (start, end) in enumerate(bounds) if end > start}
        for matrix in self.last_in_files:
            matrix.span.check_present(matrix.name)
        admitted = self.pager.admit([self.spans[expert] for expert in chosen])
        for layer in self.following:
            self._guess_for(layer, x)

        tokens = plan.assignment_of_row.long() // gates.shape[1]
        row_gates = gates.flatten()[plan.assignment_of_row, None]
        # Zero, or NaN for a token whose gates are NaN.
        out = gates.new_empty(x.shape).copy_(gates.sum(1, keepdim=True) * 0)

        def add(rows: slice | Tensor, project: Callable[[str, Tensor], Tensor]) -> None:
            # On a GPU the rows are one expert's, so their tokens differ and the order cannot vary.
            own = tokens[rows]
            inputs = x.index_select(0, own)
            pre = [
                project(kind, inputs).to(gates.dtype) for kind in self.stored[0] if kind != "down"
            ]
            y = project("down", activate(self.activation, *pre).to(x.dtype))
            out.index_add_(0, own, y.to(gates.dtype).mul_(row_gates[rows]))

        # On a CPU, experts with few rows share three launches, at the end.
        together = self.quantized and backend == "torch" and x.is_cpu and x.dtype != torch.float64
        few: dict[int, int] = {}
        with without_autocast(x.device):
            for (expert, rows), _ in zip(chosen.items(), admitted, strict=True):
                if together and rows.stop - rows.start <= cpu.MATVEC_ROWS:
                    few |= dict.fromkeys(range(rows.start, rows.stop), expert)
                else:
                    add(rows, functools.partial(self._project, expert, backend))
            if few:
                add(
                    tokens.new_tensor(list(few)),
                    functools.partial(self._project_each, [*few.values()]),
                )
        return out.to(x.dtype)

    def _project(self, expert: int, backend: str, kind: str, x: Tensor) -> Tensor:
        matrix, biases = self.stored[expert][kind], self._buffers[f"{kind}_bias"]
        rows = matrix.rows().to(x.device, non_blocking=True)
        return multiply(x, rows, matrix, None if biases is None else biases[expert], backend)

    def _project_each(self, experts: list[int], kind: str, x: Tensor) -> Tensor:
        first, biases = self.stored[0][kind], self._buffers[f"{kind}_bias"]
        starts = [self.stored[expert][kind].span.start for expert in experts]
        y = cpu.multiply_each(x, first.span.file.bytes, starts, first.shape[0], first.kind)
        return y if biases is None else y.add_(biases[experts])

    def _guess_for(self, layer: Any, x: Tensor) -> None:
        """The residual stream changes slowly, so the next router can be asked about this input."""
        x = x.to(layer.gate.weight.device)
        backend, bias = (
            resolve(layer.backend, x),
            getattr(layer.gate, "e_score_correction_bias", None),
        )
        # Not through `__call__`, whose hooks would record these logits as the layer's.
        logits = layer._checked_logits(layer.gate.forward(x), x)
        load = route_logits(logits, None, layer._route_options(), backend, bias).load
        likely = load.nonzero().flatten().tolist()
        self.pager.guess([span for expert in likely for span in layer.experts.spans[expert]])

    def extra_repr(self) -> str:
        kinds = ", ".join(f"{kind}={each.type_name}" for kind, each in self.stored[0].items())
        return f"{len(self.stored)} experts, {kinds}"


class MappedLinear(nn.Module):
    """A shared expert's projection. Every token needs it, so a GPU keeps its copy."""

    bias: Tensor | None

    def __init__(self, matrix: Stored, bias: Tensor | None, pager: Pager, backend: str) -> None:
        super().__init__()
        self.matrix, self.pager, self.backend = matrix, pager, backend
        self.register_buffer("bias", bias, persistent=False)
        self.out_features, self.in_features = matrix.shape
        self._copy: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        _refuse_gradients(self.matrix, x)
        rows = self._copy
        if rows is None or rows.device != x.device:
            self.matrix.span.check_present(self.matrix.name)
            next(self.pager.admit([[self.matrix.span]], count=False))
            rows = self.matrix.rows().to(x.device)
            self._copy = None if x.is_cpu else rows
        x = x.to(autocast_dtype(x.device) or x.dtype)
        with without_autocast(x.device):
            tokens = x.reshape(-1, x.shape[-1])
            y = multiply(tokens, rows, self.matrix, self.bias, resolve(self.backend, x))
        return y.view(*x.shape[:-1], len(rows))

    def extra_repr(self) -> str:
        return f"{self.matrix.type_name} {list(self.matrix.shape)}"
