"""Routing statistics as raw counts, so that they add up across layers, batches and ranks."""

from dataclasses import dataclass, field, fields

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.pickling import Pickled

_MAXIMA = ("busiest_pool", "busiest_device")


@dataclass(frozen=True, kw_only=True, eq=False)
class Stats(Pickled):
    """Detached tensors on the layer's device. Add them with `+` or `sum`; rates are ratios of sums.

    Padding, and tokens whose logits are NaN or infinite, count in none of the first six fields.
    """

    tokens: Tensor
    assignments: Tensor
    dropped: Tensor
    """Assignments that found no slot."""
    rerouted: Tensor
    """Assignments that found a slot with another expert than the one that the router chose."""
    dropped_tokens: Tensor
    """Tokens that reached no expert."""
    load: Tensor
    """[E]: the number of assignments to each expert, before rerouting and dropping."""
    capacity: Tensor
    """The number of slots that each expert had for the real tokens."""
    buffer_flops: Tensor
    """The experts' forward FLOPs over full buffers. FLOPs are float64, since int64 overflows."""
    baseline_flops: Tensor
    """The FLOPs of full buffers at capacity factor 1.0."""
    executed_flops: Tensor
    """The FLOPs of the filled slots alone, which are all that the kernels compute."""
    busiest_pool: Tensor = field(default_factory=lambda: torch.tensor(torch.nan).double())
    """The load of the busiest pool (or expert, without pools), divided by the mean load. This is
    the smallest factor that would have dropped nothing, so a sum keeps the largest of any call."""
    busiest_device: Tensor = field(default_factory=lambda: torch.tensor(torch.nan).double())
    """Like `busiest_pool`, but after replicas took their rows. Both then count every rank's."""
    moved: Tensor = field(default_factory=lambda: torch.tensor(0))
    """Assignments that a replica computed."""

    @property
    def drop_rate(self) -> Tensor:
        return _ratio(self.dropped, self.assignments)

    @property
    def reroute_rate(self) -> Tensor:
        return _ratio(self.rerouted, self.assignments)

    @property
    def move_rate(self) -> Tensor:
        return _ratio(self.moved, self.assignments)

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
        for name in _MAXIMA:
            sums[name] = getattr(self, name).maximum(getattr(other, name).to(sums[name].device))
        return Stats(**sums)

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        # Pickles from before 0.3.0 lack the busiest pool, which their other counts do not give.
        busiest = state.get("busiest_pool", state["buffer_flops"].new_full((), torch.nan))
        moved = torch.zeros_like(state["dropped"])
        vars(self).update(dict.fromkeys(_MAXIMA, busiest) | {"moved": moved} | state)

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


def sum_stats(stats: Stats, *, group: "dist.ProcessGroup | None" = None) -> Stats:
    """The sum of each rank's `stats`, over `group` or the whole world, with no host sync."""
    if not isinstance(stats, Stats):
        raise TypeError(f"stats must be a capmoe.Stats, got {type(stats).__name__}")
    parts = {field.name: getattr(stats, field.name) for field in fields(stats)}
    # Each rank writes a maximum to its own element, so the sum holds every rank's.
    ranks = torch.arange(dist.get_world_size(group), device=stats.load.device)
    parts |= {name: parts[name].where(ranks == dist.get_rank(group), 0) for name in _MAXIMA}
    # One collective serves all fields, since float64 holds every count below 2 ** 53 exactly.
    flat = torch.cat([part.flatten().double() for part in parts.values()])
    dist.all_reduce(flat, group=group)
    totals = flat.split([part.numel() for part in parts.values()])
    sums = {
        name: total.view(part.shape).to(part.dtype)
        for (name, part), total in zip(parts.items(), totals, strict=True)
    }
    return Stats(**sums | {name: sums[name].amax() for name in _MAXIMA})
