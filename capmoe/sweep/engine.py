"""Trains and measures every run of a task's grid that is not yet in the results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from capmoe.frontiers.assess import assess
from capmoe.frontiers.measure import collect_batches
from capmoe.frontiers.points import Setting
from capmoe.frontiers.state import forked_rng
from capmoe.layers.model import moe_layers, trial
from capmoe.sweep import store
from capmoe.sweep.provenance import data_fingerprint, environment
from capmoe.sweep.store import Record, Results, TokenMap
from capmoe.sweep.task import Run, Task


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A task bound to the folder that holds its results."""

    task: Task
    folder: Path
    held_out: list[Any]
    results: Results

    @classmethod
    def open(cls, task: Task, folder: Path, *, task_code: str | None = None) -> "Sweep":
        """Starts or resumes. The grid is no part of the settings: runs do not depend on it."""
        with forked_rng(0):
            held_out = collect_batches(task.held_out, "held_out")
        fingerprints = {"held_out_data": data_fingerprint(held_out)}
        if task_code is not None:
            fingerprints["task_code"] = task_code
        wanted = Results(task=task.name, settings=dict(task.settings), fingerprints=fingerprints)
        results = store.resume(wanted, folder)
        return cls(task=task, folder=folder, held_out=held_out, results=results)

    @property
    def grid(self) -> list[Run]:
        return [
            Run(variant=variant, capacity_factor=factor, seed=seed)
            for variant in self.task.variants
            for factor in self.task.factors
            for seed in range(self.task.seeds)
        ]

    @property
    def pending(self) -> list[Run]:
        return [run for run in self.grid if run not in self.results.records]

    def finish(self, run: Run, on_step: Callable[[int, int], None] | None = None) -> Record:
        """Trains, measures and saves one run."""
        with forked_rng(run.seed):
            start = time.perf_counter()
            model = self.task.train(replace(run, _on_step=on_step) if on_step else run)
            if not isinstance(model, nn.Module):
                raise TypeError(f"train must return the trained nn.Module, got {model!r}")
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            train_seconds = time.perf_counter() - start
            _check_trained_at(model, run.capacity_factor)
            record = Record(
                point=assess(model, self.held_out, run.capacity_factor, self.task.forward),
                train_seconds=train_seconds,
                environment=environment(model),
                token_map=self._token_map(model, run),
            )
        self.results.records[run] = record
        store.save(self.results, self.folder)
        return record

    def settings(self) -> tuple[Setting, ...]:
        """The finished grid, with the seeds of each variant and factor pooled."""
        seeds: dict[tuple[str, float | None], list[Any]] = {}
        for run in self.grid:
            point = self.results.records[run].point
            seeds.setdefault((run.variant, run.capacity_factor), []).append(point)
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


def _check_trained_at(model: nn.Module, factor: float | None) -> None:
    """A task that ignores the factor would yield a table of one model under many labels."""
    used = [layer.capacity_factor for layer in moe_layers(model).values()]
    if factor not in [None if each is None else float(each) for each in used]:
        raise ValueError(
            f"train must build its MoE layers with run.capacity_factor, which is {factor}, "
            f"but the model has {used[0]}"
        )
