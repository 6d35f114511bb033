"""Trains, measures and saves the runs of a task's grid.

Rank 0 owns results.json. Another group's leader saves its finished runs in a file of its own, and
sends them to rank 0 at the end or at the next start. So a killed sweep loses no finished run, and
the ranks need no shared file system.
"""

import json
import re
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from filelock import BaseFileLock
from torch import nn

from capmoe.core.provenance import environment
from capmoe.core.state import forked_rng
from capmoe.frontiers.measure import assess, collect_batches, evaluating
from capmoe.frontiers.points import Point, factor_text
from capmoe.layers.model import moe_layers
from capmoe.sweep import store
from capmoe.sweep.ranks import Ranks
from capmoe.sweep.store import Record, Results, TokenMap
from capmoe.sweep.task import Run, Task
from capmoe.sweep.tracking import Checkpoints, OnStep, RunTracker

CHECKPOINT_EVERY = 500


@dataclass(kw_only=True)
class Sweep:
    """A task, the folder for its results, and the ranks that train it."""

    task: Task
    folder: Path
    task_code: str | None = None  # the fingerprint of a user's task module
    checkpoint_every: int = CHECKPOINT_EVERY
    tensorboard: bool = False
    ranks: Ranks = field(default_factory=Ranks)

    def __post_init__(self) -> None:
        with forked_rng(0):
            self.held_out = collect_batches(self.task.held_out, "held_out")
        fingerprints = {"held_out_data": store.data_fingerprint(self.held_out)}
        if self.task_code is not None:
            fingerprints["task_code"] = self.task_code
        # The settings leave out the grid, so that a sweep over another grid can reuse the runs.
        settings = dict(self.task.settings)
        self.results = Results(task=self.task.name, settings=settings, fingerprints=fingerprints)
        self._lock: BaseFileLock | None = None

    def open(self) -> Self:
        """Lock the folder until `close`, and start or resume its results. Only rank 0 does this."""
        self._lock = store.lock(self.folder)
        try:
            self.results = store.resume(self.results, self.folder)
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def check_ranks_agree(self) -> None:
        """Refuse ranks whose tasks differ, as when two machines have other text at one path."""
        identity = {"the task": self.task.name, **self.task.settings}
        if self.ranks.is_leader:  # the other ranks never read the held-out batches
            identity |= self.results.fingerprints
        expected, *others = self.ranks.gather("task", identity)
        for rank, other in enumerate(others, 1):
            for name in other:
                if other[name] != expected.get(name):
                    raise ValueError(
                        f"{name} must be the same on all ranks, got {expected.get(name)} on rank 0 "
                        f"and {other[name]} on rank {rank}"
                    )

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
        has_dropless_run = None in self.task.only_at.get(variant, self.task.factors)
        return variant if has_dropless_run else self.task.controls.get(variant, variant)

    def finish(self, run: Run, on_step: OnStep | None = None) -> Record | None:
        """Train a run on this rank's group. The leader measures it, saves it and returns it."""
        with forked_rng(run.seed):
            model, tracker = self._train(run, on_step)
            record = self._measure(run, model, tracker) if self.ranks.is_leader else None
        if record is not None:
            self.results.records[run] = record
            store.save(self.results, self.folder, self.ranks.rank)
        # No rank may remove its checkpoint until the leader has saved the result.
        self.ranks.gather(f"saved {run}", None, within_group=True)
        self.checkpoints(run).remove()
        return record

    def merge_rank_results(self, key: str) -> None:
        """Move the runs that other ranks have saved into results.json. Every rank calls this."""
        by_rank = self.ranks.gather(key, store.load_rank_results(self.results, self.folder))
        if self.ranks.rank == 0 and any(by_rank):
            for records in by_rank:
                self.results.records.update(records)
            store.save(self.results, self.folder)
        self.ranks.gather(f"{key}, saved", None)
        store.remove_rank_results(self.folder)
        self.ranks.gather(f"{key}, removed", None)

    def checkpoints(self, run: Run) -> Checkpoints:
        identity = [self.task.name, self.task.settings, self.task_code, run_name(run)]
        folder = self.folder / store.CHECKPOINT_FOLDER
        return Checkpoints(folder, json.dumps(identity, sort_keys=True), self.ranks.per_run > 1)

    def settings(self) -> tuple[Point, ...]:
        """Return the finished grid, with the seeds of each variant and factor pooled.

        Running a model's own weights dropless does not show what training under the limit cost. So
        the baseline for a run's loss is the control with the same seed, if there is a control.
        """
        points = {run: self.results.records[run].point for run in self.grid}
        seeds: dict[tuple[str, float | None], list[Run]] = {}
        for run in points:
            seeds.setdefault((run.variant, run.capacity_factor), []).append(run)

        def baseline(run: Run) -> float | None:
            variant = run.variant if run.capacity_factor is None else self._control_of(run.variant)
            control = points.get(replace(run, variant=variant, capacity_factor=None))
            return control.untouched_loss if control else None

        return tuple(
            Point.pool(variant, [replace(points[r], untouched_loss=baseline(r)) for r in runs])
            for (variant, _), runs in seeds.items()
        )

    def _train(self, run: Run, on_step: OnStep | None) -> tuple[nn.Module, RunTracker]:
        log_folder = None
        if self.tensorboard and self.ranks.is_leader:
            name = re.sub(r"[^\w=,. -]", "_", run_name(run))
            log_folder = self.folder / store.TENSORBOARD_FOLDER / name
        tracker = RunTracker(self.checkpoints(run), self.checkpoint_every, on_step, log_folder)
        with closing(tracker):
            model = self.task.train(replace(run, _tracker=tracker))
        if not isinstance(model, nn.Module):
            raise TypeError(f"train must return the trained nn.Module, got {model!r}")
        return model, tracker

    def _measure(self, run: Run, model: nn.Module, tracker: RunTracker) -> Record:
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

    def _token_map(self, model: nn.Module, run: Run) -> TokenMap | None:
        # The report draws only the first seed's map.
        if self.task.token_map is None or run.seed > 0:
            return None
        with evaluating(model, run.capacity_factor):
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
    """Checkpoints are named by a hash that includes this text, so it must not change."""
    return f"{run.variant}, factor {factor_text(run.capacity_factor)}, seed {run.seed}"


def _check_trained_at(model: nn.Module, factor: float | None) -> None:
    """A task that ignores the factor would yield a table of one model under many labels."""
    factors = [layer.capacity_factor for layer in moe_layers(model).values()]
    if factor not in [None if used is None else float(used) for used in factors]:
        raise ValueError(
            f"train must build its MoE layers with run.capacity_factor, which is {factor}, "
            f"but the model has {factors[0]}"
        )
