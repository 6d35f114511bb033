"""The all-to-all dispatcher, which takes tokens to the ranks that hold their experts, and back.

Each of P ranks sends each rank a buffer of N rows. A token has one row in the buffer of each rank
that holds any of its kept choices, and one row comes back: the sum over its choices there. The
routing metadata, which is each row's experts and weights, goes first in a small all-to-all.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from capmoe import _compat
from capmoe._compat import all_to_all, waited_for
from capmoe.core.checks import MAX_ASSIGNMENTS
from capmoe.core.options import Layout, RouteOptions
from capmoe.core.records import (
    Choices,
    ExpertWeights,
    ReplicaPlan,
    Routed,
    Routing,
    RowMap,
    RowPlan,
)
from capmoe.layers.dispatch import Compute, Dispatcher, ExpertBatch
from capmoe.layers.dtensor import reduce_gradient
from capmoe.layers.inputs import Call
from capmoe.layers.moe import MoE
from capmoe.ops.routing import route_all
from capmoe.ops.rows import permute, unpermute
from capmoe.parallel.gradients import gradient_divisor
from capmoe.parallel.replicas import borrow, destinations


class BufferSizes(NamedTuple):
    tokens: int  # in the message from one rank to another
    top_k: int
    local_rows: int  # for this rank's own experts
    hosted_rows: int  # for its replicas


def check_whole_pools(pools: int, ranks: int, replicas: int = 0) -> None:
    """If a pool spanned ranks, one rank could be sent all its rows, and no buffer has the room."""
    if replicas and pools != ranks:
        raise ValueError(
            f"replicas even out the ranks, so pools must equal the {ranks} ranks that the experts "
            f"are on, got {pools}"
        )
    if pools % ranks:
        raise ValueError(
            f"each rank must hold whole pools, so pools must be a multiple of the {ranks} ranks "
            f"that the experts are on, got {pools}"
        )


def send_buffer_rows(is_sent: Tensor, rows: int) -> RowMap:
    """Map the P * `rows` rows of the send buffer to (token, rank) pairs, given `is_sent` [P, T].

    Each rank's tokens are in their own order, and the rows after them are unused.
    """
    (ranks, tokens), device = is_sent.shape, is_sent.device
    owners = torch.arange(ranks, device=device)[:, None]
    # The extra first column gives a rank with no tokens something to search.
    sent_so_far = F.pad(is_sent.cumsum(1), (1, 0))
    row_numbers = torch.arange(1, rows + 1, device=device).expand(ranks, rows).contiguous()
    token_of_row = torch.searchsorted(sent_so_far, row_numbers) - 1
    row_of_token = sent_so_far[:, 1:] - 1
    return RowMap(
        (token_of_row * ranks + owners).where(token_of_row < tokens, -1).flatten().int(),
        (owners * rows + row_of_token)
        .where(is_sent & (row_of_token < rows), -1)
        .T.contiguous()
        .int(),
    )


class AllToAllDispatcher(Dispatcher):
    """The dispatcher of a layer whose experts are sharded over `dim` of `mesh`."""

    is_local = False
    # Pickles from earlier releases lack these two.
    experts: nn.Module | None = None
    gradient_divisor: float | None = None

    def __init__(
        self, layer: MoE, mesh: DeviceMesh, dim: int, max_tokens: int | None, divisor: float | None
    ) -> None:
        self.experts, self.gradient_divisor = layer.experts, divisor
        self.mesh, self.dim, self.max_tokens, self.ranks = mesh, dim, max_tokens, mesh.size(dim)
        self.replica_dims = tuple(d for d in range(mesh.ndim) if d != dim and mesh.size(d) > 1)
        self.may_have_other_copies = mesh.size() < dist.get_world_size()

    def check_routing(self, routing: Routing, options: RouteOptions) -> None:
        if routing.pools is not None:
            check_whole_pools(routing.pools, self.ranks)
            if routing.layout is not None:
                raise ValueError("each rank holds consecutive experts, but routing has a layout")
        if self.max_tokens is None:
            return
        if routing.replicas and not options.dropless:
            raise ValueError("with max_tokens, run_experts cannot take a routing that had replicas")
        num_tokens, top_k = routing.slots.shape
        capacity = options.capacity(self.max_tokens, len(routing.load))
        # Too many tokens are refused later, by all ranks together.
        if top_k > options.top_k or (num_tokens <= self.max_tokens and routing.capacity > capacity):
            raise ValueError(
                f"with max_tokens, this layer's messages hold {options.top_k} choices and a "
                f"capacity of {capacity}, but routing has {top_k} and {routing.capacity}"
            )

    def share_counts(self, counts: Tensor) -> tuple[Tensor, int]:
        shared = all_to_all(counts.repeat(self.ranks, 1), (self.mesh, self.dim))
        return waited_for(shared), self.mesh.get_local_rank(self.dim)

    def dispatch(self, tokens: Tensor, routed: Routed, call: Call, experts: Any) -> ExpertBatch:
        options, backend, group = call.options, call.backend, (self.mesh, self.dim)
        home, plan = Layout(len(routed.load), self.ranks), call.replicas
        check_whole_pools(home.num_experts // options.pool_size, self.ranks, options.replicas)
        # Weights travel before the tokens, unless a pre-hook such as FSDP's has yet to provide
        # them. Other hooks must not change this order, since a logger adds them on one rank only.
        has_weights = hasattr(type(experts), "fused") and not _compat.has_pre_hooks(experts)
        starts_early = plan is not None and has_weights
        prepared = self._prepare(call, experts.fused()[0]) if starts_early else None
        # From here on, each rank's replicas count as further experts, numbered after its own.
        layout = Layout(home.num_experts + self.ranks * options.replicas, self.ranks)
        chosen = routed.experts if plan is None else destinations(routed, plan, home)
        chosen = chosen.where(routed.row_of_assignment >= 0, -1)
        ranks = torch.arange(self.ranks, device=chosen.device)[:, None, None]
        counts = (layout.device_of(chosen) == ranks).sum(2)  # [P, T]
        sizes = self._sizes(tokens, counts, chosen.shape[1], call, home)
        row_map = send_buffer_rows(counts > 0, sizes.tokens)
        metadata = self._metadata(chosen, routed.gates, sizes.top_k, row_map, backend)
        metadata = all_to_all(metadata, group)
        received = all_to_all(permute(tokens, row_map, backend, zero_unused=False), group)

        ids, gates, excess = waited_for(metadata).split([sizes.top_k, sizes.top_k, 1], 1)
        ids = layout.index_on(self.mesh.get_local_rank(self.dim), ids.detach().long() - 1)
        if self.max_tokens is not None:
            ids = _check_max_tokens(ids, self._largest(excess.detach().flatten()), self.max_tokens)

        def rows_of(first: int, num_experts: int, max_rows: int) -> RowPlan:
            """An expert outside this range gets no row."""
            choices = Choices(ids - first, torch.ones_like(gates))
            offsets, of_row, of_assignment = route_all(
                choices, num_experts, backend, "position"
            ).plan
            return RowPlan(offsets, of_row[:max_rows], of_assignment)

        local_rows = rows_of(0, home.experts_per_device, sizes.local_rows)

        def run(compute: Compute, weights: ExpertWeights) -> Tensor:
            local, borrowed = prepared or self._prepare(call, weights)
            outputs = compute(local, local_rows)
            if borrowed is None:
                return outputs
            rows = rows_of(home.experts_per_device, options.replicas, sizes.hosted_rows)
            return outputs + compute(borrowed(), rows)

        def combine(outputs: Tensor) -> Tensor:
            """A token whose routing weights are NaN was not sent, and its output is NaN."""
            is_nan = ~routed.gates.detach().sum(1, keepdim=True).isfinite()
            return unpermute(waited_for(all_to_all(outputs, group)), is_nan, row_map, backend)

        gates = gates.contiguous()
        return ExpertBatch(received, gates, local_rows, backend, call.recompute, run, combine)

    def _metadata(
        self, experts: Tensor, gates: Tensor, top_k: int, row_map: RowMap, backend: str
    ) -> Tensor:
        """Each row's experts and weights, and how many tokens this rank has over `max_tokens`.

        The experts' indices are sent plus one, so that the zeros in an unused row name no expert.
        """
        padding = (0, top_k - experts.shape[1])
        columns = [F.pad((experts + 1).to(gates.dtype), padding), F.pad(gates, padding)]
        rows = permute(torch.cat(columns, 1), row_map, backend)
        excess = experts.new_zeros(len(rows), 1) + (experts.shape[0] - (self.max_tokens or 0))
        return torch.cat([rows, excess.to(rows.dtype)], 1)

    def _sizes(
        self, tokens: Tensor, counts: Tensor, top_k: int, call: Call, home: Layout
    ) -> BufferSizes:
        if self.max_tokens is None:
            sizes = self._agree_on_sizes(tokens, counts, top_k, call.replicas)
        else:
            rows, assignments = call.options.max_message_sizes(self.max_tokens, home)
            top_k = call.options.top_k
            # Replicas fill a rank only up to the mean, which is one rank's assignments at most.
            sizes = BufferSizes(rows, top_k, self.ranks * assignments, self.max_tokens * top_k)
        if self.ranks * sizes.tokens * sizes.top_k > MAX_ASSIGNMENTS:
            raise ValueError(
                f"a rank can receive at most {MAX_ASSIGNMENTS} choices in one call, "
                f"got {self.ranks} messages of {sizes.tokens} x {sizes.top_k}"
            )
        return sizes

    @torch.compiler.disable(reason="the size of the messages depends on routing: set max_tokens")
    def _agree_on_sizes(
        self, tokens: Tensor, counts: Tensor, top_k: int, plan: ReplicaPlan | None
    ) -> BufferSizes:
        """All-reduce the most rows, assignments and choices in any message. This is a host sync."""
        sizes = counts.new_zeros(5)
        sizes[0], sizes[1], sizes[2] = (counts > 0).sum(1).max(), counts.sum(1).max(), top_k
        sizes[3 + tokens.requires_grad] = 1
        dist.all_reduce(sizes, dist.ReduceOp.MAX, self.mesh.get_group(self.dim))
        rows, assignments, top_k, some_need_no_gradient, some_need_one = sizes.tolist()
        if some_need_one and some_need_no_gradient:
            raise ValueError(
                "x must require a gradient on all ranks or on none, even where it is empty, or "
                "some would wait in backward for the others"
            )
        total, hosted = self.ranks * assignments, 0
        if plan is not None:
            _, total, hosted, _ = plan.loads[:, self.mesh.get_local_rank(self.dim)].tolist()
        return BufferSizes(max(rows, 1), top_k, max(total - hosted, 1), max(hosted, 1))

    def _largest(self, excess: Tensor) -> Tensor:
        """Copies on other mesh dimensions must learn of an excess too, or they would wait."""
        largest = excess.amax(0, keepdim=True)
        for dim in self.replica_dims:
            largest = _compat.all_reduce(largest, "max", (self.mesh, dim))
        return largest

    def _prepare(
        self, call: Call, weights: ExpertWeights
    ) -> tuple[ExpertWeights, Callable[[], ExpertWeights] | None]:
        """Return this rank's shards and, with replicas, a function that waits for those.

        The shards' gradients are scaled as data parallelism expects.
        """
        if not all(weight is None or isinstance(weight, DTensor) for weight in weights):
            raise TypeError(
                "each of the experts' weights must stay a DTensor after expert_parallel, got a "
                "plain tensor: load a state dict without assign=True, or before sharding"
            )
        if not torch.compiler.is_compiling():
            self._warn_of_other_copies(weights)
        divisor = self._divisor(self.gradient_divisor, call.scope.ranks_per_loss)
        reduction = self.mesh, self.replica_dims, divisor, self._reduce_dtype()
        shards = [w if w is None else reduce_gradient(w.to_local(), *reduction) for w in weights]  # type: ignore[attr-defined]
        local = ExpertWeights(*shards)  # type: ignore[arg-type]
        if call.replicas is None:
            return local, None
        return local, borrow(local, call.replicas, call.dtype, (self.mesh, self.dim), call.backend)

    @_compat.constant_when_compiled
    def _divisor(self, requested: float | None, ranks_per_loss: int) -> float:
        return gradient_divisor(self.experts, self.mesh.size(), requested, ranks_per_loss)

    @_compat.constant_when_compiled
    def _reduce_dtype(self) -> torch.dtype | None:
        return _compat.fsdp_reduce_dtype(self.experts)

    def _warn_of_other_copies(self, weights: ExpertWeights) -> None:
        is_trained = torch.is_grad_enabled() and any(
            w is not None and w.requires_grad for w in weights
        )
        if not (self.may_have_other_copies and is_trained):
            return
        self.may_have_other_copies = False
        if not isinstance(self.experts, FSDPModule):
            warnings.warn(
                f"the experts' gradients are averaged over the mesh's {self.mesh.size()} ranks, of "
                f"{dist.get_world_size()}. If the others train copies of this layer, the copies "
                "will drift apart: give expert_parallel the whole mesh and dim=..., or apply "
                "fully_shard to layer.experts",
                stacklevel=2,
            )


# This op returns a result, so that a compiler can neither remove it nor send the reply before it.
@torch.library.custom_op("capmoe::check_max_tokens", mutates_args=())
def _check_max_tokens(experts: Tensor, excess: Tensor, max_tokens: int) -> Tensor:
    """Raise on every rank if any has too many tokens, so that none is left waiting."""
    message = f"an MoE layer takes at most max_tokens = {max_tokens} tokens a call on each rank"
    remedy = "padding included: pass fewer, or give expert_parallel a larger max_tokens"
    if not excess.is_cpu:  # reading the value would be a host sync
        _compat.assert_without_sync(excess <= 0, f"{message}, but a rank got more, {remedy}")
    elif excess > 0:
        raise ValueError(f"{message}, but a rank got {max_tokens + int(excess)}, {remedy}")
    return experts.clone(memory_format=torch.contiguous_format)


_check_max_tokens.register_fake(lambda experts, *_: experts.new_empty(experts.shape))
