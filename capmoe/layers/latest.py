"""What a layer keeps of its latest forward pass, for `stats` and `aux_loss`."""

import weakref
from typing import Any

import torch
from torch import Tensor

from capmoe.capacity import capacity_of
from capmoe.counts import Stats
from capmoe.options import RouteOptions
from capmoe.records import Routed


class LatestPass:
    """Holds outputs of the routing op as they are, so that recording a pass launches nothing."""

    def __init__(
        self,
        routed: Routed,
        options: RouteOptions,
        flops_per_row: int,
        training: bool,
        previous: "LatestPass | None",
    ) -> None:
        self.balance_loss, self.z_loss = routed.balance_loss, routed.z_loss
        self.slots, self.load, self.totals = routed.slots, routed.load, routed.totals
        self.offsets = routed.offsets
        self.min_capacity, self.flops_per_row = options.min_capacity, flops_per_row
        self.training, self.grad_enabled = training, torch.is_grad_enabled()
        self.compiled = torch.compiler.is_compiling()
        # Unlike no_grad, a reentrant checkpoint's autograd Function turns off forward mode too.
        self.reentrant = not (
            self.compiled or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
        )
        self.displaced_a_gradient = previous is not None and previous.owes_a_gradient()
        # A pass is known to be of an earlier step by these; see `aux_loss`.
        self.summed_for: int | None = None
        self.spent = False
        self.skipped = False
        self.watched = False
        self.watch()

    def owes_a_gradient(self) -> bool:
        """Whether a training loss is waiting to be summed, here or in a pass that this replaced."""
        if not self.grad_enabled:
            return self.displaced_a_gradient
        unused = self.summed_for is None and not self.spent
        return unused and self.training and self.watched

    def _release(self) -> None:
        self.balance_loss, self.z_loss = self.balance_loss.detach(), self.z_loss.detach()
        self.spent = True

    def watch(self) -> None:
        """Let go of the autograd graph when backward frees it.

        Otherwise it would keep the gradient accumulators of all earlier layers alive into the next
        step, tied to this step's stream, which breaks CUDA graph capture.
        """
        if torch.compiler.is_compiling() or self.watched or self.balance_loss.grad_fn is None:
            return
        self.watched = True
        reference = weakref.ref(self)

        def release(*_: object) -> None:
            latest = reference()
            if latest and not torch._C._autograd._get_current_graph_task_keep_graph():
                latest._release()

        node: Any = self.balance_loss.grad_fn
        node.register_hook(release)
        if self.compiled:  # it is watched late, so backward may have been and gone
            try:
                getattr(node, "_raw_saved_tensors", None)
            except RuntimeError:
                self._release()

    def stats(self) -> Stats:
        num_experts, top_k = self.load.shape[0], self.slots.shape[1]
        real_tokens, tokens, limit = self.totals.unbind()
        assignments, kept = self.load.sum(), self.offsets[-1].long()
        baseline = capacity_of(real_tokens, num_experts, top_k, (1, 1), self.min_capacity)

        def flops(rows: Tensor) -> Tensor:
            return rows.to(torch.float64) * self.flops_per_row

        # Copies, because a CUDA graph's next replay overwrites the routing op's outputs.
        return Stats(
            tokens=tokens.clone(),
            assignments=assignments,
            dropped=assignments - kept,
            rerouted=kept - self.load.minimum(limit).sum(),
            dropped_tokens=tokens - (self.slots >= 0).any(1).sum(),
            load=self.load.clone(),
            capacity=limit.clone(),
            buffer_flops=flops(limit * num_experts),
            baseline_flops=flops(baseline * num_experts),
            executed_flops=flops(kept),
        )
