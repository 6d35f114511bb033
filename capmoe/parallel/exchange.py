"""A layer's tokens to the ranks that hold their experts, and back.

A token travels to a rank once, and one row comes back: the sum over its choices there. Its choices
and gates go ahead in a small message of their own, in the gates' dtype.
"""

import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from capmoe._compat import (
    all_reduce,
    all_to_all,
    assert_without_sync,
    constant_when_compiled,
    replaced,
    waited_for,
)
from capmoe.core.checks import MAX_ASSIGNMENTS
from capmoe.core.options import RouteOptions
from capmoe.core.records import Choices, Routed, Routing, RowMap
from capmoe.layers.dispatch import Dispatched, Dispatcher
from capmoe.layers.moe import MoE
from capmoe.ops.choices import route_all
from capmoe.ops.rows import spread
from capmoe.parallel import messages, packing
from capmoe.parallel.local import gradient_divisor, local_part


def check_whole_pools(pools: int, ranks: int) -> None:
    """Otherwise one rank could be sent all of a pool's rows, which no message has room for."""
    if pools % ranks:
        raise ValueError(
            f"each rank must hold whole pools, so pools must be a multiple of the {ranks} ranks "
            f"that the experts are on, got {pools}"
        )


class Exchange(Dispatcher):
    """The dispatcher of a layer whose experts are sharded over `dim` of `mesh`."""

    is_local = False
    experts: nn.Module | None = None

    gradient_divisor: float | None = None

    def __init__(
        self, layer: MoE, mesh: DeviceMesh, dim: int, max_tokens: int | None, divisor: float | None
    ) -> None:
        self.experts, self.gradient_divisor = layer.experts, divisor
        self.mesh, self.dim, self.max_tokens = mesh, dim, max_tokens
        self.ranks = mesh.size(dim)
        self.local_experts = layer.num_experts // self.ranks
        self.replica_dims = tuple(d for d in range(mesh.ndim) if d != dim and mesh.size(d) > 1)
        self.may_have_other_copies = mesh.size() < dist.get_world_size()

    def dispatch(
        self,
        tokens: Tensor,
        routed: Routed,
        made: Routing | None,
        options: RouteOptions,
        backend: str,
    ) -> Dispatched:
        check_whole_pools(len(routed.load) // options.pool_size, self.ranks)
        if made is not None and made.pools is not None:
            check_whole_pools(made.pools, self.ranks)
        experts, group = messages.kept_experts(routed), (self.mesh, self.dim)
        counts = messages.choices_by_rank(experts, self.ranks, self.local_experts)
        if self.max_tokens is None:
            rows, assignments, top_k = self._agreed_sizes(tokens, counts, experts.shape[1])
        else:
            rows, assignments, top_k = self._fixed_sizes(self.max_tokens, made, options)
        if self.ranks * rows * top_k > MAX_ASSIGNMENTS:
            raise ValueError(
                f"a rank can receive at most {MAX_ASSIGNMENTS} choices in one call, "
                f"got {self.ranks} messages of {rows} x {top_k}"
            )
        places = messages.places_of(counts > 0, rows)
        notes = all_to_all(self._notes(experts, routed.gates, top_k, places, backend), group)
        travelling = all_to_all(packing.pack(tokens, places, backend), group)

        ids, gates, excess = waited_for(notes).split([top_k, top_k, 1], 1)
        ids = ids.detach().long() - (1 + self.mesh.get_local_rank(self.dim) * self.local_experts)
        if self.max_tokens is not None:
            ids = _if_all_fit(ids, self._most(excess.detach().flatten()), self.max_tokens)
        # Another rank's experts are out of range here, so they ask for no row.
        inbound = route_all(
            Choices(ids, torch.ones_like(gates)), self.local_experts, backend, "position"
        ).plan
        inbound = replaced(
            inbound, assignment_of_row=inbound.assignment_of_row[: self.ranks * assignments]
        )
        return Dispatched(
            travelling, gates.contiguous(), inbound, self._local, (routed.gates, places)
        )

    def combine(self, outputs: Tensor, sent: Dispatched, backend: str) -> Tensor:
        replies = waited_for(all_to_all(outputs, (self.mesh, self.dim)))
        gates, places = sent.way_back
        return packing.unpack(replies, gates, places, backend)

    def _notes(
        self, experts: Tensor, gates: Tensor, top_k: int, places: RowMap, backend: str
    ) -> Tensor:
        """For each row: its experts plus one, so that a spare row's zeros name none; their gates;
        and how many tokens this rank has over `max_tokens`."""
        spare = (0, top_k - experts.shape[1])
        choices = torch.cat([F.pad((experts + 1).to(gates.dtype), spare), F.pad(gates, spare)], 1)
        notes = spread(choices, places, backend)
        excess = experts.new_zeros(len(notes), 1) + (experts.shape[0] - (self.max_tokens or 0))
        return torch.cat([notes, excess.to(notes.dtype)], 1)

    def _fixed_sizes(
        self, max_tokens: int, made: Routing | None, options: RouteOptions
    ) -> tuple[int, int, int]:
        """The most rows in a message, the most choices in it for its rank, and a row's choices."""
        sizes = max_tokens, self.ranks * self.local_experts, self.local_experts
        if made is None:
            return options.message_rows(*sizes), options.most_pool_rows(*sizes), options.top_k
        (num_tokens, top_k), most = made.slots.shape, options.capacity(*sizes[:2])
        # Too many tokens are refused later, by all ranks together.
        if top_k > options.top_k or (num_tokens <= max_tokens and made.capacity > most):
            raise ValueError(
                f"with max_tokens, this layer's messages hold {options.top_k} choices and a "
                f"capacity of {most}, but routing has {top_k} and {made.capacity}"
            )
        rows = options.message_rows(*sizes)
        return rows, rows * options.top_k, options.top_k  # a token may name an expert twice

    @torch.compiler.disable(reason="the size of the messages depends on routing: set max_tokens")
    def _agreed_sizes(self, tokens: Tensor, counts: Tensor, top_k: int) -> tuple[int, int, int]:
        """The same, as the most that any rank has for another. This is the one host sync."""
        facts = counts.new_zeros(5)
        facts[0], facts[1], facts[2] = (counts > 0).sum(1).max(), counts.sum(1).max(), top_k
        facts[3 + tokens.requires_grad] = 1
        dist.all_reduce(facts, dist.ReduceOp.MAX, self.mesh.get_group(self.dim))
        rows, assignments, top_k, some_need_no_gradient, some_need_one = facts.tolist()
        if some_need_one and some_need_no_gradient:
            raise ValueError(
                "x must require a gradient on all ranks or on none, even where it is empty, or "
                "some would wait in backward for the others"
            )
        return max(rows, 1), max(assignments, 1), top_k

    def _local(self, weight: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self._warn_of_other_copies(weight)
        divisor = self._divisor(self.gradient_divisor, self.sharing)
        return local_part(weight, self.mesh, self.replica_dims, divisor)

    @constant_when_compiled
    def _divisor(self, given: float | None, sharing: int) -> float:
        return gradient_divisor(self.experts, self.mesh.size(), given, sharing)

    def _most(self, excess: Tensor) -> Tensor:
        """Replicas must hear of too many tokens too, or they would wait for this one's gradient."""
        most = excess.amax(0, keepdim=True)
        for dim in self.replica_dims:
            most = all_reduce(most, "max", (self.mesh, dim))
        return most

    def _warn_of_other_copies(self, weight: Tensor) -> None:
        if not (self.may_have_other_copies and weight.requires_grad and torch.is_grad_enabled()):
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


# An op with a result, so that a compiler can neither drop it nor move the reply ahead of it.
@torch.library.custom_op("capmoe::if_all_fit", mutates_args=())
def _if_all_fit(experts: Tensor, excess: Tensor, max_tokens: int) -> Tensor:
    """Stops every rank at once. One that raised before it had sent would leave the rest waiting."""
    message = f"an MoE layer takes at most max_tokens = {max_tokens} tokens a call on each rank"
    remedy = "padding included: pass fewer, or give expert_parallel a larger max_tokens"
    if not excess.is_cpu:  # reading the value would be a host sync
        assert_without_sync(excess <= 0, f"{message}, but a rank got more, {remedy}")
    elif excess > 0:
        raise ValueError(f"{message}, but a rank got {max_tokens + int(excess)}, {remedy}")
    return experts.clone(memory_format=torch.contiguous_format)


@_if_all_fit.register_fake
def _(experts: Tensor, excess: Tensor, max_tokens: int) -> Tensor:
    return experts.new_empty(experts.shape)
