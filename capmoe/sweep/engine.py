"""Trains and measures every run of a task's grid that is not yet in the results."""

import json
import re
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from filelock import BaseFileLock
from torch import nn

from capmoe.core.provenance import environment
from capmoe.core.state import forked_rng
from capmoe.frontiers.assess import assess
from capmoe.frontiers.measure import collect_batches
from capmoe.frontiers.points import Setting, factor_text
from capmoe.frontiers.trial import trial
from capmoe.layers.model import moe_layers
from capmoe.sweep import store
from capmoe.sweep.checkpoints import Checkpoints
from capmoe.sweep.fingerprints import data_fingerprint
from capmoe.sweep.store import Record, Results, TokenMap
from capmoe.sweep.task import Run, Task
from capmoe.sweep.tracking import TENSORBOARD_FOLDER, OnStep, RunTracker

CHECKPOINT_EVERY = 500


@dataclass(kw_only=True)
class Sweep:
    """A task bound to a folder. Any rank can train a run; one owns the folder and its results."""

    task: Task
    folder: Path
    task_code: str | None = None
    checkpoint_every: int = CHECKPOINT_EVERY
    tensorboard: bool = False
    shared_runs: bool = False  # whether torch.distributed's world trains each run together

    def __post_init__(self) -> None:
        with forked_rng(0):
            self.held_out = collect_batches(self.task.held_out, "held_out")
        fingerprints = {"held_out_data": data_fingerprint(self.held_out)}
        if self.task_code is not None:
            fingerprints["task_code"] = self.task_code
        # The grid is no part of the settings: runs do not depend on it.
        settings = dict(self.task.settings)
        self.results = Results(task=self.task.name, settings=settings, fingerprints=fingerprints)
        self._lock: BaseFileLock | None = None

    def open(self) -> Self:
        """Own the folder until `close`, and start or resume its results."""
        self._lock = store.lock(self.folder)
        try:
            self.results = store.resume(self.results, self.folder)
            if aside := store.records_set_aside(self.results, self.folder):
                self.save(aside)
                store.remove_set_aside(self.folder)
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    @property
    def grid(self) -> list[Run]:
        task = self.task
        cells = [(v, f) for v in task.variants for f in task.only_at.get(v, task.factors)]
        if task.control:
            cells += [(self._control_of(variant), None) for variant in task.variants]
        variants = [variant for variant, _ in cells]
        return [
            Run(variant=variant, capacity_factor=factor, seed=seed)
            for variant, factor in sorted(dict.fromkeys(cells), key=lambda c: variants.index(c[0]))
            for seed in range(task.seeds)
        ]

    def _control_of(self, variant: str) -> str:
        has_its_own = None in self.task.only_at.get(variant, self.task.factors)
        return variant if has_its_own else self.task.controls.get(variant, variant)

    @property
    def pending(self) -> list[Run]:
        return [run for run in self.grid if run not in self.results.records]

    def train(
        self, run: Run, on_step: OnStep | None = None, leads: bool = True
    ) -> tuple[nn.Module, RunTracker]:
        """Of the ranks that share a run, one `leads`, and it alone logs."""
        name = re.sub(r"[^\w=,. -]", "_", run_name(run))
        board = self.folder / TENSORBOARD_FOLDER / name if self.tensorboard and leads else None
        tracker = RunTracker(self.checkpoints(run), self.checkpoint_every, on_step, board)
        with closing(tracker):
            model = self.task.train(replace(run, _tracker=tracker))
        if not isinstance(model, nn.Module):
            raise TypeError(f"train must return the trained nn.Module, got {model!r}")
        return model, tracker

    def measured(self, run: Run, model: nn.Module, tracker: RunTracker) -> Record:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        train_seconds = tracker.seconds
        _check_trained_at(model, run.capacity_factor)
        return Record(
            point=assess(model, self.held_out, run.capacity_factor, self.task.forward),
            train_seconds=train_seconds,
            environment=environment(model),
            token_map=self._token_map(model, run),
            history=tuple(tracker.history),
        )

    def save(self, records: dict[Run, Record]) -> None:
        self.results.records.update(records)
        store.save(self.results, self.folder)

    def finish(self, run: Run, on_step: OnStep | None = None) -> Record:
        """Trains, measures and saves one run."""
        with forked_rng(run.seed):
            record = self.measured(run, *self.train(run, on_step))
        self.save({run: record})
        self.checkpoints(run).remove()
        return record

    def checkpoints(self, run: Run) -> Checkpoints:
        identity = [self.task.name, self.task.settings, self.task_code, run_name(run)]
        return Checkpoints(self.folder, json.dumps(identity, sort_keys=True), self.shared_runs)

    def settings(self) -> tuple[Setting, ...]:
        """The finished grid, with the seeds of each variant and factor pooled.

        A run's own weights, run dropless, do not show what training under the limit cost. So its
        loss is compared with the control's of the same seed, or with nothing.
        """
        points = {run: self.results.records[run].point for run in self.grid}
        seeds: dict[tuple[str, float | None], list[Any]] = {}
        for run, point in points.items():
            variant = run.variant if run.capacity_factor is None else self._control_of(run.variant)
            control = points.get(replace(run, variant=variant, capacity_factor=None))
            compared = replace(point, untouched_loss=control.untouched_loss if control else None)
            seeds.setdefault((run.variant, run.capacity_factor), []).append(compared)
        return tuple(Setting.pool(variant, points) for (variant, _), points in seeds.items())

    def _token_map(self, model: nn.Module, run: Run) -> TokenMap | None:
        # The report draws the first seed alone.
        if self.task.token_map is None or run.seed > 0:
            return None
        with torch.no_grad(), trial(model, run.capacity_factor):
            positions, routing = self.task.token_map(model, self.held_out[0])
        if positions.shape != (len(routing.slots), 2):
            raise ValueError(
                f"token_map must give positions of shape ({len(routing.slots)}, 2), "
                f"got {tuple(positions.shape)}"
            )
        x, y = positions.cpu().double().nan_to_num(0, 0, 0).round(decimals=4).T.tolist()
        dropped = (routing.slots < 0).all(dim=1)
        return TokenMap(x=x, y=y, expert=routing.experts[:, 0].tolist(), dropped=dropped.tolist())


def run_name(run: Run) -> str:
    return f"{run.variant}, factor {factor_text(run.capacity_factor)}, seed {run.seed}"


def _check_trained_at(model: nn.Module, factor: float | None) -> None:
    """A task that ignores the factor would yield a table of one model under many labels."""
    used = [layer.capacity_factor for layer in moe_layers(model).values()]
    if factor not in [None if each is None else float(each) for each in used]:
        raise ValueError(
            f"train must build its MoE layers with run.capacity_factor, which is {factor}, "
            f"but the model has {used[0]}"
        )
