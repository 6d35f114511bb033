"""A layer's tokens to the ranks that hold their experts, and back: two all-to-alls."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from capmoe._compat import all_reduce, all_to_all, assert_without_sync
from capmoe.core.checks import MAX_ASSIGNMENTS
from capmoe.core.options import RouteOptions
from capmoe.core.records import Routed, Routing, RowPlan
from capmoe.layers.dispatch import Dispatched, Dispatcher
from capmoe.layers.moe import MoE
from capmoe.ops.rows import combine
from capmoe.parallel import messages, packing
from capmoe.parallel.local import local_part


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

    def __init__(self, layer: MoE, mesh: DeviceMesh, dim: int, max_tokens: int | None) -> None:
        self.experts = layer.experts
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
        plan = routed.plan
        check_whole_pools(len(routed.load) // options.pool_size, self.ranks)
        if made is not None and made.pools is not None:
            check_whole_pools(made.pools, self.ranks)
        if self.max_tokens is None:
            rows = self._agreed_rows(tokens, plan)
        else:
            rows = self._fixed_rows(self.max_tokens, len(routed.load), made, options)
        layout = messages.Layout.of(self.ranks, len(plan.offsets) - 1, tokens.shape[1], rows)
        if self.ranks * layout.rows > MAX_ASSIGNMENTS:
            raise ValueError(
                f"a rank can receive at most {MAX_ASSIGNMENTS} rows in one call, "
                f"got {self.ranks} messages of {layout.rows}"
            )
        places = messages.outbound_places(plan, layout)
        headers = messages.make_headers(plan, layout)
        received = all_to_all(packing.pack(tokens, headers, places, backend), (self.mesh, self.dim))

        counts, num_tokens = messages.read_headers(received, layout)
        if self.max_tokens is not None:
            counts = _counts_if_all_fit(counts, self._most(num_tokens), self.max_tokens)
        # The gates stay with the sender, in fp32, so the experts are given ones.
        ones = routed.gates.new_ones(received.shape[0], 1)
        inbound = messages.inbound_plan(counts, layout)
        return Dispatched(received, ones, inbound, self._local, (routed.gates, places))

    def combine(self, outputs: Tensor, sent: Dispatched, backend: str) -> Tensor:
        gates, places = sent.way_back
        return combine(all_to_all(outputs, (self.mesh, self.dim)), gates, places, backend)

    def _fixed_rows(
        self, max_tokens: int, num_experts: int, made: Routing | None, options: RouteOptions
    ) -> int:
        if made is not None:
            (num_tokens, top_k), most = made.slots.shape, options.capacity(max_tokens, num_experts)
            # Too many tokens are refused later, by all ranks together.
            if top_k > options.top_k or (num_tokens <= max_tokens and made.capacity > most):
                raise ValueError(
                    f"with max_tokens, this layer's messages hold {options.top_k} choices and a "
                    f"capacity of {most}, but routing has {top_k} and {made.capacity}"
                )
        return options.message_rows(max_tokens, num_experts, self.local_experts)

    @torch.compiler.disable(reason="the size of the messages depends on routing: set max_tokens")
    def _agreed_rows(self, tokens: Tensor, plan: RowPlan) -> int:
        """The most rows that any rank has for another. This is the one host sync."""
        facts = plan.offsets.new_zeros(3)
        facts[0] = plan.offsets[:: self.local_experts].diff().max()
        facts[1 + tokens.requires_grad] = 1
        dist.all_reduce(facts, dist.ReduceOp.MAX, self.mesh.get_group(self.dim))
        rows, some_need_no_gradient, some_need_one = facts.tolist()
        if some_need_one and some_need_no_gradient:
            raise ValueError(
                "x must require a gradient on all ranks or on none, even where it is empty, or "
                "some would wait in backward for the others"
            )
        return max(rows, 1)

    def _local(self, weight: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self._warn_of_other_copies(weight)
        return local_part(weight, self.mesh, self.replica_dims)

    def _most(self, num_tokens: Tensor) -> Tensor:
        """Replicas must hear of too many tokens too, or they would wait for this one's gradient."""
        most = num_tokens.amax(0, keepdim=True)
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
@torch.library.custom_op("capmoe::counts_if_all_fit", mutates_args=())
def _counts_if_all_fit(counts: Tensor, most_tokens: Tensor, max_tokens: int) -> Tensor:
    """Stops every rank at once. One that raised before it had sent would leave the rest waiting."""
    message = f"an MoE layer takes at most max_tokens = {max_tokens} tokens a call on each rank"
    remedy = "padding included: pass fewer, or give expert_parallel a larger max_tokens"
    if not most_tokens.is_cpu:  # reading the value would be a host sync
        assert_without_sync(most_tokens <= max_tokens, f"{message}, but a rank got more, {remedy}")
    elif (most := int(most_tokens)) > max_tokens:
        raise ValueError(f"{message}, but a rank got {most}, {remedy}")
    return counts.clone(memory_format=torch.contiguous_format)


@_counts_if_all_fit.register_fake
def _(counts: Tensor, most_tokens: Tensor, max_tokens: int) -> Tensor:
    return counts.new_empty(counts.shape)
