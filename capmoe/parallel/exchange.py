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
from capmoe.core.records import RowPlan
from capmoe.layers.dispatch import Dispatcher
from capmoe.ops.rows import combine
from capmoe.parallel import messages, packing
from capmoe.parallel.local import local_part


class Exchange(Dispatcher):
    """The dispatcher of a layer whose experts are sharded over `dim` of `mesh`."""

    is_local = False

    def __init__(self, num_experts: int, mesh: DeviceMesh, dim: int, max_tokens: int | None):
        self.mesh, self.dim, self.max_tokens = mesh, dim, max_tokens
        self.ranks = mesh.size(dim)
        self.local_experts = num_experts // self.ranks
        self.replica_dims = tuple(d for d in range(mesh.ndim) if d != dim and mesh.size(d) > 1)
        self.may_have_other_copies = mesh.size() < dist.get_world_size()

    def __call__(
        self,
        experts: nn.Module,
        tokens: Tensor,
        gates: Tensor,
        plan: RowPlan,
        options: RouteOptions,
        backend: str,
    ) -> Tensor:
        if not torch.compiler.is_compiling():
            self._warn_of_other_copies(experts)
        if self.max_tokens is None:
            return self._at_an_agreed_size(experts, tokens, gates, plan, backend)
        slots = self.local_experts * self._capacity(self.max_tokens, options)
        rows = min(slots, self.max_tokens * min(options.top_k, self.local_experts))
        return self._at_size(rows, experts, tokens, gates, plan, backend)

    def _capacity(self, num_tokens: int, options: RouteOptions) -> int:
        return options.capacity(num_tokens, self.ranks * self.local_experts)

    def check_fits(self, top_k: int, capacity: int, options: RouteOptions) -> None:
        if self.max_tokens is None:
            return
        most = self._capacity(self.max_tokens, options)
        if top_k > options.top_k or capacity > most:
            raise ValueError(
                f"with max_tokens, this layer's messages hold {options.top_k} choices and a "
                f"capacity of {most}, but routing has {top_k} and {capacity}"
            )

    def check_replacement(self, old: nn.Module, new: nn.Module) -> None:
        if set(new.parameters()) != set(old.parameters()):
            raise ValueError(
                "the experts have been through expert_parallel, so they can take no adapter or "
                f"other weights, got a {type(new).__name__}: put LoRA on other modules"
            )

    @torch.compiler.disable(reason="the size of the messages depends on routing: set max_tokens")
    def _at_an_agreed_size(
        self, experts: nn.Module, tokens: Tensor, gates: Tensor, plan: RowPlan, backend: str
    ) -> Tensor:
        """The size is the most rows that any rank has for another. This is the one host sync."""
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
        return self._at_size(max(rows, 1), experts, tokens, gates, plan, backend)

    def _at_size(
        self,
        rows: int,
        experts: nn.Module,
        tokens: Tensor,
        gates: Tensor,
        plan: RowPlan,
        backend: str,
    ) -> Tensor:
        layout = messages.Layout.of(self.ranks, len(plan.offsets) - 1, tokens.shape[1], rows)
        if self.ranks * layout.rows > MAX_ASSIGNMENTS:
            raise ValueError(
                f"a rank can receive at most {MAX_ASSIGNMENTS} rows in one call, "
                f"got {self.ranks} messages of {layout.rows}"
            )
        places = messages.outbound_places(plan, layout)
        headers = messages.make_headers(plan, layout)
        group = (self.mesh, self.dim)
        received = all_to_all(packing.pack(tokens, headers, places, backend), group)

        counts, num_tokens = messages.read_headers(received, layout)
        if self.max_tokens is not None:
            counts = _counts_if_all_fit(counts, self._most(num_tokens), self.max_tokens)
        # The gates stay with the sender, in fp32, so the experts are given ones.
        ones = gates.new_ones(received.shape[0], 1)
        outputs = experts(
            received, ones, messages.inbound_plan(counts, layout), backend, self._local
        )
        return combine(all_to_all(outputs, group), gates, places, backend)

    def _local(self, weight: Tensor) -> Tensor:
        return local_part(weight, self.mesh, self.replica_dims)

    def _most(self, num_tokens: Tensor) -> Tensor:
        """Replicas must hear of too many tokens too, or they would wait for this one's gradient."""
        most = num_tokens.amax(0, keepdim=True)
        for dim in self.replica_dims:
            most = all_reduce(most, "max", (self.mesh, dim))
        return most

    def _warn_of_other_copies(self, experts: nn.Module) -> None:
        if not (self.may_have_other_copies and experts.training and torch.is_grad_enabled()):
            return
        self.may_have_other_copies = False
        if not isinstance(experts, FSDPModule):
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
