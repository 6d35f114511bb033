"""Counting the drops and the cost at any factors, from the experts' loads alone."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from capmoe.core.config import RoutingConfig
from capmoe.core.options import MAX_DENOMINATOR, Layout, RouteOptions
from capmoe.frontiers.points import LayerCounts, PoolCounts
from capmoe.ops.routing import plan_replicas

# A tick is a factor of 1 / TICKS, which is the finest decimal step that a layer keeps exactly.
TICKS = MAX_DENOMINATOR
# Rerouting leaves roughly this share of the overflow without a slot, even where there is room.
LEFT_BY_REROUTING = 0.05
# The search for a factor for each layer considers at most this many capacities of a layer.
MAX_CAPACITIES = 512


def pool_loads(
    loads: Tensor, tokens: Sequence[int], options: RouteOptions, config: RoutingConfig
) -> Tensor:
    """[3, calls, P]: each pool's rows before replicas take theirs, after that, and in replicas."""
    table = config.layout_table.on(loads.device)
    if options.replicas:
        ends = loads.cumsum(1)
        counts = torch.column_stack([ends - loads, ends[:, -1], loads.new_tensor(tokens)])
        plans = (plan_replicas(call, 0, table, options, "torch") for call in counts.split(1))
        return torch.stack([plan.loads[:3] for plan in plans], 1)
    layout = Layout(config.num_experts, config.pools or config.num_experts, table)
    rows = layout.sum_by_device(loads)
    return torch.stack([rows, rows, torch.zeros_like(rows)])


def count_loads(
    name: str,
    loads: Tensor,
    tokens: list[int],
    capacities: list[int],
    options: RouteOptions,
    config: RoutingConfig,
) -> LayerCounts:
    """The counts that follow from the `loads` [calls, E] alone, if a row costs one FLOP."""
    num_experts, assignments = config.num_experts, int(loads.sum())
    at_factor_one = options._replace(factor_numerator=1, factor_denominator=1)
    slots = options.pool_size * loads.new_tensor(capacities)[:, None]
    before, after, hosted = pool_loads(loads, tokens, options, config)
    kept = after.minimum(slots)
    pools = PoolCounts(
        load=tuple(after.sum(0).tolist()),
        peak_load=tuple(after.amax(0).tolist()),
        busiest_load=after.shape[1] * int(before.amax(1).sum()),
        slowest_rows=after.shape[1] * int(kept.amax(1).sum()),
        moved=int(hosted.sum()),
        overflow=int((before - slots).clamp(min=0).sum()),
        layout=config.layout,
        replicas=int(config.replicas),
    )
    return LayerCounts(
        name=name,
        calls=len(loads),
        tokens=sum(tokens),
        assignments=assignments,
        dropped=assignments - int(kept.sum()),
        capacity=sum(capacities),
        load=tuple(loads.sum(0).tolist()),
        peak_load=tuple(loads.amax(0).tolist()),
        buffer_flops=num_experts * sum(capacities),
        baseline_flops=num_experts * sum(at_factor_one.capacity(n, num_experts) for n in tokens),
        executed_flops=int(kept.sum()),
        pools=pools if config.pools else None,
    )


class Curve:
    """What other factors would give, if each call's tokens chose the experts that they did."""

    def __init__(self, configs: Mapping[str, RoutingConfig]) -> None:
        self.configs, self._assignments = configs, 0
        self._pool_sizes = {name: config.resolve().pool_size for name, config in configs.items()}
        # Calls are grouped by layer and number of tokens, which together decide the capacity.
        self._pool_loads: dict[str, dict[int, list[Tensor]]] = {name: {} for name in configs}
        self._flops_per_slot: Counter[tuple[str, int]] = Counter()

    def add(self, name: str, loads: Tensor, tokens: Sequence[int], flops_per_slot: int) -> None:
        """Take in a layer's `loads` [calls, E], and the tokens of each call."""
        # Every factor from 1.0 up has the dropless plan. Below that, this is only an estimate.
        options = self.configs[name].resolve()._replace(dropless=1)
        _, after, _ = pool_loads(loads, tokens, options, self.configs[name])
        for count, rows in zip(tokens, after, strict=True):
            self._pool_loads[name].setdefault(count, []).append(rows)
            self._flops_per_slot[name, count] += flops_per_slot
        self._assignments += int(loads.sum())

    def observe(self, call: LayerCounts, _: object) -> None:
        flops_per_slot = call.buffer_flops // max(call.capacity, 1)
        self.add(call.name, torch.tensor([call.load], device="cpu"), [call.tokens], flops_per_slot)

    def flops(self, ticks: Mapping[str, int]) -> int:
        groups = self._flops_per_slot.items()
        return sum(flops * self._capacity(*group, ticks[group[0]]) for group, flops in groups)

    def drop_rate(self, ticks: Mapping[str, int]) -> float:
        """With rerouting this is a lower bound, at which every free slot is filled."""
        dropped = sum(float(self.of_layer(name, [tick], 0)[0]) for name, tick in ticks.items())
        return dropped / max(self._assignments, 1)

    def of_layer(self, name: str, ticks: list[int], left: float) -> tuple[Tensor, Tensor]:
        """One layer's expected drops, and its FLOPs, at each of the ticks."""
        dropped, flops = torch.zeros(2, len(ticks), dtype=torch.float64, device="cpu")
        for tokens, loads in self._pool_loads[name].items():
            capacities = dropped.new_tensor([self._capacity(name, tokens, tick) for tick in ticks])
            flops += capacities * self._flops_per_slot[name, tokens]
            # Taking fewer calls at once for more ticks bounds the memory.
            for calls in torch.stack(loads).split(max(MAX_CAPACITIES // len(ticks), 1)):
                excess = calls[:, None] - self._pool_sizes[name] * capacities[:, None]
                overflow = excess.clamp(min=0).sum(2)
                if self.configs[name].reroute:
                    overflow = excess.sum(2).clamp(min=0).lerp(overflow, left)
                dropped += overflow.sum(0)
        return dropped, flops

    def candidate_ticks(self, name: str) -> list[int]:
        """Rising ticks for one layer, each the largest for its capacity, until nothing drops."""
        config, groups = self.configs[name], self._pool_loads[name]
        if not (most_tokens := max(groups, default=0)):
            return [TICKS]
        # A smaller call's load is scaled up to the largest call, whose capacities are counted.
        largest = max(
            -(-int(torch.stack(loads).max()) * most_tokens // (tokens * self._pool_sizes[name]))
            for tokens, loads in groups.items()
            if tokens
        )
        capacities = [*range(1, largest, -(-largest // MAX_CAPACITIES) or 1), largest]
        assignments = most_tokens * config.top_k
        return sorted({max(c * config.num_experts * TICKS // assignments, 1) for c in capacities})

    def _capacity(self, name: str, tokens: int, tick: int) -> int:
        config = self.configs[name]
        options = RouteOptions(config.top_k, tick, TICKS, config.min_capacity)
        return options.capacity(tokens, config.num_experts)


class Candidates:
    """The settings that a search can try, numbered by `steps` in order of rising cost.

    In this base class all layers share a factor, and a step is its number of ticks.
    """

    resolution = 0.0  # a search ends when the costs on its two sides are this close

    def __init__(self, curve: Curve) -> None:
        self.curve = curve
        self._baseline_flops = max(curve.flops(dict.fromkeys(curve.configs, TICKS)), 1)
        # At factor E / k, every buffer holds all tokens.
        last = max(-(-TICKS * c.num_experts // c.top_k) for c in curve.configs.values())
        self.steps = range(1, last + 1)

    def ticks(self, step: int) -> dict[str, int]:
        return dict.fromkeys(self.curve.configs, step)

    def factors(self, step: int) -> float | dict[str, float]:
        # Of the factors that give the same buffers, the largest is safest at another batch size.
        steps = self.equivalent(step)
        return 1.0 if TICKS in steps else steps[-1] / TICKS

    def equivalent(self, step: int) -> range:
        """The steps that need no measurement of their own once this one has been measured."""
        cost = self.cost(min(step, self.steps[-1]))
        start = bisect_left(self.steps, cost, key=self.cost)
        return self.steps[start : bisect_right(self.steps, cost, start, key=self.cost)]

    def cost(self, step: int) -> float:
        return self.curve.flops(self.ticks(step)) / self._baseline_flops

    def last_within(self, max_cost: float) -> int:
        """The last step within the cost, or the first step if none is."""
        return self.steps[max(bisect_right(self.steps, max_cost, key=self.cost) - 1, 0)]


class LayerFactors(Candidates):
    """Each step raises the capacity of the layer where that saves the most drops for its FLOPs.

    `weights` says how much each layer's drops count. Without it they all count the same.
    """

    resolution = 0.002

    def __init__(self, curve: Curve, weights: Mapping[str, float] | None) -> None:
        super().__init__(curve)
        self._ticks = {name: curve.candidate_ticks(name) for name in curve.configs}
        raises = []
        for name, ticks in self._ticks.items():
            dropped, flops = curve.of_layer(name, ticks, LEFT_BY_REROUTING)
            # The running minimum keeps one layer's steps in order when all are sorted.
            gains = (-dropped.diff() / flops.diff().clamp(min=1)).cummin(0).values
            weight = 1.0 if weights is None else weights[name]
            raises += [(-gain * weight, index, name) for index, gain in enumerate(gains.tolist())]
        self._raised_layers = [name for _, _, name in sorted(raises)]
        self.steps = range(len(raises) + 1)

    def ticks(self, step: int) -> dict[str, int]:
        raises = Counter(self._raised_layers[:step])
        return {name: ticks[raises[name]] for name, ticks in self._ticks.items()}

    def factors(self, step: int) -> dict[str, float]:
        return {name: tick / TICKS for name, tick in self.ticks(step).items()}
