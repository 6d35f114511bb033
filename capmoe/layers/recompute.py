"""Finding a forward pass's mask and forced experts again, when a checkpoint recomputes the pass.

Backward usually runs after the `with` block has ended, and perhaps inside the block of another
micro-batch. Each thread numbers the autograd nodes that it creates. So the number of the node that
asks for a recomputation tells which block the original pass ran in.

A reentrant checkpoint creates new nodes during backward, and on CUDA it does so in a thread with
other numbers. Such a node is looked up among the blocks of the recomputation that created it, and
then as the node that asked for that recomputation.
"""

import math
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch

from capmoe import _compat

if TYPE_CHECKING:
    from capmoe.layers.records import CallRecord

# These are the fields of a scope that a recomputation gets from its original pass.
RESTORED = ("mask", "position_ids", "forced_experts", "allow_drops")
# A call that is compiled, or in a reentrant checkpoint, does not tell when its backward is over. A
# layer keeps this many blocks for such calls.
REMEMBERED_BLOCKS = 256

Supplied = dict[str, Any]  # values of some of the `RESTORED` fields


class WithBlock:
    """What one `with` block supplied to one layer, and the autograd nodes created inside it."""

    def __init__(
        self, changes: Supplied, outer: "WithBlock | None", latest: "CallRecord | None"
    ) -> None:
        self.thread, self.outer = threading.get_ident(), outer
        self.opened_in_backward = _compat.backward_number() >= 0
        self.supplied = changes
        # These fields come from blocks inside a checkpoint, which a recomputation opens again.
        self.from_a_checkpoint = set(changes if _compat.saved_tensors_are_hooked() else ())
        if outer is not None and outer.opened_in_backward == self.opened_in_backward:
            self.supplied = outer.supplied | changes
            self.from_a_checkpoint |= outer.from_a_checkpoint
        self.first_node, self.end_node = _compat.next_node_number(), math.inf
        self.is_needed = not self.opened_in_backward
        self._earlier_call = None if latest is None else weakref.ref(latest)
        self._pending_calls = 0  # calls that backward has yet to run through
        self._has_untracked_call = self._cannot_recompute = False

    def holds(self, node: int) -> bool:
        return self.first_node <= node < self.end_node

    def began_after(self, record: "CallRecord") -> bool:
        return self._earlier_call is not None and self._earlier_call() is record

    def add_call(self, is_tracked: bool) -> None:
        """A tracked call reports the end of its backward pass to `finish_call`."""
        self._pending_calls += is_tracked
        self._has_untracked_call |= not is_tracked
        if self.outer is not None:
            self.outer.add_call(is_tracked)

    def finish_call(self) -> None:
        self._pending_calls -= 1
        self._free_if_unused()
        if self.outer is not None:
            self.outer.finish_call()

    def close(self, compiled_call: "CallRecord | None") -> None:
        self.end_node = _compat.next_node_number()
        built_a_graph = self.end_node > self.first_node and torch.is_grad_enabled()
        has_untracked_call = self._has_untracked_call or compiled_call is not None
        self._has_untracked_call = has_untracked_call and built_a_graph
        self._free_if_unused()
        if compiled_call is not None and self.is_needed:
            in_reentrant_checkpoint = compiled_call.training and not compiled_call.grad_enabled
            supplies_a_tensor = any(map(torch.is_tensor, self.supplied.values()))
            self._cannot_recompute = in_reentrant_checkpoint and supplies_a_tensor

    def _free_if_unused(self) -> None:
        is_in_use = self.end_node == math.inf or self._pending_calls or self._has_untracked_call
        if self.is_needed and not is_in_use:
            self.supplied, self.is_needed = {}, False

    def check_can_recompute(self) -> None:
        """Compiled code in a reentrant checkpoint leaves no node that could restore its scope."""
        if self._cannot_recompute:
            raise RuntimeError(
                "a compiled MoE layer ran with gradients off inside padding_mask, and could not be "
                "recomputed with its mask: checkpoint with use_reentrant=False, or call backward "
                "inside the block"
            )


class Recomputation:
    """Everything that one autograd node runs again."""

    def __init__(self, outer: "Recomputation | None") -> None:
        self.outer = outer  # the recomputation that started this backward pass, if one did
        self.backward = _compat.backward_number()
        self.node = _compat.node_number(_compat.running_node())
        self.blocks: list[tuple[BlockHistory, WithBlock]] = []  # the blocks that it has opened
        self.used_a_block_from_a_checkpoint = False

    @staticmethod
    def running() -> "Recomputation":
        running = _compat.read_note()
        if running is None or running.backward != _compat.backward_number():
            _compat.leave_note(running := Recomputation(running))
        return running


class BlockHistory:
    """A layer's blocks that are open or may yet be recomputed, in the order that they opened."""

    def __init__(self) -> None:
        self.training_threads: set[int] = set()  # threads whose calls backward may recompute
        self._blocks: list[WithBlock] = []
        self._fields: set[str] = set()  # every field that any block has supplied
        self._forgotten = 0.0  # blocks before this node number may have been discarded
        self._lock = threading.Lock()

    def add(self, block: WithBlock) -> None:
        self._fields.update(block.supplied)
        if block.opened_in_backward:
            running = Recomputation.running()
            # An earlier call in this recomputation may wrongly have taken this block's mask.
            if running.used_a_block_from_a_checkpoint:
                raise RuntimeError(
                    "a checkpoint calls an MoE layer and then opens a padding_mask block, so in "
                    "backward the first call's mask cannot be known: pass the mask to the layer, "
                    "or checkpoint the two parts separately"
                )
            running.blocks.append((self, block))
            return
        with self._lock:
            blocks = [kept for kept in (*self._blocks, block) if kept.is_needed]
            if len(blocks) > REMEMBERED_BLOCKS:
                oldest = min(blocks, key=lambda kept: kept.end_node)
                if oldest.end_node < math.inf:
                    blocks.remove(oldest)
                    self._forgotten = max(self._forgotten, oldest.end_node)
            self._blocks = blocks

    def restore(self, innermost: WithBlock | None) -> Supplied:
        """What was supplied to the call that is being recomputed, inside the `innermost` block."""
        supplied = innermost.supplied if innermost and innermost.opened_in_backward else {}
        running = Recomputation.running() if self._fields - supplied.keys() else None
        recomputation = running
        while running and recomputation and self._fields - supplied.keys():
            if (block := self._block_around(recomputation)) is not None:
                used = block.from_a_checkpoint - supplied.keys()
                running.used_a_block_from_a_checkpoint |= bool(used)
                supplied = block.supplied | supplied
            recomputation = recomputation.outer
        return supplied

    def _block_around(self, recomputation: Recomputation) -> WithBlock | None:
        """The innermost block in which the node that asked for the recomputation was created."""
        node, outer = recomputation.node, recomputation.outer
        if outer is not None:
            around = [block for owner, block in outer.blocks if owner is self and block.holds(node)]
            return around[-1] if around else None

        around = [block for block in self._blocks if block.is_needed and block.holds(node)]
        if in_this_thread := [block for block in around if block.thread == threading.get_ident()]:
            return in_this_thread[-1]
        # Backward runs in another thread than forward did, as it does on CUDA.
        if around and len(self.training_threads) > 1:
            raise RuntimeError(
                "several threads train this model with padding_mask and checkpoints, and their "
                "masks cannot be told apart in backward: pass the mask to the layer"
            )
        if around := [block for block in around if self.training_threads <= {block.thread}]:
            return around[-1]
        if node < self._forgotten:
            raise RuntimeError(
                f"over {REMEMBERED_BLOCKS} padding_mask blocks ran between a checkpointed forward "
                "pass and its backward: call backward sooner, or pass the mask to the layer"
            )
        return None
