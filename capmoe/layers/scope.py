"""The scope of a call: everything that the `with` blocks around it supply.

Each layer holds a current `Scope` for each thread, and only `scoped` changes it. A global table
would not do. torch.compile would guard on the layer's key in the table, and so would
compile again for each of a model's layers.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from capmoe import _compat
from capmoe.layers.recompute import RESTORED, BlockHistory, WithBlock
from capmoe.layers.records import TWO_PASSES, CallRecord, Collector, LossCheck

if TYPE_CHECKING:
    from capmoe.layers.losses import GlobalBatch
    from capmoe.layers.moe import MoE


@dataclass
class Generation:
    """What is known so far about one call of a model's `generate`."""

    is_replayable: bool = True  # whether its passes run just the tokens that it returns, once each
    steps_since_end: Tensor | None = None  # [batch]: how many of a row's last tokens are padding


class Scope(NamedTuple):
    # A checkpoint's recomputation gets these four from its original forward pass.
    mask: Tensor | None = None
    position_ids: Tensor | None = None  # these show where packed documents start
    forced_experts: Tensor | None = None  # from `replay`
    allow_drops: bool = False  # whether a capacity may drop forced experts

    generating: bool = False
    generation: Generation | None = None
    collector: Collector | None = None
    global_batch: "GlobalBatch | None" = None
    ranks_per_loss: int = 1  # above 1 if the input is a DTensor, whose ranks share one loss


_NOTHING_RESTORED = {name: Scope._field_defaults[name] for name in RESTORED}


class _Current:
    """One thread's scope, and the innermost open block that recomputation may need."""

    def __init__(self) -> None:
        self.scope = Scope()
        self.block: WithBlock | None = None


class _PerThread(threading.local):
    def __init__(self, for_autograd: _Current) -> None:
        # On a GPU, autograd's own threads recompute checkpoints. They all share one scope.
        self.current = for_autograd if _compat.backward_number() >= 0 else _Current()


class LayerState:
    """A layer's scopes and its latest call. A copy of a layer starts with a new state."""

    def __init__(self) -> None:
        self.latest: CallRecord | None = None
        self.has_warned_of_tiny_capacity = False
        self.rank_checks: dict[object, int] = {}  # `check_same_layers` calls, by process group
        # Compiled code cannot hook its own autograd nodes. It leaves its last two calls here, and
        # whoever reads them next adds the hooks.
        self._unwatched: CallRecord | None = None
        self._earlier_unwatched: CallRecord | None = None
        self.loss_check = LossCheck()
        self._history = BlockHistory()
        self._for_autograd = _Current()
        self._threads = _PerThread(self._for_autograd)

    def scope(self) -> Scope:
        """The scope of a call that starts now. A recomputation gets that of its forward pass."""
        current = self._threads.current
        if torch.compiler.is_compiling():
            return current.scope
        if _compat.backward_number() >= 0:
            return current.scope._replace(
                **_NOTHING_RESTORED | self._history.restore(current.block)
            )
        return Scope() if current is self._for_autograd else current.scope

    def record(self, record: CallRecord, scope: Scope) -> None:
        """Keep a finished call, unless it is a checkpoint's recomputation."""
        if record.compiled:
            if scope.collector is not None:
                scope.collector.copy_results(record)
            _compat.call_with_side_effects(self._record_compiled, record, scope)
        elif _compat.backward_number() < 0:
            if not record.grad_enabled:
                record.note_predecessor(self.watched_latest())
            if record.is_for_training:
                self._history.training_threads.add(threading.get_ident())
            record.watch(self.loss_check, self._threads.current.block)
            self.latest = record
            if scope.collector is not None:
                scope.collector.add(record)

    def _record_compiled(self, record: CallRecord, scope: Scope) -> None:
        self.latest = record
        if scope.collector is not None:
            scope.collector.add(record)
        if record.grad_enabled:
            self._earlier_unwatched, self._unwatched = self._unwatched, record

    def watched_latest(self) -> CallRecord | None:
        """The latest call, after adding any hooks that compiled code could not add."""
        if not torch.compiler.is_compiling():
            for record in (self._earlier_unwatched, self._unwatched):
                if record is not None:
                    record.watch(self.loss_check)
            self._earlier_unwatched = self._unwatched = None
        return self.latest

    def note_taken_by_aux_loss(self, record: CallRecord) -> None:
        """Note that `aux_loss` has taken this call's losses, and those of no earlier call."""
        if torch.compiler.is_compiling():
            _compat.refuse_if_made_in_this_trace(self._earlier_unwatched, TWO_PASSES)
            self._earlier_unwatched = self._unwatched = None
        elif record.loss_use is not None:
            record.loss_use.by_aux_loss = True

    def _open(self, changes: Mapping[str, object]) -> tuple[_Current, Scope, WithBlock | None]:
        """Apply the changes. Returns what `_close` needs, including any block that was opened."""
        current, block = self._threads.current, None
        if not torch.compiler.is_compiling():  # a compiled graph carries its own scope to backward
            if current is self._for_autograd and _compat.backward_number() < 0:
                # This is a user's thread, whose first use of the layer was in a backward pass.
                current = self._threads.current = _Current()
            if restored := {name: changes[name] for name in RESTORED if name in changes}:
                block = WithBlock(restored, current.block, self.latest)
                self._history.add(block)
                current.block = block
        outer = current.scope
        current.scope = _compat.replaced(outer, **changes)
        if block is not None and not block.opened_in_backward:
            # Compiled code that backward recomputes inside the block reads autograd's scope.
            self._for_autograd.scope = Scope(**block.supplied)
        return current, outer, block

    def _close(self, current: _Current, outer: Scope, block: WithBlock | None) -> None:
        current.scope = outer
        if block is None:
            return
        current.block = block.outer
        latest = self.latest
        is_compiled = latest is not None and latest.compiled and not block.began_after(latest)
        if not block.opened_in_backward:
            self._for_autograd.scope = Scope(**block.outer.supplied) if block.outer else Scope()
            if latest is not None and is_compiled and latest.anchor.grad_fn is not None:
                self._restore_scope_while_running(latest.anchor.grad_fn)
        block.close(latest if is_compiled else None)

    def _restore_scope_while_running(self, node: torch.autograd.graph.Node) -> None:
        """Compiled code cannot search the history, so hooks on its node set the scope for it."""
        # Nested blocks all come here, and a second pair of hooks would undo the first pair.
        if id(self) in (hooked := node.metadata.setdefault("capmoe", set())):  # type: ignore[attr-defined]
            return
        hooked.add(id(self))
        outer: list[Scope] = []

        def before(*_: object) -> None:
            outer.append(self._threads.current.scope)
            restored = _NOTHING_RESTORED | self._history.restore(None)
            self._threads.current.scope = outer[-1]._replace(**restored)

        node.register_prehook(before)
        node.register_hook(lambda *_: setattr(self._threads.current, "scope", outer.pop()))


@contextlib.contextmanager
def scoped(layers: Iterable["MoE"], **changes: object) -> Iterator[None]:
    """Change fields of these layers' scopes for the block. A list has a value for each layer."""
    opened = []
    try:
        for index, layer in enumerate(layers):
            layer_changes = {k: v[index] if isinstance(v, list) else v for k, v in changes.items()}
            opened.append((layer.state, layer.state._open(layer_changes)))
        yield
    finally:
        for state, (current, outer, block) in opened[::-1]:
            state._close(current, outer, block)
    for _, (_, _, block) in opened:
        if block is not None:
            block.check_can_recompute()
