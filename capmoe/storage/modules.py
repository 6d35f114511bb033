"""The modules that stand in an `MoE` for its routed experts and its shared expert's projections."""

import functools
import itertools
from typing import Any

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capmoe.layers.dispatch import ExpertBatch
from capmoe.ops.backend import autocast_dtype, resolve, stages, triton_device, without_autocast
from capmoe.ops.routing import route_logits
from capmoe.reference.activations import activate
from capmoe.storage.cpu import products
from capmoe.storage.cpu.step import Step
from capmoe.storage.formats.tensors import Stored
from capmoe.storage.formats.types import FLOATS, has_kernel
from capmoe.storage.paging.pager import Pager
from capmoe.storage.paging.pool import Pool

NO_SHARED = np.empty(0, np.float32)


def multiply(
    x: Tensor, rows: Tensor, matrix: Stored, bias: Tensor | None, backend: str, exact: bool = True
) -> Tensor:
    """x times the transpose of `matrix`, whose `rows` are on any device."""
    kind = matrix.kind
    if kind not in FLOATS and not has_kernel(kind, backend):
        rows = torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), kind))
    rows = rows.to(x.device, non_blocking=x.is_cuda)
    if rows.is_floating_point():
        return F.linear(x, rows.to(x.dtype), bias if bias is None else bias.to(x.dtype))
    if x.dtype == torch.float64 or (backend == "torch" and not x.is_cpu):
        raise matrix.refuse(
            f"is {matrix.type_name}, which needs 16- or 32-bit floats on a CPU or on the Triton "
            f"backend, got {x.dtype} on {x.device} with backend={backend!r}"
        )
    if backend == "torch":
        y = products.multiply(x, rows, kind, exact)
    else:
        with triton_device(x):
            y = stages("triton").multiply_quantized(x.contiguous(), rows, matrix.type_name)
    return y if bias is None else y.add_(bias)


def linear(
    x: Tensor, rows: Tensor, matrix: Stored, bias: Tensor | None, backend: str, exact: bool = True
) -> Tensor:
    """`multiply` as `nn.Linear` would do it."""
    _refuse_gradients(matrix, x)
    x = x.to(autocast_dtype(x) or x.dtype)
    with without_autocast(x):
        y = multiply(x.reshape(-1, x.shape[-1]), rows, matrix, bias, resolve(backend, x), exact)
    return y.view(*x.shape[:-1], rows.shape[0])


def _refuse_gradients(matrix: Stored, *inputs: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        raise RuntimeError(
            f"{matrix.span.file.path}: {matrix.name} is mapped for inference and has no "
            "gradients; call the model under torch.no_grad()"
        )


def all_have_cpu_kernels(experts: list[dict[str, Stored]]) -> bool:
    return all(has_kernel(matrix.kind, "torch") for each in experts for matrix in each.values())


def _pool_of(experts: list[dict[str, Stored]], count: int, pager: Pager) -> Pool:
    return Pool([[(each.name, each.span) for each in x.values()] for x in experts], count, pager)


class MappedExperts(nn.Module):
    """`experts` and `biases` have each expert's projections by name.

    After the first `count` may come a shared expert, which only `in_one_pass` computes.
    """

    down_proj: Tensor

    def __init__(
        self,
        experts: list[dict[str, Stored]],
        biases: list[dict[str, Tensor]],
        count: int,
        activation: str,
        pager: Pager,
        like: Tensor,
        exact: bool,
    ) -> None:
        super().__init__()
        self.stored, self.biases, self.count, self.activation = experts, biases, count, activation
        self.exact = exact
        self.pool, self.has_step = _pool_of(experts, count, pager), all_have_cpu_kernels(experts)
        # Empty: the layer reads its device and dtype here, and `.to` changes them.
        self.register_buffer("down_proj", like.new_empty(0), persistent=False)
        for kind in experts[0]:
            own = [each[kind] for each in biases[:count] if kind in each]
            bias = torch.stack(own).to(like) if own else None
            self.register_buffer(f"{kind}_bias", bias, persistent=False)
        # The next MoE layer, if its experts are to be guessed; in a list, as it is no submodule.
        self.following: list[Any] = []

    @functools.cached_property
    def _step(self) -> Step:
        return Step(self.stored, self.biases, self.activation, self.exact)

    def forward(self, batch: ExpertBatch) -> Tensor:
        x, gates, plan, backend, *_ = batch
        _refuse_gradients(self.stored[0]["up"], x, gates)
        offsets = plan.offsets.cpu().numpy()  # on a GPU, a host sync
        if self.has_step and backend == "torch" and x.is_cpu and x.dtype != torch.float64:
            rows = gates.detach().contiguous().numpy(), offsets, plan.assignment_of_row.numpy()
            return self.in_one_pass(x.contiguous(), *rows, NO_SHARED)
        bounds = itertools.pairwise(offsets.tolist())
        chosen = {at: slice(start, end) for at, (start, end) in enumerate(bounds) if end > start}
        admitted = self.pool.admit(list(chosen))
        for layer in self.following:
            _guess_for(layer, x)

        tokens = plan.assignment_of_row.long() // gates.shape[1]
        row_gates = gates.flatten()[plan.assignment_of_row, None]
        # Zero, or NaN for a token whose gates are NaN.
        out = gates.new_empty(x.shape).copy_(gates.sum(1, keepdim=True) * 0)
        with without_autocast(x):
            for (expert, own), _ in zip(chosen.items(), admitted, strict=True):
                *ups, down = (self._projection(expert, kind, backend) for kind in self.stored[0])
                inputs = x.index_select(0, tokens[own])
                pre = [up(inputs).to(gates.dtype) for up in ups]
                y = down(activate(self.activation, *pre).to(x.dtype))
                # One expert's tokens differ, so even on a GPU the order cannot vary.
                out.index_add_(0, tokens[own], y.to(gates.dtype).mul_(row_gates[own]))
        self.pool.check_files()
        return out.to(x.dtype)

    def in_one_pass(
        self, x: Tensor, gates: Any, offsets: Any, assignments: Any, shared: Any
    ) -> Tensor:
        """On a CPU. The arguments are those of `Step`."""
        chosen = np.flatnonzero(offsets[1:] != offsets[:-1]).tolist()
        admitted = self.pool.admit([*chosen, self.count] if len(shared) else chosen)
        for layer in self.following:
            _guess_for(layer, x)
        for _ in admitted:
            pass
        y = self._step(x, gates, offsets, assignments, shared)
        self.pool.check_files()
        return y

    def reorder(self, order: Tensor) -> None:
        """The file cannot change, so this changes which of its experts each number means."""
        places = [*order.tolist(), *range(self.count, len(self.stored))]
        self.stored = [self.stored[at] for at in places]
        self.biases = [self.biases[at] for at in places]
        self.pool = _pool_of(self.stored, self.count, self.pool.pager)
        vars(self).pop("_step", None)

    def _projection(self, expert: int, kind: str, backend: str) -> Any:
        matrix, biases = self.stored[expert][kind], self._buffers[f"{kind}_bias"]
        bias = None if biases is None else biases[expert]
        return lambda x: multiply(x, matrix.rows(), matrix, bias, backend)

    def extra_repr(self) -> str:
        kinds = ", ".join(f"{kind}={each.type_name}" for kind, each in self.stored[0].items())
        return f"{self.count} experts, {kinds}"


def _guess_for(layer: Any, x: Tensor) -> None:
    """The residual stream changes slowly, so the next router can be asked about this input."""
    x = x.to(layer.gate.weight.device)
    # Not through `__call__`, whose hooks would record these logits as the layer's.
    logits = layer.gate.forward(x).to(torch.promote_types(x.dtype, torch.float32))
    options, backend = layer.routing.resolve(layer.training), resolve(layer.backend, x)
    load = route_logits(logits, None, options, backend, layer.expert_bias.value).load
    layer.experts.pool.guess(load.nonzero().flatten().tolist())


class MappedLinear(nn.Module):
    """A shared expert's projection. Every token needs it, so a GPU keeps its copy."""

    bias: Tensor | None

    def __init__(self, matrix: Stored, bias: Tensor | None, pager: Pager, backend: str) -> None:
        super().__init__()
        self.matrix, self.backend = matrix, backend
        self.pool = Pool([[(matrix.name, matrix.span)]], 0, pager)
        self.register_buffer("bias", bias, persistent=False)
        self.out_features, self.in_features = matrix.shape
        self._copy: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        rows = self._copy
        if rows is None or rows.device != x.device:
            next(self.pool.admit([0]))
            rows = self.matrix.rows().to(x.device)
            self._copy = None if x.is_cpu else rows
        y = linear(x, rows, self.matrix, self.bias, self.backend)
        self.pool.check_files()
        return y

    def extra_repr(self) -> str:
        return f"{self.matrix.type_name} {list(self.matrix.shape)}"
