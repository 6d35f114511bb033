"""A factor for each layer: every further slot goes to the layer where it saves the most."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from capmoe.frontiers.curve import TICKS, Curve
from capmoe.frontiers.gate import Gate
from capmoe.frontiers.points import Point

# The search ends when the costs on its two sides are this close.
COST_RESOLUTION = 0.002
MAX_PREDICTIONS = 4
Rerun = Callable[[Mapping[str, float]], tuple[Point, Curve]]


class Allocations:
    """A path of rising cost, on which each step gives one layer its next capacity.

    `harm` weights each layer's drops; without it they all count alike.
    """

    def __init__(self, curve: Curve, names: Iterable[str], harm: Mapping[str, float] | None):
        self.curve, self._ticks = curve, {name: curve.useful_ticks(name) for name in names}
        steps = []
        for name, ticks in self._ticks.items():
            dropped, flops = curve.along(name, ticks)
            # The running minimum keeps a layer's own steps in order.
            gains = (-dropped.diff() / flops.diff().clamp(min=1)).cummin(0).values
            weight = 1.0 if harm is None else harm.get(name, 1.0)
            steps += [(-gain * weight, step, name) for step, gain in enumerate(gains.tolist())]
        self._steps = [name for _, _, name in sorted(steps)]
        self.places = range(len(self._steps) + 1)

    def ticks(self, place: int) -> dict[str, int]:
        taken = Counter(self._steps[:place])
        return {name: ticks[taken[name]] for name, ticks in self._ticks.items()}

    def factors(self, place: int) -> dict[str, float]:
        return {name: tick / TICKS for name, tick in self.ticks(place).items()}

    def cost(self, place: int) -> float:
        return self.curve.cost_at(self.ticks(place))

    def dearest(self, max_cost: float) -> int:
        return max(bisect_right(self.places, max_cost, key=self.cost) - 1, 0)

    def cheapest(self, curve: Curve, max_drop_rate: float) -> int:
        return bisect_left(
            self.places, True, key=lambda at: curve.drop_rate_at(self.ticks(at)) <= max_drop_rate
        )


def search(path: Allocations, rerun: Rerun, gate: Gate) -> list[Point]:
    """The dearest allocation within the cost, and those on the way to the cheapest good one."""
    points: dict[int, Point] = {}
    too_low, enough, place = -1, path.places.stop, path.dearest(gate.max_cost)
    while True:
        points[place], curve = rerun(path.factors(place))
        too_low, enough = (too_low, place) if gate.is_good(points[place]) else (place, enough)
        bracketed = too_low >= 0 and enough in path.places
        if too_low + 1 == enough or (
            bracketed and path.cost(enough) - path.cost(too_low) <= COST_RESOLUTION
        ):
            return [points[place] for place in sorted(points)]
        guess = (too_low + enough) // 2
        if len(points) <= MAX_PREDICTIONS:
            # The curve is corrected by how far it was off at the point that it came from.
            expected, found = curve.drop_rate_at(path.ticks(place)), points[place].drop_rate
            predicted = path.cheapest(curve, gate.max_drop_rate + expected - found)
            guess = predicted if too_low <= predicted <= enough else guess
        place = min(max(guess, too_low + 1), enough - 1)
