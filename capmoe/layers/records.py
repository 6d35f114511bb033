"""What is kept of each call of a layer, for its losses and statistics."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from capmoe import _compat
from capmoe.core.options import Layout
from capmoe.core.records import Routed
from capmoe.core.stats import Stats
from capmoe.layers.recompute import WithBlock

if TYPE_CHECKING:
    from capmoe.layers.inputs import Call

TWO_PASSES = (
    "an MoE layer ran more than once before backward, and aux_loss holds only its latest call: "
    "put the passes inside `with capmoe.collect(model) as step`, and add step.aux_loss"
)
# These are the fields of `Routed` that a collection reads.
_COUNTS = ("relative_load", "experts", "topk_experts", "slots", "load", "totals", "offsets")
_RESULTS = (*_COUNTS, "scores", "mean_probs", "z_loss")


@dataclass
class LossUse:
    """Whether a call's losses were used through `aux_loss`, or in another way."""

    by_aux_loss: bool = False
    otherwise: bool = False


class LossCheck:
    """Raises if one backward pass trains two calls of a layer, and `aux_loss` missed one of them.

    The check must wait for backward. In forward, a call that another has replaced looks just like
    a batch that was abandoned.
    """

    def __init__(self) -> None:
        self._backward, self._seen = -1, set[bool]()

    def note_backward(self, use: LossUse) -> None:
        if self._backward != _compat.backward_number():
            self._backward, self._seen = _compat.backward_number(), set()
        if use.by_aux_loss or not use.otherwise:
            self._seen.add(use.by_aux_loss)
        if len(self._seen) > 1:
            raise RuntimeError(TWO_PASSES)


class CallRecord:
    """One call. It holds the routing op's outputs as they are, so recording launches nothing.

    `anchor` is an output of the call. A hook on its autograd node marks the call as finished.
    """

    hid_a_pending_call = False  # it ran without gradients, after a call that awaited backward
    finished = False  # backward has run through it
    finished_by: int | None = None  # the number of that backward pass, if it is known
    loss_use: LossUse | None = None  # set when the record is watched
    global_load: Tensor | None = None  # the global batch's relative load, once it counts this call
    routed: Routed

    def __init__(
        self,
        routed: Routed | None,
        call: "Call",
        sequence_loss: Tensor | None = None,
        anchor: Tensor | None = None,
    ) -> None:
        options, self.shape, self.training = call.options, call.shape, call.training
        self.min_capacity, self.routed_padding = options.min_capacity, options.routes_padding
        self.pool_size, self.layout = options.pool_size, call.layout
        self.flops_per_row = call.flops_per_row
        self.device_loads = None if call.replicas is None else call.replicas.loads
        self.is_replayable = call.scope.generation is None or call.scope.generation.is_replayable
        self.grad_enabled, self.compiled = torch.is_grad_enabled(), torch.compiler.is_compiling()
        self.dtype, self.sequence_loss = call.dtype, sequence_loss
        self._mask = call.mask if self.routed_padding else None  # needed if padding has slots
        # A reentrant checkpoint runs forward with gradients off, and still trains the call.
        self.reentrant = not (self.compiled or self.grad_enabled) and _compat.in_autograd_function()
        self.is_for_training = self.grad_enabled or self.reentrant
        if routed is not None:
            if routed.gates.requires_grad:  # or compiled code would need gradients for these two
                routed = Routed(routed.scores.detach(), routed.gates.detach(), *routed[2:])
            self.routed, self.anchor = routed, routed.mean_probs if anchor is None else anchor

    @property
    def awaits_backward(self) -> bool:
        return self.anchor.requires_grad

    @property
    def balance_loss(self) -> Tensor:
        if self.global_load is not None:
            return self.routed.mean_probs.dot(self.global_load)
        return self.routed.balance_loss if self.sequence_loss is None else self.sequence_loss

    @property
    def choices(self) -> Tensor:
        """Each token's top-k experts before rerouting, in x's leading shape; -1 for padding."""
        routed = self.routed
        experts = routed.topk_experts if len(routed.topk_experts) else routed.experts
        is_real = routed.scores.any(1) if self._mask is None else self._mask
        return experts.where(is_real[:, None], -1).view(*self.shape, experts.shape[1])

    @property
    def has_slot(self) -> Tensor:
        """[T, k] bool: the real tokens' assignments that got a slot."""
        has_slot = self.routed.slots >= 0
        return has_slot if self._mask is None else has_slot & self._mask[:, None]

    def note_predecessor(self, previous: "CallRecord | None") -> None:
        if previous is not None:
            was_pending = previous.training and previous.awaits_backward
            self.hid_a_pending_call = was_pending or previous.hid_a_pending_call

    def watch(self, check: LossCheck, block: WithBlock | None = None) -> None:
        """Add a hook that runs `check` in backward, and then lets go of the graph and the `block`.

        A record that kept its graph would keep the gradient accumulators of all earlier layers
        alive, tied to this step's stream. That would break the capture of a CUDA graph.
        """
        node = self.anchor.grad_fn
        if block is not None:
            block.add_call(is_tracked=node is not None)
        if node is None or self.loss_use is not None:
            return
        use = self.loss_use = LossUse()
        if self.compiled and _compat.was_freed(node):
            self._finish(None)
            return
        has_losses, reference = self.anchor is self.routed.mean_probs, weakref.ref(self)
        losses = self.routed.mean_probs.output_nr, self.routed.z_loss.output_nr

        def after_backward(_: object, grads: tuple[Tensor | None, ...]) -> None:
            if has_losses:
                use.otherwise |= any(grads[loss] is not None for loss in losses)
                check.note_backward(use)
            if not _compat.backward_keeps_graph():
                if (record := reference()) is not None:
                    record._finish(_compat.backward_number())
                if block is not None:
                    block.finish_call()

        node.register_hook(after_backward)

    def _finish(self, backward: int | None) -> None:
        self.anchor, z_loss = self.routed.mean_probs.detach(), self.routed.z_loss.detach()
        self.routed = self.routed._replace(mean_probs=self.anchor, z_loss=z_loss)
        self.sequence_loss = None if self.sequence_loss is None else self.sequence_loss.detach()
        self.finished, self.finished_by = True, backward

    def results(self) -> dict[str, Tensor]:
        """Every tensor that a collection reads from the record."""
        others = {name: getattr(self, name) for name in ("sequence_loss", "device_loads", "_mask")}
        tensors = {name: getattr(self.routed, name) for name in _RESULTS} | others
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def use_copies(self, copies: list[Tensor]) -> None:
        """Read copies of the `results` from now on. Until backward, the losses keep their graph."""
        pairs = zip(self.results().items(), copies, strict=True)
        new = {name: copy for (name, tensor), copy in pairs if not tensor.requires_grad}
        self.routed = self.routed._replace(**{n: new.pop(n) for n in _RESULTS if n in new})
        vars(self).update(new)

    def stats(self) -> Stats:
        load, slots = self.routed.load, self.routed.slots
        num_experts, top_k = load.shape[0], slots.shape[1]
        real_tokens, tokens, capacity = self.routed.totals.unbind()
        assignments, kept = load.sum(), self.routed.offsets[-1].long()
        served = (slots >= 0).any(1).sum()
        if self.routed_padding:  # the call was dropless, and padding fills some of its slots
            capacity, kept, served = real_tokens.maximum(load.amax()), assignments, tokens
        even_share = (real_tokens * top_k + num_experts - 1) // num_experts
        capacity_at_factor_one = even_share.clamp(min=self.min_capacity).minimum(real_tokens)
        pools = Layout(num_experts, num_experts // self.pool_size, self.layout)
        before = after = pools.sum_by_device(load)
        rerouted, moved = kept - before.minimum(capacity * self.pool_size).sum(), kept.new_zeros(())
        if self.device_loads is not None:
            before, after, _, sent = self.device_loads
            rerouted, moved = moved, sent.sum()
        busiest = (
            torch.stack([before, after]).amax(1).double() * len(after) / after.sum().clamp(min=1)
        )

        # The clones survive a CUDA graph's next replay, which overwrites the routing op's outputs.
        return Stats(
            tokens=tokens.clone(),
            assignments=assignments,
            dropped=assignments - kept,
            rerouted=rerouted,
            dropped_tokens=tokens - served,
            load=load.clone(),
            capacity=capacity.clone(),
            buffer_flops=capacity.double() * num_experts * self.flops_per_row,
            baseline_flops=capacity_at_factor_one.double() * num_experts * self.flops_per_row,
            executed_flops=kept.double() * self.flops_per_row,
            busiest_pool=busiest[0],
            busiest_device=busiest[1],
            moved=moved,
        )


class FastPathRecord(CallRecord):
    """A call that took the fast path. Its routing is built only if someone reads it."""

    anchor = torch.empty(0, device="cpu")

    def __init__(self, route: Callable[[], Routed], call: "Call") -> None:
        super().__init__(None, call)
        self._route = route

    @functools.cached_property
    def routed(self) -> Routed:  # type: ignore[override]
        return self._route()


class Link:
    """A node of a linked list. Compiled code that appended to a list would recompile each time."""

    def __init__(self, record: CallRecord | None, earlier: "Link | None") -> None:
        self.record, self.earlier = record, earlier


class Collector:
    """One layer's calls since the outermost `collect` block opened.

    A CUDA graph writes its outputs to the same memory at every replay. So if the block is outside
    the compiled code, an op copies each compiled call's results out of the graph.
    """

    def __init__(self) -> None:
        self.last = Link(None, None)
        self.copies: list[list[Tensor]] = []
        self._key: Tensor | None = None
        if not torch.compiler.is_compiling():
            # The key is a tensor, so that one compiled graph serves every layer and every block.
            with torch.inference_mode(False):
                self._key = torch.tensor(id(self), device="cpu")
            _collectors[id(self)] = self

    def add(self, record: CallRecord) -> None:
        self.last = Link(record, self.last)

    def copy_results(self, record: CallRecord) -> None:
        if self._key is not None:
            _copy_out(self._key, [tensor.detach() for tensor in record.results().values()])

    def records(self, start: Link | None, end: Link | None, check: LossCheck) -> list[CallRecord]:
        """The calls after `start` and up to `end`, oldest first."""
        records = _between(start, end)
        if not torch.compiler.is_compiling():
            for record in records:
                record.watch(check)
            compiled = (record for record in _between(None, end) if record.compiled)
            for record, results in zip(compiled, self.copies, strict=False):
                record.use_copies(results)
        return records


def _between(start: Link | None, end: Link | None) -> list[CallRecord]:
    records = []
    while end is not None and end is not start and end.record is not None:
        records.append(end.record)
        end = end.earlier
    return records[::-1]


_collectors: weakref.WeakValueDictionary[int, Collector] = weakref.WeakValueDictionary()


# The op claims to change its key so that no compiler removes it. Its tag keeps it out of CUDA
# graphs, which would run its Python only once.
@torch.library.custom_op(
    "capmoe::copy_out", mutates_args=("key",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _copy_out(key: Tensor, tensors: list[Tensor]) -> None:
    if _compat.backward_number() < 0:  # a checkpoint's recomputation is not a new call
        _collectors[int(key)].copies.append([tensor.clone() for tensor in tensors])
