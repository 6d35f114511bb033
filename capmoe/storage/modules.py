"""Modules that compute with stored weights: routed experts, linear layers and embeddings."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import cast

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from capmoe.core.records import RouteInputs
from capmoe.layers.dispatch import ExpertBatch
from capmoe.layers.moe import MoE
from capmoe.ops.backend import autocast_dtype, resolve, stages, triton_device, without_autocast
from capmoe.ops.routing import route_logits
from capmoe.reference.activations import activate
from capmoe.storage.cpu import products
from capmoe.storage.cpu.experts import WITHOUT_SHARED, FusedExperts, Plan, numpy_plan
from capmoe.storage.cpu.kernels import UNPACKERS
from capmoe.storage.mapping import FLOATS, Expert, Stored
from capmoe.storage.pager import Pager, Pool

ON_TRITON = (Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q5_0, Type.Q8_0)


def has_kernel(kind: Type, backend: str) -> bool:
    return kind in (UNPACKERS if backend == "torch" else ON_TRITON)


def can_fuse(expert: Expert) -> bool:
    return all(has_kernel(matrix.kind, "torch") for matrix in expert.values())


def _multiply(
    x: Tensor, rows: Tensor, matrix: Stored, bias: Tensor | None, backend: str, exact: bool = True
) -> Tensor:
    """Multiply x by the transpose of `matrix`, whose packed `rows` may be on any device."""
    kind = matrix.kind
    if kind not in FLOATS and not has_kernel(kind, backend):
        path = matrix.span.file.path
        warnings.warn(f"{path}: {kind.name} has no kernel here, so it is very slow", stacklevel=1)
        rows = torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), kind))
    rows = rows.to(x.device, non_blocking=x.is_cuda)
    bias = None if bias is None else bias.to(x, non_blocking=x.is_cuda)
    if rows.is_floating_point():
        return F.linear(x, rows.to(x.dtype), bias)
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


def _refuse_gradients(matrix: Stored, *inputs: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        raise RuntimeError(
            f"{matrix.span.file.path}: {matrix.name} is mapped for inference and has no "
            "gradients; call the model under torch.no_grad()"
        )


class MappedExperts(nn.Module):
    """A layer's routed experts. Only `run_fused` computes `shared`, which may be empty."""

    def __init__(
        self,
        routed: list[Expert],
        shared: Expert,
        activation: str,
        pager: Pager,
        like: Tensor,
        exact: bool,
    ) -> None:
        super().__init__()
        self.stored, self.count = [*routed, shared] if shared else routed, len(routed)
        self.activation, self.exact = activation, exact
        self.pool = Pool([list(expert.values()) for expert in self.stored], self.count, pager)
        self.can_fuse = all(map(can_fuse, self.stored))
        # The layer reads its device and dtype from this empty buffer, and `.to` changes them.
        self.down_proj = nn.Buffer(like.new_empty(0), persistent=False)
        self.down_proj_bias = routed[0]["down"].bias  # `attach` asks whether this is None
        # With `predict`, this holds the next MoE layer. The list keeps it from being a submodule.
        self.next_layers: list[MoE] = []

    @functools.cached_property
    def _fused(self) -> FusedExperts:
        return FusedExperts(self.stored, self.activation, self.exact)

    def forward(self, batch: ExpertBatch) -> Tensor:
        x, gates, plan, backend, *_ = batch
        _refuse_gradients(self.stored[0]["up"], x, gates)
        if self.can_fuse and backend == "torch" and x.is_cpu and x.dtype != torch.float64:
            return self.run_fused(x.contiguous(), numpy_plan(gates, plan), WITHOUT_SHARED)
        bounds = itertools.pairwise(plan.offsets.tolist())  # on a GPU, this is a host sync
        chosen = {n: slice(start, end) for n, (start, end) in enumerate(bounds) if end > start}
        admitted = self._admit(list(chosen), x)

        tokens = plan.assignment_of_row.long() // gates.shape[1]
        row_gates = gates.flatten()[plan.assignment_of_row, None]
        # The output starts at zero, or at NaN for a token whose gates are NaN.
        out = gates.new_empty(x.shape).copy_(gates.sum(1, keepdim=True) * 0)
        with without_autocast(x):
            for (expert, rows), _ in zip(chosen.items(), admitted, strict=True):
                inputs, (*ups, down) = x.index_select(0, tokens[rows]), self.stored[expert].values()
                pre = [_multiply(inputs, m.rows(), m, m.bias, backend).to(gates.dtype) for m in ups]
                hidden = activate(self.activation, *pre).to(x.dtype)
                y = _multiply(hidden, down.rows(), down, down.bias, backend)
                # An expert's tokens are distinct, so this is deterministic on a GPU too.
                out.index_add_(0, tokens[rows], y.to(gates.dtype).mul_(row_gates[rows]))
        self.pool.check_files()
        return out.to(x.dtype)

    def run_fused(self, x: Tensor, plan: Plan, shared_gates: products.Floats) -> Tensor:
        """Run all the chosen experts in one pass on a CPU. The arguments are `FusedExperts`'s."""
        offsets = plan[1]
        chosen = np.flatnonzero(offsets[1:] != offsets[:-1]).tolist()
        list(self._admit([*chosen, self.count] if len(shared_gates) else chosen, x))
        y = self._fused(x, plan, shared_gates)
        self.pool.check_files()
        return y

    def _admit(self, chosen: list[int], x: Tensor) -> Iterator[None]:
        admitted = self.pool.admit(chosen)
        for layer in self.next_layers:
            _prefetch_experts(layer, x)
        return admitted


def _prefetch_experts(layer: MoE, x: Tensor) -> None:
    """The residual stream changes slowly, so this layer's input predicts the next's experts."""
    x = x.to(layer.gate.weight.device)
    # This bypasses `__call__`, whose hooks would record these logits as the layer's.
    logits = layer.gate.forward(x).to(torch.promote_types(x.dtype, torch.float32))
    options, backend = layer.routing.resolve(layer.training), resolve(layer.backend, x)
    load = route_logits(logits, RouteInputs(bias=layer.expert_bias.value), options, backend).load
    cast(Pool, layer.experts.pool).prefetch(load.nonzero().flatten().tolist())


def _linear(
    x: Tensor, rows: Tensor, matrix: Stored, bias: Tensor | None, backend: str, exact: bool = True
) -> Tensor:
    """Do `_multiply` as `F.linear` would: for any number of dimensions, and under autocast."""
    _refuse_gradients(matrix, x)
    x = x.to(autocast_dtype(x) or x.dtype)
    with without_autocast(x):
        y = _multiply(x.reshape(-1, x.shape[-1]), rows, matrix, bias, resolve(backend, x), exact)
    return y.view(*x.shape[:-1], rows.shape[0])


class MappedLinear(nn.Module):
    """A shared expert's projection. Every token needs it, so a GPU keeps its copy."""

    def __init__(self, matrix: Stored, pager: Pager, backend: str) -> None:
        super().__init__()
        self.matrix, self.pool, self.backend = matrix, Pool([[matrix]], 0, pager), backend
        self.bias = None if matrix.bias is None else nn.Buffer(matrix.bias, persistent=False)
        self.out_features, self.in_features = matrix.shape
        self._copy: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        rows = self._copy
        if rows is None or rows.device != x.device:
            next(self.pool.admit([0]))
            rows = self.matrix.rows().to(x.device)
            self._copy = None if x.is_cpu else rows
        y = _linear(x, rows, self.matrix, self.bias, self.backend)
        self.pool.check_files()
        return y


class PackedLinear(nn.Module):
    """A dense linear layer whose `rows` are in memory, and stay quantized."""

    def __init__(self, matrix: Stored, rows: Tensor, bias: Tensor | None, exact: bool) -> None:
        super().__init__()
        self.rows = nn.Buffer(rows, persistent=False)
        self.matrix, self.bias, self.exact = matrix, bias, exact
        self.out_features, self.in_features = matrix.shape

    def forward(self, x: Tensor) -> Tensor:
        needs_more = x.requires_grad or self.bias is not None or autocast_dtype(x)
        if x.is_cpu and x.dtype == torch.float32 and not needs_more:  # this is the usual case
            return products.multiply(x, self.rows, self.matrix.kind, self.exact)
        return _linear(x, self.rows, self.matrix, self.bias, "auto", self.exact)


class PackedEmbedding(nn.Module):
    """An embedding whose `rows` are in memory, and stay quantized."""

    def __init__(self, matrix: Stored, rows: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix, self.rows = matrix, nn.Buffer(rows, persistent=False)
        self.like = nn.Buffer(rows.new_empty(0, dtype=dtype), persistent=False)
        self.num_embeddings, self.embedding_dim = matrix.shape

    def forward(self, ids: Tensor) -> Tensor:
        rows = F.embedding(ids, self.rows).cpu().numpy()
        return torch.from_numpy(gguf.dequantize(rows, self.matrix.kind)).to(self.like)
