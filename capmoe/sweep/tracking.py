"""What `run.steps` and `run.log` do inside a sweep: report progress, checkpoint, and log."""

import contextlib
import io
import random
import sys
import time
import zipfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from capmoe.core.files import remove_drafts, write_atomically
from capmoe.core.ranks import CPU, gather, is_distributed
from capmoe.layers.totals import metrics

if TYPE_CHECKING:
    from torch.distributed.checkpoint.stateful import Stateful
    from torch.utils.tensorboard import SummaryWriter

    State = nn.Module | Stateful

CHECKPOINT_VERSION = 1
LOGGED_STEPS = 100  # reading a loss waits for the GPU, so most steps are not logged
LoggedStep = tuple[int, float, float]  # the step, the loss and the drop rate


class Tracker:
    """Tracks one run on this rank. Its checkpoints' paths start with `prefix`."""

    def __init__(self, prefix: Path, every: int, log_folder: Path | None, show_bar: bool) -> None:
        """Checkpoint after `every` steps. With a `log_folder`, also log to TensorBoard."""
        self.prefix, self.every, self.log_folder = prefix, every, log_folder
        self.history: list[LoggedStep] = []
        self._start = time.perf_counter()
        self._step = self._count = self._resumed_at = 0
        self._has_state = False
        self.cleanup = contextlib.ExitStack()  # closes the writer when the run ends
        self.progress = Progress(
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=4,
            disable=not (show_bar and sys.stderr.isatty()),
        )
        self._bar = self.progress.add_task("Training", total=None)

    @property
    def seconds(self) -> float:
        """The time spent on training, including the time before an interruption."""
        return time.perf_counter() - self._start

    def steps(self, count: int, state: Sequence["State"]) -> Iterator[int]:
        first = self._resume(state) if state else 0
        self._count = count
        for step in range(first, count):
            self._step = done = step + 1
            yield step
            if state and done % self.every == 0 and done < count:
                self._save(done, state)
            self.progress.update(self._bar, completed=done, total=count)

    def _save(self, step: int, state: Sequence["State"]) -> None:
        buffer = io.BytesIO()  # on a file, torch.save would report a full disk as another error
        progress = {"seconds": self.seconds, "history": self.history}
        stored = {"format_version": CHECKPOINT_VERSION, "progress": progress, "random": _get_rng()}
        torch.save(stored | {"state": [part.state_dict() for part in state]}, buffer)
        self.prefix.parent.mkdir(parents=True, exist_ok=True)
        previous = _checkpoints(self.prefix)
        write_atomically(Path(f"{self.prefix}-{step}.pt"), buffer.getbuffer())
        if is_distributed():  # the previous checkpoint must stay until every rank has the new one
            dist.barrier()
        for old_step in previous.keys() - {step}:
            previous[old_step].unlink()

    def _resume(self, state: Sequence["State"]) -> int:
        """Load the latest step that every rank has saved, and return it."""
        for part in state:
            if not hasattr(part, "state_dict"):
                raise TypeError(f"run.steps saves what has a state_dict, got {type(part).__name__}")
        if self._has_state:
            raise ValueError("only one loop of a run can give run.steps its state to save")
        self._has_state = True
        remove_drafts(self.prefix.parent, f"{self.prefix.name}-*")
        paths = _checkpoints(self.prefix)
        intact = {step for step, path in paths.items() if _is_intact(path)}
        if not (step := max(set.intersection(*gather(None, CPU, intact)), default=0)):
            return 0
        try:
            stored = torch.load(paths[step], "cpu", weights_only=True)
            for part, saved in zip(state, stored["state"], strict=True):
                part.load_state_dict(saved)
            _set_rng(stored["random"])
        except Exception as error:  # torch.load raises many kinds of error
            raise ValueError(
                f"cannot resume from {paths[step]} ({type(error).__name__}: {error}); "
                "remove it to start that run again"
            ) from error
        self._start -= stored["progress"]["seconds"]
        self.history, self._resumed_at = stored["progress"]["history"], step
        return step

    def log(self, model: nn.Module, loss: Tensor | float) -> None:
        if not self._count:
            raise ValueError("run.log must be called inside a loop over run.steps")
        # The verdict rests on the last tenth of the steps, so it is logged ten times as often.
        logged = LOGGED_STEPS * (10 if self._step > 0.9 * self._count else 1)
        if self._step % -(-self._count // logged) and self._step < self._count:
            return
        values = {name: value.item() for name, value in metrics(model).items()}
        values["loss"] = loss.item() if isinstance(loss, Tensor) else loss
        self.history.append((self._step, values["loss"], values["moe/drop_rate"]))
        for name, value in values.items() if self.log_folder else ():
            self._writer.add_scalar(name, value, self._step)

    @cached_property
    def _writer(self) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter

        # Purge what an interrupted run logged after its checkpoint, since those steps repeat.
        writer = SummaryWriter(self.log_folder, purge_step=self._resumed_at + 1, flush_secs=5)
        return self.cleanup.enter_context(writer)


def final_drop_rate(history: Sequence[LoggedStep]) -> float | None:
    """The mean drop rate of the logged steps in the last tenth of the run's last loop."""
    last_tenth = takewhile(lambda logged: logged[0] > 0.9 * history[-1][0], reversed(history))
    return mean(rate for _, _, rate in last_tenth) if history else None


def _checkpoints(prefix: Path) -> dict[int, Path]:
    paths = prefix.parent.glob(f"{prefix.name}-*.pt")
    return {int(path.stem.split("-")[-1]): path for path in paths}


def remove_checkpoints(prefix: Path) -> None:
    for path in _checkpoints(prefix).values():
        path.unlink(missing_ok=True)  # another group may remove the same file


def _is_intact(path: Path) -> bool:
    """Verify the checksums that torch.save writes and torch.load ignores."""
    # zipfile raises many kinds of error for a damaged archive.
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return True
    print(f"{path} is damaged, so its steps are trained again", file=sys.stderr)
    return False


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
