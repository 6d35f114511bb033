"""Routing statistics as raw counts, so that they add up across layers, batches and ranks."""

from dataclasses import dataclass, field, fields

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe import migrations


@dataclass(frozen=True, kw_only=True, eq=False)
class Stats:
    """Detached tensors on the layer's device. Add them with `+` or `sum`; rates are ratios of sums.

    Padding, and tokens whose logits are NaN or infinite, count in none of the first six.
    """

    tokens: Tensor
    assignments: Tensor
    dropped: Tensor
    """Assignments that found no slot."""
    rerouted: Tensor
    """Assignments that found a slot with another expert than they first asked for."""
    dropped_tokens: Tensor
    """Tokens that reached no expert."""
    load: Tensor
    """[E]: the assignments asked of each expert, before rerouting and dropping."""
    capacity: Tensor
    """The slots that each expert offered to the real tokens."""
    buffer_flops: Tensor
    """The experts' forward FLOPs over full buffers. FLOPs are float64, since int64 overflows."""
    baseline_flops: Tensor
    """The same at capacity factor 1.0."""
    executed_flops: Tensor
    """The same over the filled slots alone, which is what the kernels compute."""
    busiest_pool: Tensor = field(default_factory=lambda: torch.tensor(torch.nan).double())
    """The load of the busiest pool, or without pools expert, over the mean. That is the least
    factor that would have dropped nothing, so in a sum it is the largest of any call."""

    @property
    def drop_rate(self) -> Tensor:
        return _ratio(self.dropped, self.assignments)

    @property
    def reroute_rate(self) -> Tensor:
        return _ratio(self.rerouted, self.assignments)

    @property
    def token_drop_rate(self) -> Tensor:
        return _ratio(self.dropped_tokens, self.tokens)

    @property
    def cost(self) -> Tensor:
        return _ratio(self.buffer_flops, self.baseline_flops)

    @property
    def executed_cost(self) -> Tensor:
        return _ratio(self.executed_flops, self.baseline_flops)

    def __add__(self, other: "Stats") -> "Stats":
        if not isinstance(other, Stats):
            return NotImplemented
        sums = {f.name: _add(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)}
        busiest = self.busiest_pool.maximum(other.busiest_pool.to(self.busiest_pool.device))
        return Stats(**sums | {"busiest_pool": busiest})

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        vars(self).update(migrations.stats_state(state))

    def __radd__(self, other: int) -> "Stats":
        return self if other == 0 else NotImplemented


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return part.to(torch.float64) / whole.clamp(min=1)


def _add(left: Tensor, right: Tensor) -> Tensor:
    right = right.to(left.device)
    if left.shape != right.shape:  # the loads of layers with different numbers of experts
        size = max(len(left), len(right))
        left, right = F.pad(left, (0, size - len(left))), F.pad(right, (0, size - len(right)))
    return left + right
