"""The masks that `padding_mask` supplies to a layer, in forward and again in recomputation.

Backward usually runs after the `with` block has ended, and perhaps inside the block of another
micro-batch. Autograd numbers its nodes as it creates them, so the node that asks for a
recomputation tells which block its forward pass ran in.
"""

import math
import threading
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from capmoe.layers.latest import LatestPass
from capmoe.ops.tally import in_backward

# Reentrant checkpointing builds no graph that could own a mask, so a fixed number is remembered.
REMEMBERED_BLOCKS = 256
_CHANGING = threading.RLock()


@dataclass(eq=False)
class Block:
    """One `with padding_mask(...)` block, and the autograd nodes that were created inside it."""

    mask: Tensor | None
    first_node: int = 0
    end_node: float = math.inf
    opened_in_backward: bool = False
    thread: int | None = None

    @staticmethod
    def open(mask: Tensor | None) -> "Block":
        if torch.compiler.is_compiling():  # a compiled region carries the mask in its graph
            return Block(mask)
        first_node, thread = torch.autograd._get_sequence_nr(), threading.get_ident()
        return Block(mask, first_node, opened_in_backward=in_backward(), thread=thread)

    def check_can_recompute(self, latest: LatestPass) -> None:
        """Compiled code in a reentrant checkpoint leaves no node that could bring its mask back."""
        graph_was_built = self.first_node < self.end_node < math.inf and torch.is_grad_enabled()
        hidden = latest.compiled and latest.training and not latest.grad_enabled
        if self.mask is not None and graph_was_built and hidden:
            raise RuntimeError(
                "a compiled MoE layer ran with gradients off inside padding_mask, and could not be "
                "recomputed with its mask: checkpoint with use_reentrant=False, or call backward "
                "inside the block"
            )


class MaskSupply:
    def __init__(self) -> None:
        self.mask: Tensor | None = None  # the innermost open block's: all that compiled code reads
        self.open: tuple[Block, ...] = ()
        self.closed: deque[Block] = deque()
        self.forgotten_before: float = 0

    def enter(self, block: Block) -> None:
        if torch.compiler.is_compiling():
            self.open, self.mask = (*self.open, block), block.mask
            return
        with _CHANGING:
            self.open, self.mask = (*self.open, block), block.mask

    def own_block(self) -> Block | None:
        """The innermost that this thread has open: threads may share a model."""
        if torch.compiler.is_compiling():
            return self.open[-1] if self.open else None
        mine = (None, threading.get_ident())
        return next((block for block in reversed(self.open) if block.thread in mine), None)

    def exit(self, latest: LatestPass | None) -> None:
        if torch.compiler.is_compiling():
            self.open = self.open[:-1]
            self._restore()
            return
        with _CHANGING:
            block = self.own_block() or self.open[-1]
            self.open = tuple(other for other in self.open if other is not block)
            self._restore()
        if block.opened_in_backward:
            return
        block.end_node = torch.autograd._get_sequence_nr()
        if block.end_node > block.first_node and torch.is_grad_enabled():
            self.closed.append(block)
            if len(self.closed) > REMEMBERED_BLOCKS:
                self.forgotten_before = self.closed.popleft().end_node
        node = latest.balance_loss.grad_fn if latest and latest.compiled else None
        if node is not None and block.first_node <= node._sequence_nr() < block.end_node:
            # Compiled code cannot ask autograd, so its node sets the mask while it recomputes.
            node.register_prehook(lambda *_: setattr(self, "mask", self._as_in_forward()))
            node.register_hook(self._restore)

    def _restore(self, *_: object) -> None:
        self.mask = self.open[-1].mask if self.open else None

    def current(self) -> Tensor | None:
        if in_backward() and not (self.open and self.open[-1].opened_in_backward):
            return self._as_in_forward()
        if torch.compiler.is_compiling():
            return self.mask
        block = self.own_block()
        return None if block is None else block.mask

    def _as_in_forward(self) -> Tensor | None:
        node = torch._C._current_autograd_node()._sequence_nr()
        # Of nested blocks, the innermost comes first.
        for block in (*self.closed, *reversed(self.open)):
            if block.first_node <= node < block.end_node:
                return block.mask
        if node < self.forgotten_before:
            raise RuntimeError(
                f"over {REMEMBERED_BLOCKS} padding_mask blocks ran between a checkpointed forward "
                "pass and its backward: call backward sooner, or pass the mask to the layer"
            )
        return None
