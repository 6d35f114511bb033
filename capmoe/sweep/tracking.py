"""What happens around a run's steps: progress, checkpoints and logs."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from capmoe.layers.totals import metrics
from capmoe.sweep.checkpoints import Checkpoints
from capmoe.sweep.task import Logged, Tracker

LOGGED_STEPS = 100  # reading a loss waits for the GPU, so most steps are not logged
TENSORBOARD_FOLDER = "tensorboard"
OnStep = Callable[[int, int], None]


class RunTracker(Tracker):
    def __init__(
        self, checkpoints: Checkpoints, every: int, on_step: OnStep | None, board: Path | None
    ) -> None:
        self.checkpoints, self.every, self.on_step, self.board = checkpoints, every, on_step, board
        self.history: list[Logged] = []
        self._start = time.perf_counter()
        self._step = self._count = self._resumed_at = 0
        self._writer: Any = None
        self._has_state = False

    @property
    def seconds(self) -> float:
        """Spent on training, before an interruption too."""
        return time.perf_counter() - self._start

    def steps(self, count: int, state: Sequence[Any]) -> Iterator[int]:
        first = self._resume(state) if state else 0
        self._count = count
        for step in range(first, count):
            self._step = done = step + 1
            yield step
            if state and done % self.every == 0 and done < count:
                history = [tuple(logged) for logged in self.history]
                self.checkpoints.save(done, state, {"seconds": self.seconds, "history": history})
            if self.on_step is not None:
                self.on_step(done, count)

    def _resume(self, state: Sequence[Any]) -> int:
        for each in state:
            if not hasattr(each, "state_dict"):
                raise TypeError(f"run.steps saves what has a state_dict, got {type(each).__name__}")
        if self._has_state:
            raise ValueError("only one loop of a run can give run.steps its state to save")
        self._has_state = True
        self._resumed_at, progress = self.checkpoints.resume(state)
        if progress is not None:
            self._start -= progress["seconds"]
            self.history = [Logged(*logged) for logged in progress["history"]]
        return self._resumed_at

    def log(self, model: nn.Module, loss: Tensor | float) -> None:
        if not self._count:
            raise ValueError("run.log must be called inside a loop over run.steps")
        if self._step % -(-self._count // LOGGED_STEPS) and self._step < self._count:
            return
        values = {name: value.item() for name, value in metrics(model).items()}
        values["loss"] = loss.item() if isinstance(loss, Tensor) else loss
        self.history.append(Logged(self._step, values["loss"], values["moe/drop_rate"]))
        if self.board is None:
            return
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # What an interrupted run logged after its checkpoint is about to be logged again.
            self._writer = SummaryWriter(self.board, purge_step=self._resumed_at + 1, flush_secs=5)
        for name, value in values.items():
            self._writer.add_scalar(name, value, self._step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
