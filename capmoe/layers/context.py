"""What belongs to one call of a layer: its mask, whether it generates, and who collects it.

Each thread has its own `Context` for each layer, and only a `with` block changes it. The layer
holds them, and no global table does: compiled code would be guarded on which layer looked itself
up in a table, and so compile again for each of a model's layers.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from capmoe import _compat
from capmoe.layers.call import Call
from capmoe.layers.recompute import MaskBlock, MaskHistory
from capmoe.ops.tally import in_backward


class Link:
    """Calls as a linked list. Appending to a Python list would recompile for each length."""

    def __init__(self, call: Any, earlier: Any) -> None:
        self.call, self.earlier = call, earlier


class Context:
    def __init__(self) -> None:
        self.mask: Tensor | None = None
        self.block: MaskBlock | None = None  # the innermost that is open, unless it is compiled
        self.generating = False
        self.collected: Link | None = None  # None while nobody collects
        # Shown each call's logits and mask, before the choice bias is read.
        self.probe: Callable[[Tensor, Tensor | None], None] | None = None


class _PerThread(threading.local):
    def __init__(self, for_autograd: Context) -> None:
        # On a GPU, checkpoints are recomputed in autograd's own threads, which open no blocks.
        self.context = for_autograd if _compat.backward_number() >= 0 else Context()


class Calls:
    """All that a layer knows of its calls. A copy of a layer starts with a new one."""

    def __init__(self) -> None:
        self.latest: Call | None = None
        self.history = MaskHistory()
        self.for_autograd = Context()  # has the mask of the block that was opened last
        self.per_thread = _PerThread(self.for_autograd)

    def context(self) -> Context:
        """This thread's."""
        context = self.per_thread.context
        if torch.compiler.is_compiling() or context is not self.for_autograd or in_backward():
            return context
        self.per_thread.context = Context()  # it was a user's thread, which began with a backward
        return self.per_thread.context

    def mask(self) -> Tensor | None:
        """The mask for a call now. A recomputation gets that of its forward pass."""
        context = self.context()
        if in_backward() and not (context.block and context.block.opened_in_backward):
            return self.history.mask_of_running_node()
        return context.mask

    def record(self, call: Call) -> None:
        context = self.context()
        if not torch.compiler.is_compiling():
            call.replace(self.latest)
            if call.grad_enabled or call.reentrant:
                self.history.training_threads.add(threading.get_ident())
            if context.block is not None:
                context.block.keep_for(call)
        _compat.call_with_side_effects(_record, self, context, call)

    def recompute_compiled(self, node: Any) -> None:
        """Compiled code cannot ask autograd for its mask, so its node sets it while it runs."""
        before: list[Tensor | None] = []

        def set_mask(*_: object) -> None:
            before.append(self.context().mask)
            self.context().mask = self.history.mask_of_running_node()

        node.register_prehook(set_mask)
        node.register_hook(lambda *_: setattr(self.context(), "mask", before.pop()))


def _record(calls: Calls, context: Context, call: Call) -> None:
    calls.latest = call
    if context.collected is not None:
        context.collected = Link(call, context.collected)


@contextlib.contextmanager
def _setting(contexts: Sequence[Context], name: str, value: object) -> Iterator[None]:
    before = [getattr(context, name) for context in contexts]
    try:
        for context in contexts:
            setattr(context, name, value)
        yield
    finally:
        for context, earlier in zip(contexts, before, strict=True):
            setattr(context, name, earlier)


def probed(
    layer: Calls, probe: Callable[[Tensor, Tensor | None], None]
) -> contextlib.AbstractContextManager[None]:
    return _setting([layer.context()], "probe", probe)


def generating(layers: Sequence[Calls]) -> contextlib.AbstractContextManager[None]:
    """Calls inside are dropless, unless `eval_capacity_factor` is a number, and train no bias."""
    return _setting([calls.context() for calls in layers], "generating", True)


@contextlib.contextmanager
def masked(layers: Sequence[Calls], mask: Tensor | None) -> Iterator[None]:
    """Calls inside that have no mask of their own get this one, and so do their recomputations."""
    contexts = [calls.context() for calls in layers]
    if torch.compiler.is_compiling():  # the graph carries the mask
        with _setting(contexts, "mask", mask):
            yield
        return

    block, earlier = MaskBlock(mask), [calls.latest for calls in layers]
    # Compiled code that backward recomputes inside the block reads the mask of autograd's threads.
    for_autograd = [] if block.opened_in_backward else [calls.for_autograd for calls in layers]
    try:
        for calls in layers:
            calls.history.add(block)
        for context in for_autograd:
            context.mask = mask
        with _setting(contexts, "mask", mask), _setting(contexts, "block", block):
            yield
    finally:
        compiled = []
        for shared, own in zip(for_autograd, contexts, strict=False):
            shared.mask = own.mask
        for calls, before in zip(layers, earlier, strict=True):
            if (call := calls.latest) is not None and call is not before and call.compiled:
                compiled.append(call)
                if call.witness.grad_fn is not None and not block.opened_in_backward:
                    calls.recompute_compiled(call.witness.grad_fn)
        block.close(keep=bool(compiled))
    for call in compiled:
        block.check_can_recompute(call)
