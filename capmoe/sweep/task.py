"""What a sweep needs to know about a task, and what it tells the task about each run."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from capmoe.core.checks import check_int
from capmoe.core.records import Routing
from capmoe.frontiers.measure import Forward, check_factors
from capmoe.frontiers.points import factor_text

if TYPE_CHECKING:
    from capmoe.sweep.tracking import State, Tracker


@dataclass(frozen=True, kw_only=True)
class Run:
    """One cell of the grid. Python's, NumPy's and torch's generators are seeded with `seed`."""

    variant: str
    capacity_factor: float | None
    seed: int
    _tracker: "Tracker | None" = field(default=None, repr=False, compare=False)  # a sweep sets it

    def __str__(self) -> str:
        """Checkpoints are named by a hash that includes this text, so it must not change."""
        return f"{self.variant}, factor {factor_text(self.capacity_factor)}, seed {self.seed}"

    def steps(self, count: int, *state: "State") -> Iterator[int]:
        """Iterate over `range(count)`, and move the progress bar.

        Pass the model, the optimizer and anything else with a `state_dict`. The sweep checkpoints
        them and the random generators, and an interrupted run resumes from its last checkpoint.
        """
        return self._tracker.steps(count, state) if self._tracker else iter(range(count))

    def log(self, model: nn.Module, loss: Tensor | float) -> None:
        """Call this in every step. Up to 190 of the steps go to the report and to TensorBoard."""
        if self._tracker:
            self._tracker.log(model, loss)


@dataclass(frozen=True, kw_only=True)
class Task:
    """Something to train once for each variant, capacity factor and seed.

    Attributes:
        name: The title of the report.
        train: Builds and trains the model of one run, and returns it.
        held_out: The batches on which every model is measured. The sweep reads them once.
        forward: `forward(model, batch)`, as in `capmoe.frontier`; it may return the loss.
        variants: Names, whose meaning is up to `train`.
        factors: Capacity factors; `None` is dropless.
        only_at: Other factors for some of the variants. `--factors` replaces these too.
        control: Whether each variant is also trained dropless, to compare its loss with.
        controls: Maps a variant to another one that trains identically when both are dropless.
        seeds: How many seeds to run, counting from 0.
        settings: Whatever else decides the results, as JSON values. A sweep does not resume from
            results with other settings.
        token_map: `token_map(model, batch)` gives the tokens' positions [T, 2] and their routing,
            for a map in the report.
    """

    name: str
    train: Callable[[Run], nn.Module]
    held_out: Iterable[Any] = field(repr=False)
    forward: Forward | None = None
    variants: Sequence[str] = ("default",)
    factors: Sequence[float | None] = (1.0, 1.125, 1.25, 1.5)
    only_at: Mapping[str, Sequence[float | None]] = field(default_factory=dict)
    control: bool = False
    controls: Mapping[str, str] = field(default_factory=dict)
    seeds: int = 3
    settings: Mapping[str, object] = field(default_factory=dict)
    token_map: Callable[[Any, Any], tuple[Tensor, Routing]] | None = None

    def __post_init__(self) -> None:
        _check_name("name", self.name)
        if isinstance(self.variants, str) or not (variants := tuple(self.variants)):
            raise ValueError(f"variants must be a list of at least one name, got {self.variants!r}")
        for variant in (*variants, *self.controls.values()):
            _check_name("a variant", variant)
        check_int("seeds", self.seeds, 1)
        try:
            # The round trip turns tuples into lists, so the settings equal their stored copy.
            settings = json.loads(json.dumps(dict(self.settings), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise TypeError(f"settings must map names to JSON values: {error}") from None
        object.__setattr__(self, "variants", tuple(dict.fromkeys(variants)))
        object.__setattr__(self, "factors", check_factors(self.factors))
        object.__setattr__(self, "only_at", {v: check_factors(f) for v, f in self.only_at.items()})
        object.__setattr__(self, "settings", settings)


def _check_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise ValueError(f"{what} must be one line of printable text, got {name!r}")
