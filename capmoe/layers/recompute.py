"""Finding the mask of a forward pass again, when a checkpoint recomputes it.

Backward usually runs after the `with` block has ended, and perhaps inside the block of another
micro-batch. Autograd numbers its nodes as it creates them, so the node that asks for a
recomputation tells which block its forward pass ran in.
"""

import math
import threading

import torch
from torch import Tensor

from capmoe import _compat
from capmoe.layers.call import Call
from capmoe.ops.tally import in_backward

# A call that is compiled, or in a reentrant checkpoint, does not say when its backward is over.
REMEMBERED_BLOCKS = 256


class MaskBlock:
    """One `with` block's mask, and the autograd nodes that were created inside it."""

    def __init__(self, mask: Tensor | None) -> None:
        self.mask, self.thread = mask, threading.get_ident()
        self.opened_in_backward = in_backward()
        self.first_node, self.end_node = _compat.next_node_number(), math.inf
        self.waiting = 0  # calls that backward has not run through
        self.kept = False  # for a call of which that cannot be known
        self.needed = not self.opened_in_backward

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
        if self.end_node < math.inf and not (self.waiting or self.kept):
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
        self._forgotten: dict[int, float] = {}  # for each thread, up to which node
        self._lock = threading.Lock()

    def add(self, block: MaskBlock) -> None:
        with self._lock:
            blocks = [each for each in (*self._blocks, block) if each.needed]
            if len(blocks) > REMEMBERED_BLOCKS:
                oldest = min(blocks, key=lambda each: each.end_node)
                if oldest.end_node < math.inf:
                    blocks.remove(oldest)
                    self._forgotten[oldest.thread] = oldest.end_node
            self._blocks = blocks

    def mask_of_running_node(self, thread: int | None) -> Tensor | None:
        """`thread` ran the forward pass. In autograd's own threads that is not known."""
        node = _compat.node_number(_compat.running_node())
        around = [
            block
            for block in self._blocks
            if block.needed
            and block.first_node <= node < block.end_node
            and thread in (None, block.thread)
        ]
        if len({block.thread for block in around}) > 1:
            raise RuntimeError(
                "several threads train this model with padding_mask and checkpoints, and their "
                "masks cannot be told apart in backward: pass the mask to the layer"
            )
        if around:
            return around[-1].mask  # the innermost
        if any(node < end for owner, end in self._forgotten.items() if thread in (None, owner)):
            raise RuntimeError(
                f"over {REMEMBERED_BLOCKS} padding_mask blocks ran between a checkpointed forward "
                "pass and its backward: call backward sooner, or pass the mask to the layer"
            )
        return None
