"""What a layer keeps of its latest forward pass, for `stats` and `aux_loss`."""

import weakref

import torch
from torch import Tensor

from capmoe.capacity import capacity_of
from capmoe.counts import Stats
from capmoe.options import RouteOptions
from capmoe.records import Routed


def in_backward() -> bool:
    """A forward pass that runs during backward is a checkpoint's recomputation."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


class LatestPass:
    """Holds outputs of the routing op as they are, so that recording a pass launches nothing."""

    def __init__(
        self, routed: Routed, options: RouteOptions, flops_per_row: int, training: bool
    ) -> None:
        self.balance_loss, self.z_loss = routed.balance_loss, routed.z_loss
        self.slots, self.load, self.totals = routed.slots, routed.load, routed.totals
        self.min_capacity, self.flops_per_row = options.min_capacity, flops_per_row
        self.training, self.grad_enabled = training, torch.is_grad_enabled()
        self.compiled = torch.compiler.is_compiling()
        # A pass is known to be of an earlier step by these; see `aux_loss`.
        self.summed_for: int | None = None
        self.spent = False
        self.skipped = False
        self.watched = False
        self.watch()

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
                latest.balance_loss = latest.balance_loss.detach()
                latest.z_loss = latest.z_loss.detach()
                latest.spent = True

        self.balance_loss.grad_fn.register_hook(release)

    def stats(self) -> Stats:
        num_experts, top_k = self.load.shape[0], self.slots.shape[1]
        real_tokens, tokens, limit = self.totals.unbind()
        assignments, kept = self.load.sum(), self.load.minimum(limit).sum()
        baseline = capacity_of(real_tokens, num_experts, top_k, (1, 1), self.min_capacity)

        def flops(rows: Tensor) -> Tensor:
            return rows.to(torch.float64) * self.flops_per_row

        # Copies, because a CUDA graph's next replay overwrites the routing op's outputs.
        return Stats(
            tokens=tokens.clone(),
            assignments=assignments,
            dropped=assignments - kept,
            dropped_tokens=tokens - (self.slots >= 0).any(1).sum(),
            load=self.load.clone(),
            capacity=limit.clone(),
            buffer_flops=flops(limit * num_experts),
            baseline_flops=flops(baseline * num_experts),
            executed_flops=flops(kept),
        )
