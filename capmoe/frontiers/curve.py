"""Predicting drops and cost at any factor, from the loads of one pass."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from capmoe.core.options import MAX_DENOMINATOR, RouteOptions
from capmoe.frontiers.measure import Calls
from capmoe.layers.moe import MoE

# Factors are counted in ticks, the finest decimal steps that a layer keeps exactly.
TICKS = MAX_DENOMINATOR
# Rerouting leaves roughly this share of the overflow without a slot, even where there is room.
LEFT_BY_REROUTING = 0.05
MOST_CAPACITIES = 512


class Curve:
    """What every factor would give if the routing of one pass stayed as it was."""

    def __init__(self, layers: dict[str, MoE], calls: Calls) -> None:
        self._layers = layers
        loads: dict[tuple[str, int], list[torch.Tensor]] = {}
        self._slot_flops: Counter[tuple[str, int]] = Counter()
        for name, stats, *_ in calls:
            key = name, int(stats.tokens)
            loads.setdefault(key, []).append(stats.load.cpu().view(-1, self._size(name)).sum(1))
            self._slot_flops[key] += int(stats.buffer_flops) // max(int(stats.capacity), 1)
        self._loads = {key: torch.stack(each) for key, each in loads.items()}
        self._assignments = sum(int(load.sum()) for load in self._loads.values())
        # At factor E / k every buffer holds all tokens.
        most = max(-(-TICKS * layer.num_experts // layer.top_k) for layer in layers.values())
        self.ticks = range(1, most + 1)

    def cheapest(self, max_drop_rate: float) -> int:
        """The first tick with at most that drop rate."""
        return 1 + bisect_left(self.ticks, True, key=lambda t: self._drop_rate(t) <= max_drop_rate)

    def dearest(self, max_cost: float) -> int:
        """The last tick with at most that cost; 0 if there is none."""
        baseline = max(self._flops(TICKS), 1)
        return bisect_right(self.ticks, max_cost, key=lambda t: self._flops(t) / baseline)

    def alike(self, tick: int) -> range:
        """The ticks that give every call the same capacity as this one does."""
        flops = self._flops(tick)
        start = bisect_left(self.ticks, flops, key=self._flops)
        return self.ticks[start : bisect_right(self.ticks, flops, start, key=self._flops)]

    def cost_at(self, ticks: Mapping[str, int]) -> float:
        """With a tick for each layer."""
        slots = self._slot_flops.items()
        flops = sum(each * self._capacity(*key, ticks[key[0]]) for key, each in slots)
        return flops / max(self._flops(TICKS), 1)

    def drop_rate_at(self, ticks: Mapping[str, int]) -> float:
        dropped = sum(float(self.along(name, [tick])[0]) for name, tick in ticks.items())
        return dropped / max(self._assignments, 1)

    def useful_ticks(self, name: str) -> list[int]:
        """Rising ticks for one layer, each the largest for its capacity, up to where all fit."""
        layer, keys = self._layers[name], [key for key in self._loads if key[0] == name and key[1]]
        if not keys:
            return [TICKS]
        tokens = max(tokens for _, tokens in keys)
        most = max(
            -(-int(self._loads[key].max()) * tokens // (key[1] * self._size(name))) for key in keys
        )
        capacities = [*range(1, most, -(-most // MOST_CAPACITIES) or 1), most]
        share = tokens * layer.top_k
        return sorted({max(each * layer.num_experts * TICKS // share, 1) for each in capacities})

    def along(self, name: str, ticks: list[int]) -> tuple[Tensor, Tensor]:
        """One layer's expected drops, and its FLOPs, at each of the ticks."""
        dropped, flops = torch.zeros(2, len(ticks), dtype=torch.float64, device="cpu")
        for key in [key for key in self._loads if key[0] == name]:
            capacities = dropped.new_tensor([self._capacity(*key, tick) for tick in ticks])
            flops += capacities * self._slot_flops[key]
            for load in self._loads[key]:
                excess = load - self._size(name) * capacities[:, None]
                overflow = excess.clamp(min=0).sum(1)
                if self._layers[name].reroute:
                    overflow = excess.sum(1).clamp(min=0).lerp(overflow, LEFT_BY_REROUTING)
                dropped += overflow
        return dropped, flops

    def _size(self, name: str) -> int:
        """Of a pool. The loads here are the pools'."""
        return self._layers[name].routing.resolve().pool_size

    def _capacity(self, name: str, tokens: int, tick: int) -> int:
        layer, ratio = self._layers[name], (tick, TICKS)
        return RouteOptions(layer.top_k, *ratio, layer.min_capacity).capacity(
            tokens, layer.num_experts
        )

    def _flops(self, tick: int) -> int:
        return sum(each * self._capacity(*key, tick) for key, each in self._slot_flops.items())

    def _drop_rate(self, tick: int) -> float:
        dropped = 0
        for key, load in self._loads.items():
            excess = load - self._size(key[0]) * self._capacity(*key, tick)
            if self._layers[key[0]].reroute:
                # First wishes say little here. At best, the overflow fills every free slot.
                excess = excess.sum(1)
            dropped += int(excess.clamp(min=0).sum())
        return dropped / max(self._assignments, 1)
