"""What `run.steps` and `run.log` do inside a sweep: report progress, checkpoint, and log."""

import contextlib
import hashlib
import io
import random
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from capmoe.core.files import remove_drafts, write_atomically
from capmoe.core.ranks import CPU, gather
from capmoe.layers.totals import metrics
from capmoe.sweep.task import LoggedStep, Stateful, Tracker

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

CHECKPOINT_VERSION = 1
LOGGED_STEPS = 100  # reading a loss waits for the GPU, so most steps are not logged
OnStep = Callable[[int, int], None]  # takes the number of finished steps, and of all steps


class RunProgress(TypedDict):
    seconds: float
    history: list[tuple[int, float, float]]  # a checkpoint cannot name the class `LoggedStep`


class Checkpoints:
    """The checkpoint files of one run on this rank."""

    def __init__(self, folder: Path, identity: str, distributed: bool) -> None:
        """`identity` names the run and its settings. With `distributed`, several ranks train it."""
        self.folder, self.distributed = folder, distributed
        rank = dist.get_rank() if distributed else 0
        self.name = f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}-rank{rank}"

    def save(self, step: int, state: Sequence[Stateful], progress: RunProgress) -> None:
        buffer = io.BytesIO()  # on a file, torch.save would report a full disk as another error
        stored = {"format_version": CHECKPOINT_VERSION, "progress": progress, "random": _get_rng()}
        torch.save(stored | {"state": [part.state_dict() for part in state]}, buffer)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path(step), buffer.getbuffer())
        if self.distributed:  # the previous checkpoint must stay until every rank has the new one
            dist.barrier()
        self.remove(keep=step)

    def resume(self, state: Sequence[Stateful]) -> tuple[int, RunProgress]:
        """Load the latest step that every rank has saved, and return it with its progress."""
        remove_drafts(self.folder, f"{self.name}-*")
        intact = set(filter(self._is_intact, self._steps()))
        by_rank = gather(None, CPU, intact) if self.distributed else [intact]
        if not (step := max(set.intersection(*by_rank), default=0)):
            return 0, RunProgress(seconds=0.0, history=[])
        try:
            stored = torch.load(self._path(step), "cpu", weights_only=True)
            for part, saved in zip(state, stored["state"], strict=True):
                part.load_state_dict(saved)
            _set_rng(stored["random"])
        except Exception as error:  # torch.load raises many kinds of error
            raise ValueError(
                f"cannot resume from {self._path(step)} ({type(error).__name__}: {error}); "
                "remove it to start that run again"
            ) from error
        return step, stored["progress"]

    def remove(self, keep: int | None = None) -> None:
        for step in self._steps() - {keep}:
            self._path(step).unlink(missing_ok=True)  # another group may remove the same file

    def _is_intact(self, step: int) -> bool:
        """Verify the checksums that torch.save writes and torch.load ignores."""
        # zipfile raises many kinds of error for a damaged archive.
        with contextlib.suppress(Exception), zipfile.ZipFile(self._path(step)) as archive:
            if archive.testzip() is None:
                return True
        print(f"{self._path(step)} is damaged, so its steps are trained again", file=sys.stderr)
        return False

    def _path(self, step: int) -> Path:
        return self.folder / f"{self.name}-{step}.pt"

    def _steps(self) -> set[int]:
        return {int(path.stem.split("-")[-1]) for path in self.folder.glob(f"{self.name}-*.pt")}


def _get_rng() -> dict[str, object]:
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def _set_rng(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"])


class RunTracker(Tracker):
    def __init__(
        self, checkpoints: Checkpoints, every: int, on_step: OnStep | None, log_folder: Path | None
    ) -> None:
        """Checkpoint after `every` steps. With a `log_folder`, also log to TensorBoard."""
        self.checkpoints, self.every = checkpoints, every
        self.on_step, self.log_folder = on_step, log_folder
        self.history: list[LoggedStep] = []
        self._start = time.perf_counter()
        self._step = self._count = self._resumed_at = 0
        self._writer: SummaryWriter | None = None
        self._has_state = False

    @property
    def seconds(self) -> float:
        """The time spent on training, including the time before an interruption."""
        return time.perf_counter() - self._start

    def steps(self, count: int, state: Sequence[Stateful]) -> Iterator[int]:
        first = self._resume(state) if state else 0
        self._count = count
        for step in range(first, count):
            self._step = done = step + 1
            yield step
            if state and done % self.every == 0 and done < count:
                history = [logged[:] for logged in self.history]  # a slice is a plain tuple
                self.checkpoints.save(done, state, {"seconds": self.seconds, "history": history})
            if self.on_step is not None:
                self.on_step(done, count)

    def _resume(self, state: Sequence[Stateful]) -> int:
        for part in state:
            if not hasattr(part, "state_dict"):
                raise TypeError(f"run.steps saves what has a state_dict, got {type(part).__name__}")
        if self._has_state:
            raise ValueError("only one loop of a run can give run.steps its state to save")
        self._has_state = True
        self._resumed_at, progress = self.checkpoints.resume(state)
        if self._resumed_at:
            self._start -= progress["seconds"]
            self.history = [LoggedStep(*logged) for logged in progress["history"]]
        return self._resumed_at

    def log(self, model: nn.Module, loss: Tensor | float) -> None:
        if not self._count:
            raise ValueError("run.log must be called inside a loop over run.steps")
        if self._step % -(-self._count // LOGGED_STEPS) and self._step < self._count:
            return
        values = {name: value.item() for name, value in metrics(model).items()}
        values["loss"] = loss.item() if isinstance(loss, Tensor) else loss
        self.history.append(LoggedStep(self._step, values["loss"], values["moe/drop_rate"]))
        if self.log_folder is None:
            return
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Purge what an interrupted run logged after its checkpoint, since those steps repeat.
            purge_step = self._resumed_at + 1
            self._writer = SummaryWriter(self.log_folder, purge_step=purge_step, flush_secs=5)
        for name, value in values.items():
            self._writer.add_scalar(name, value, self._step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
