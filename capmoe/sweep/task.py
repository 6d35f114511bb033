"""What a sweep needs to know about a task, and what it tells the task about each run."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from capmoe.core.records import Routing
from capmoe.frontiers.measure import Forward, check_factors


class Logged(NamedTuple):
    step: int
    loss: float
    drop_rate: float


class Tracker:
    """Hears how a run goes. This one, for a run outside of a sweep, does nothing with it."""

    def steps(self, count: int, state: Sequence[Any]) -> Iterator[int]:
        yield from range(count)

    def log(self, model: nn.Module, loss: Tensor | float) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Run:
    """One cell of the grid. Python's, NumPy's and torch's generators are seeded with `seed`."""

    variant: str
    capacity_factor: float | None
    seed: int
    _tracker: Tracker = field(default=Tracker(), repr=False, compare=False)

    def steps(self, count: int, *state: Any) -> Iterator[int]:
        """`range(count)` that moves the progress bar.

        Given the model, the optimizer and whatever else has a `state_dict`, it saves them and the
        random generators now and then, and an interrupted run starts again from there.
        """
        return self._tracker.steps(count, state)

    def log(self, model: nn.Module, loss: Tensor | float) -> None:
        """Call it in each step. About 100 of them go to the report, and to TensorBoard."""
        self._tracker.log(model, loss)


@dataclass(frozen=True, kw_only=True)
class Task:
    """Something to train once for each variant, capacity factor and seed.

    Attributes:
        name: Heads the report.
        train: Builds and trains the model of one run, and returns it.
        held_out: The batches on which every model is measured. Read once.
        forward: `forward(model, batch)`, as in `capmoe.frontier`; it may return the loss.
        variants: Names, whose meaning is up to `train`.
        factors: Capacity factors; `None` is dropless.
        only_at: For some variants, fewer factors than those. `--factors` replaces these too.
        control: Whether each variant is also trained dropless, to compare its loss with.
        controls: For a variant that is the same as another when it is dropless, that other's name.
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
    settings: Mapping[str, Any] = field(default_factory=dict)
    token_map: Callable[[Any, Any], tuple[Tensor, Routing]] | None = None

    def __post_init__(self) -> None:
        _check_name("name", self.name)
        if not callable(self.train):
            raise TypeError(f"train must be a function from a Run to a model, got {self.train!r}")
        if isinstance(self.variants, str) or not isinstance(self.variants, Iterable):
            raise TypeError(f"variants must be a list of names, got {self.variants!r}")
        variants = tuple(self.variants)
        if not variants:
            raise ValueError("variants must hold at least one name, got none")
        for variant in (*variants, *self.controls.values()):
            _check_name("a variant", variant)
        if type(self.seeds) is not int or self.seeds < 1:
            raise ValueError(f"seeds must be a count of at least 1, got {self.seeds!r}")
        try:
            # The round trip makes them equal to their stored copy: tuples become lists.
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
