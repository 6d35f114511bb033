"""What belongs to one call of a layer: its mask, whether it generates, and who collects it.

Each thread has its own `Context` for each layer, and only a `with` block changes it. The layer
holds them, and no global table does: compiled code would be guarded on which layer looked itself
up in a table, and so compile again for each of a model's layers.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capmoe import _compat
from capmoe.layers.call import TWO_PASSES, Audit, Call
from capmoe.layers.copies import Copies, copy_out
from capmoe.layers.recompute import MaskBlock, MaskHistory
from capmoe.ops.tally import in_backward


class Link:
    """Calls as a linked list. Appending to a Python list would recompile for each length."""

    def __init__(self, call: Any, earlier: Any) -> None:
        self.call, self.earlier = call, earlier


class Replayed(NamedTuple):
    """Stands where a mask does, so that a recomputation finds its choices as it finds its mask."""

    mask: Tensor | None
    choices: Tensor


Supplied = Tensor | Replayed | None
BEAMS = "beams"


class Context:
    def __init__(self) -> None:
        self.mask: Supplied = None
        self.block: MaskBlock | None = None  # the innermost that is open, unless it is compiled
        self.generating: bool | str = False  # or BEAMS
        self.collected: Link | None = None  # None while nobody collects
        self.copies: Copies | None = None  # for a `collect` block outside the compiled code


class _PerThread(threading.local):
    def __init__(self, for_autograd: Context) -> None:
        # On a GPU, checkpoints are recomputed in autograd's own threads, which open no blocks.
        self.context = for_autograd if _compat.backward_number() >= 0 else Context()


class Calls:
    """All that a layer knows of its calls. A copy of a layer starts with a new one."""

    def __init__(self) -> None:
        self.latest: Call | None = None
        # Compiled code cannot watch its calls, so it leaves the last two for `aux_loss` to watch.
        self.unread: Call | None = None
        self.passed_over: Call | None = None
        self.audit = Audit()
        self.warned_of_tiny_buffers = False
        self.has_replayed = self.may_drop_replayed = False
        self.global_batch: Any = None  # while a `global_batch` block is open
        self.uses: dict[Any, int] = {}  # how often each group of ranks has summed its values
        self.history = MaskHistory()
        self.for_autograd = Context()  # has the mask of the block that was opened last
        self.per_thread = _PerThread(self.for_autograd)

    def context(self) -> Context:
        """This thread's."""
        context = self.per_thread.context
        if torch.compiler.is_compiling() or context is not self.for_autograd or in_backward():
            return context
        self.per_thread.context = Context()  # a user's thread whose first work was a backward
        return self.per_thread.context

    def supplied(self, only_looking: bool = False) -> Supplied:
        """For a call now. A recomputation gets that of its forward pass."""
        context = self.context()
        if in_backward() and not (context.block and context.block.opened_in_backward):
            return self.history.mask_of_running_node(only_looking)
        return context.mask

    def mask(self) -> Tensor | None:
        supplied = self.supplied()
        return supplied.mask if isinstance(supplied, Replayed) else supplied

    def choices(self, only_looking: bool = False) -> Tensor | None:
        supplied = self.supplied(only_looking) if self.has_replayed else None
        return supplied.choices if isinstance(supplied, Replayed) else None

    def record(self, call: Call) -> None:
        context = self.context()
        call.among_beams = context.generating == BEAMS
        if call.compiled:
            if context.copies is not None:
                copy_out(context.copies.key, call.results())
            _compat.call_with_side_effects(_record_compiled, self, context, call)
            return
        call.watch(self.audit)
        if not call.grad_enabled:
            call.replace(self.watched_latest())
        if call.is_for_training:
            self.history.training_threads.add(threading.get_ident())
        if context.block is not None:
            context.block.keep_for(call)
        _record(self, context, call)

    def watched_latest(self) -> Call | None:
        if not torch.compiler.is_compiling():
            for call in (self.passed_over, self.unread):
                if call is not None:
                    call.watch(self.audit)
            self.passed_over = self.unread = None
        return self.latest

    def note_counted(self, call: Call) -> None:
        """`aux_loss` has taken this call's losses, and those of no earlier one."""
        if torch.compiler.is_compiling():
            _compat.refuse_if_made_in_this_trace(self.passed_over, TWO_PASSES)
            self.passed_over = self.unread = None
        elif call.counting is not None:
            call.counting.by_aux_loss = True

    def recompute_compiled(self, node: Any) -> None:
        """Compiled code cannot ask autograd for its mask, so its node sets it while it runs."""
        # Each of several nested blocks asks, and a second pair of hooks would undo the first's.
        if id(self) in (served := node.metadata.setdefault("capmoe", set())):
            return
        served.add(id(self))
        before: list[Supplied] = []

        def set_mask(*_: object) -> None:
            before.append(self.context().mask)
            self.context().mask = self.history.mask_of_running_node()

        node.register_prehook(set_mask)
        node.register_hook(lambda *_: setattr(self.context(), "mask", before.pop()))


def _record(calls: Calls, context: Context, call: Call) -> None:
    calls.latest = call
    if context.collected is not None:
        context.collected = Link(call, context.collected)


def _record_compiled(calls: Calls, context: Context, call: Call) -> None:
    _record(calls, context, call)
    if call.grad_enabled:
        calls.passed_over, calls.unread = calls.unread, call


def _setting(
    contexts: Sequence[Context], name: str, value: object
) -> contextlib.AbstractContextManager[None]:
    return _setting_each(contexts, name, [value] * len(contexts))


@contextlib.contextmanager
def _setting_each(
    contexts: Sequence[Context], name: str, values: Sequence[object]
) -> Iterator[None]:
    before = [getattr(context, name) for context in contexts]
    try:
        for context, value in zip(contexts, values, strict=True):
            setattr(context, name, value)
        yield
    finally:
        for context, earlier in zip(contexts, before, strict=True):
            setattr(context, name, earlier)


def generating(
    layers: Sequence[Calls], beams: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Calls inside are dropless, unless `eval_capacity_factor` is a number, and train no bias."""
    return _setting([calls.context() for calls in layers], "generating", BEAMS if beams else True)


@contextlib.contextmanager
def masked(layers: Sequence[Calls], mask: Tensor | None) -> Iterator[None]:
    """Calls inside that have no mask of their own get this one, and so do their recomputations."""
    choices = [calls.choices(only_looking=True) for calls in layers]
    if all(each is None for each in choices):
        with _supplying(layers, mask):
            yield
    else:
        with _supplying_each(layers, [mask if x is None else Replayed(mask, x) for x in choices]):
            yield


def replaying(
    layers: Sequence[Calls], choices: Sequence[Tensor], may_drop: bool
) -> contextlib.AbstractContextManager[None]:
    """Calls inside take these experts, and so do their recomputations."""
    for calls in layers:
        calls.has_replayed, calls.may_drop_replayed = True, may_drop
    pairs = zip(layers, choices, strict=True)
    return _supplying_each(layers, [Replayed(calls.mask(), own) for calls, own in pairs])


@contextlib.contextmanager
def _supplying_each(layers: Sequence[Calls], supplied: Sequence[Supplied]) -> Iterator[None]:
    if torch.compiler.is_compiling():  # which cannot follow an ExitStack
        with _setting_each([calls.context() for calls in layers], "mask", supplied):
            yield
        return
    with contextlib.ExitStack() as blocks:
        for calls, own in zip(layers, supplied, strict=True):
            blocks.enter_context(_supplying([calls], own))
        yield


@contextlib.contextmanager
def _supplying(layers: Sequence[Calls], mask: Supplied) -> Iterator[None]:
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
