"""Trains, measures and saves the runs of a task's grid.

Rank 0 owns results.json. Another group's leader saves its finished runs in a file of its own, and
sends them to rank 0 at the end or at the next start. So a killed sweep loses no finished run, and
the ranks need no shared file system.
"""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from capmoe.core.provenance import environment
from capmoe.core.state import forked_rng
from capmoe.frontiers.measure import assess, collect_batches, evaluating
from capmoe.frontiers.points import Point
from capmoe.layers.model import moe_layers
from capmoe.sweep import store
from capmoe.sweep.ranks import Ranks
from capmoe.sweep.store import Record, Results, TokenMap
from capmoe.sweep.task import Run, Task
from capmoe.sweep.tracking import Tracker, final_drop_rate, remove_checkpoints

CHECKPOINT_EVERY = 500


@dataclass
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
            self.held_out = collect_batches(self.task.held_out, "held_out", self.task.forward)
        fingerprints = {"held_out_data": store.data_fingerprint(self.held_out)}
        if self.task_code is not None:
            fingerprints["task_code"] = self.task_code
        # The settings leave out the grid, so that a sweep over another grid can reuse the runs.
        settings = dict(self.task.settings)
        self.results = Results(task=self.task.name, settings=settings, fingerprints=fingerprints)

    @contextmanager
    def open(self) -> Iterator[bool]:
        """Rank 0 locks the folder and resumes its results. Every rank learns whether it could."""
        self._check_ranks_agree()
        with ExitStack() as stack:
            opened = False
            try:
                if self.ranks.rank == 0:
                    stack.enter_context(store.lock(self.folder))
                    self.results, opened = store.resume(self.results, self.folder), True
            finally:  # if rank 0 raises, the other ranks must stop waiting and leave
                opened = self.ranks.gather("opened", opened)[0]
            yield opened

    def _check_ranks_agree(self) -> None:
        """Refuse ranks whose tasks differ, as when two machines have other text at one path."""
        expected, *others = self.ranks.gather("task", self.results)
        for rank, other in enumerate(others, 1):
            if rank % self.ranks.per_run:  # only a leader reads the held-out batches
                other = replace(other, fingerprints=expected.fingerprints)
            if changes := store.changes(expected, other):
                raise ValueError(f"rank {rank} has another task than rank 0: {'; '.join(changes)}")

    @property
    def grid(self) -> list[Run]:
        task = self.task
        cells = [(v, f) for v in task.variants for f in task.only_at.get(v, task.factors)]
        cells += [(variant, None) for variant in task.variants if task.control]
        cells = [(self._control_of(v) if f is None else v, f) for v, f in cells]
        variants = [variant for variant, _ in cells]
        return [
            Run(variant=variant, capacity_factor=factor, seed=seed)
            for variant, factor in sorted(dict.fromkeys(cells), key=lambda c: variants.index(c[0]))
            for seed in range(task.seeds)
        ]

    def _control_of(self, variant: str) -> str:
        """Of the variants that train alike when dropless, the one with the most finished seeds."""
        controls, seeds = self.task.controls, range(self.task.seeds)
        shared = controls.get(variant, variant)
        alike = [shared, *(name for name in controls if controls[name] == shared)]
        runs = [run for run in self.results.records if run.seed in seeds]
        return max(alike, key=[run.variant for run in runs if run.capacity_factor is None].count)

    def finish(self, runs: list[Run]) -> None:
        """Train the runs that have no result. With N groups of ranks, each takes every Nth run."""
        ranks = self.ranks
        self._merge_rank_results("start")
        pending = ranks.gather("pending", [r for r in runs if r not in self.results.records])[0]
        total, finished = len(runs), len(runs) - len(pending)
        if ranks.rank == 0:
            print(f"{self.task.name}: {total} runs, {finished} already finished", file=sys.stderr)
        groups = ranks.world_size // ranks.per_run
        for index in range(ranks.rank // ranks.per_run, len(pending), groups):
            run = pending[index]
            with forked_rng(run.seed):
                self._train(run, f"[{finished + index + 1}/{total}]")
            # No rank may remove its checkpoint until the leader has saved the result.
            ranks.gather(f"saved {index}", None, within_group=True)
            remove_checkpoints(self._checkpoint_prefix(run))
        self._merge_rank_results("end")
        for run in runs:  # a kill just after a result was saved leaves that run's checkpoint behind
            remove_checkpoints(self._checkpoint_prefix(run))

    def _merge_rank_results(self, key: str) -> None:
        """Move the runs that other ranks have saved into results.json. Every rank calls this."""
        by_rank = self.ranks.gather(key, store.load_rank_results(self.results, self.folder))
        if self.ranks.rank == 0 and any(by_rank):
            for records in by_rank:
                self.results.records.update(records)
            store.save(self.results, self.folder)
        self.ranks.gather(f"{key}, saved", None)
        for path in self.folder.glob(store.RANK_RESULTS):
            path.unlink(missing_ok=True)
        self.ranks.gather(f"{key}, removed", None)

    def _checkpoint_prefix(self, run: Run) -> Path:
        identity = [self.task.name, self.task.settings, self.task_code, str(run)]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        name = f"{digest[:16]}-rank{self.ranks.rank % self.ranks.per_run}"
        return self.folder / store.CHECKPOINT_FOLDER / name

    def settings(self) -> tuple[Point, ...]:
        """Return the finished grid, with the seeds of each variant and factor pooled.

        Running a model's own weights dropless does not show what training under the limit cost. So
        the baseline for a run's loss is the control with the same seed, if there is a control.
        """
        records = {run: self.results.records[run] for run in self.grid}
        seeds: dict[tuple[str, float | None], list[Point]] = {}
        for run, record in records.items():
            variant = self._control_of(run.variant)
            control = records.get(replace(run, variant=variant, capacity_factor=None))
            point = replace(
                record.point,
                untouched_loss=control.point.untouched_loss if control else None,
                training_drop_rate=final_drop_rate(record.history),
            )
            seeds.setdefault((run.variant, run.capacity_factor), []).append(point)
        return tuple(Point.pool(variant, points) for (variant, _), points in seeds.items())

    def _train(self, run: Run, counter: str) -> None:
        """Train a run on this rank's group. The leader then measures it and saves it."""
        logs = self.folder / store.TENSORBOARD_FOLDER / re.sub(r"[^\w=,. -]", "_", str(run))
        log_folder = logs if self.tensorboard and self.ranks.is_leader else None
        prefix = self._checkpoint_prefix(run)
        tracker = Tracker(prefix, self.checkpoint_every, log_folder, self.ranks.rank == 0)
        with tracker.cleanup, tracker.progress:
            model = self.task.train(replace(run, _tracker=tracker))
        if not isinstance(model, nn.Module):
            raise TypeError(f"train must return the trained nn.Module, got {model!r}")
        if self.ranks.is_leader:
            record = self.results.records[run] = self._measure(run, model, tracker)
            store.save(self.results, self.folder, self.ranks.rank)
            point, time = record.point, f"trained in {record.train_seconds:.1f} s"
            loss = "" if point.loss is None else f", loss {point.loss:.4f}"
            rates = f"drops {point.drop_rate:.2%}, reroutes {point.reroute_rate:.2%}"
            print(f"{counter} {run}: {rates}{loss}, {time}", file=sys.stderr)

    def _measure(self, run: Run, model: nn.Module, tracker: Tracker) -> Record:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        _check_trained_at(model, run.capacity_factor)
        return Record(
            train_seconds=tracker.seconds,  # this comes first, to leave out the time of measuring
            point=assess(model, self.held_out, run.capacity_factor, self.task.forward),
            environment=environment(model),
            token_map=self._token_map(model, run),
            history=tracker.history,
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


def _check_trained_at(model: nn.Module, factor: float | None) -> None:
    """A task that ignores the factor would yield a table of one model under many labels."""
    factors = [layer.capacity_factor for layer in moe_layers(model).values()]
    if factor not in [None if used is None else float(used) for used in factors]:
        raise ValueError(
            f"train must build its MoE layers with run.capacity_factor, which is {factor}, "
            f"but the model has {factors[0]}"
        )
