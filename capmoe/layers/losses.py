"""The balance losses other than the batch's. Each is loads times mean probabilities, as that is."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe._compat import all_reduce
from capmoe.core.options import RouteOptions
from capmoe.core.records import Routed
from capmoe.layers.call import Call


def sequence_loss(
    shape: torch.Size, logits: Tensor, mask: Tensor | None, routed: Routed, options: RouteOptions
) -> Tensor:
    """The mean, over the sequences that have real tokens, of each one's own loss."""
    if len(shape) < 2:
        raise ValueError(
            "balance='sequence' needs x of shape [batch, position, d_model], "
            f"got {len(shape) + 1} dimensions"
        )
    real = torch.ones_like(logits[:, :1], dtype=torch.bool) if mask is None else mask[:, None]
    wishes = routed.wishes if options.reroute else routed.experts
    asked = (logits.gather(1, wishes) > -torch.inf) & real
    picks = torch.zeros_like(logits).scatter(1, wishes, asked.to(logits.dtype))
    logits = logits.where(real, 0.0)
    probs = (F.logsigmoid(logits) if options.sigmoid else logits).softmax(1).where(real, 0.0)
    loads, sums, tokens = (each.unflatten(0, shape).sum(-2) for each in (picks, probs, real))
    losses = (loads * sums).sum(-1, keepdim=True) / tokens.clamp(min=1) ** 2
    return losses.sum() * (logits.shape[1] / options.top_k) / (tokens > 0).sum().clamp(min=1)


class GlobalBatch:
    """The loads of an optimizer step so far, over all the ranks of a group."""

    def __init__(self, sizes: dict[Any, int], device: torch.device, group: Any) -> None:
        """`sizes` has each layer's number of experts. Without a `group` there is one rank."""
        self.layers, self.sizes, self.group = list(sizes), list(sizes.values()), group
        self.loads = torch.zeros(sum(self.sizes), dtype=torch.int64, device=device)
        self.was_stepped = False

    def add(self, calls: Sequence[tuple[Any, Call]]) -> None:
        """Count these calls, in one collective, and give each its layer's loads so far."""
        if self.was_stepped:
            raise RuntimeError(
                "the optimizer has stepped inside this global_batch block, so its loads are of "
                "other weights: open a new block for each step"
            )
        parts = [self.loads.new_zeros(size) for size in self.sizes]
        for layer, call in calls:
            at = self.layers.index(layer)
            parts[at] = parts[at] + call.routed.load.to(self.loads.device)
        new = torch.cat(parts)
        # In place, since a new tensor could be a CUDA graph's output, which its replay overwrites.
        self.loads.add_(new if self.group is None else all_reduce(new, "sum", self.group))
        loads = self.loads.split(self.sizes)
        for layer, call in calls:
            load = loads[self.layers.index(layer)].to(call.routed.mean_probs)
            call.global_load = load * (len(load) / load.sum().clamp(min=1))
