"""Finding the mask of a forward pass again, when a checkpoint recomputes it.

Backward usually runs after the `with` block has ended, and perhaps inside the block of another
micro-batch. Each thread numbers the autograd nodes that it creates, so the node that asks for a
recomputation tells which block its forward pass ran in.

A reentrant checkpoint creates new nodes during backward, on CUDA in a thread with other numbers.
Such a node is looked up among the blocks of the recomputation that created it, and otherwise gets
the mask of the node that asked for that recomputation.
"""

import math
import threading
from typing import Any

import torch

from capmoe import _compat
from capmoe.layers.call import Call
from capmoe.ops.tally import in_backward

# A call that is compiled, or in a reentrant checkpoint, does not say when its backward is over.
REMEMBERED_BLOCKS = 256


class Recomputation:
    """All that one autograd node runs again."""

    def __init__(self, outer: "Recomputation | None") -> None:
        self.outer = outer  # the one that started this backward pass, if any did
        self.backward = _compat.backward_number()
        self.node = _compat.node_number(_compat.running_node())
        self.blocks: list[tuple[MaskHistory, MaskBlock]] = []  # those that it has opened
        self.used_a_block_from_a_checkpoint = False

    @staticmethod
    def running() -> "Recomputation":
        found = _compat.read_note()
        if found is None or found.backward != _compat.backward_number():
            _compat.leave_note(found := Recomputation(found))
        return found

    def open(self, history: "MaskHistory", block: "MaskBlock") -> None:
        # The block that was used may be this very one, which those earlier calls were outside of.
        if self.used_a_block_from_a_checkpoint:
            raise RuntimeError(
                "a checkpoint calls an MoE layer and then opens a padding_mask block, so in "
                "backward the first call's mask cannot be known: pass the mask to the layer, or "
                "checkpoint the two parts separately"
            )
        self.blocks.append((history, block))


class MaskBlock:
    """One `with` block's mask, and the autograd nodes that were created inside it."""

    def __init__(self, mask: Any) -> None:
        self.mask, self.thread = mask, threading.get_ident()
        self.opened_in_backward = in_backward()
        self.opened_in_a_checkpoint = _compat.saved_tensors_are_hooked()
        self.first_node, self.end_node = _compat.next_node_number(), math.inf
        self.waiting = 0  # calls that backward has not run through
        self.kept = False  # for a call of which that cannot be known
        self.needed = not self.opened_in_backward

    def holds(self, node: int) -> bool:
        return self.first_node <= node < self.end_node

    def keep_for(self, call: Call) -> None:
        if call.awaits_backward:
            self.waiting += 1
            call.when_finished(self._one_finished)
        else:
            self.kept = True

    def _one_finished(self) -> None:
        self.waiting -= 1
        self._free_if_unused()

    def close(self, keep: bool) -> None:
        self.end_node = _compat.next_node_number()
        self.built_a_graph = self.end_node > self.first_node and torch.is_grad_enabled()
        self.kept = (self.kept or keep) and self.built_a_graph
        self._free_if_unused()

    def _free_if_unused(self) -> None:
        if self.needed and self.end_node < math.inf and not (self.waiting or self.kept):
            self.mask, self.needed = None, False

    def check_can_recompute(self, compiled: Call) -> None:
        """Compiled code in a reentrant checkpoint leaves no node that could bring its mask back."""
        if (
            self.needed
            and self.mask is not None
            and compiled.training
            and not compiled.grad_enabled
        ):
            raise RuntimeError(
                "a compiled MoE layer ran with gradients off inside padding_mask, and could not be "
                "recomputed with its mask: checkpoint with use_reentrant=False, or call backward "
                "inside the block"
            )


class MaskHistory:
    """A layer's blocks that are open or may yet be recomputed, in the order that they opened."""

    def __init__(self) -> None:
        self._blocks: list[MaskBlock] = []
        self._forgotten = 0.0  # blocks before this node may have been discarded
        self._lock = threading.Lock()
        self.training_threads: set[int] = set()  # those whose calls backward may recompute

    def add(self, block: MaskBlock) -> None:
        if block.opened_in_backward:
            Recomputation.running().open(self, block)
            return
        with self._lock:
            blocks = [each for each in (*self._blocks, block) if each.needed]
            if len(blocks) > REMEMBERED_BLOCKS:
                oldest = min(blocks, key=lambda each: each.end_node)
                if oldest.end_node < math.inf:
                    blocks.remove(oldest)
                    self._forgotten = max(self._forgotten, oldest.end_node)
            self._blocks = blocks

    def mask_of_running_node(self, only_looking: bool = False) -> Any:
        """A block that only looks, to pass on its choices, may find itself: they are the same."""
        running = Recomputation.running()
        block = self._block_of(running)
        if block is None:
            return None
        running.used_a_block_from_a_checkpoint |= block.opened_in_a_checkpoint and not only_looking
        return block.mask

    def _block_of(self, recomputation: Recomputation) -> MaskBlock | None:
        """The innermost block around the node that asks."""
        node, outer = recomputation.node, recomputation.outer
        if outer is not None:
            around = [block for owner, block in outer.blocks if owner is self and block.holds(node)]
            return around[-1] if around else self._block_of(outer)

        around = [block for block in self._blocks if block.needed and block.holds(node)]
        if own := [block for block in around if block.thread == threading.get_ident()]:
            return own[-1]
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
