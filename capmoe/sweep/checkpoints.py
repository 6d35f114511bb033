"""A run's state in the middle of training. Each of the run's ranks has files of its own."""

import contextlib
import hashlib
import io
import random
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from capmoe.core.files import remove_drafts, write_atomically
from capmoe.core.ranks import CPU, gather

FOLDER = "checkpoints"
FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, folder: Path, identity: str, shared: bool) -> None:
        """`identity` tells the run and its settings. With `shared`, the world trains it."""
        self.folder, self.shared = folder / FOLDER, shared
        rank = dist.get_rank() if shared else 0
        self.name = f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}-rank{rank}"

    def save(self, step: int, state: Sequence[Any], progress: dict[str, Any]) -> None:
        content = io.BytesIO()  # torch.save would report a full disk as something else
        stored = {"format_version": FORMAT_VERSION, "progress": progress, "random": _generators()}
        torch.save(stored | {"state": [each.state_dict() for each in state]}, content)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path(step), content.getbuffer())
        if self.shared:  # the one before stays until every rank has this one
            dist.barrier()
        self.remove(but=step)

    def resume(self, state: Sequence[Any]) -> tuple[int, dict[str, Any] | None]:
        """Loads the latest step that every rank has, and returns it with its progress."""
        remove_drafts(self.folder, f"{self.name}-*")
        own = set(filter(self._is_whole, self._steps()))
        steps = gather(None, CPU, own) if self.shared else [own]
        if not (step := max(set.intersection(*steps), default=0)):
            return 0, None
        try:
            stored = torch.load(self._path(step), "cpu", weights_only=True)
            for each, saved in zip(state, stored["state"], strict=True):
                each.load_state_dict(saved)
            _set_generators(stored["random"])
        except Exception as error:  # torch.load has many ways to say so
            raise ValueError(
                f"cannot resume from {self._path(step)} ({type(error).__name__}: {error}); "
                "remove it to start that run again"
            ) from error
        return step, stored["progress"]

    def _is_whole(self, step: int) -> bool:
        """torch.save writes checksums, and torch.load does not read them."""
        # A damaged archive has many ways to say so.
        with contextlib.suppress(Exception), zipfile.ZipFile(self._path(step)) as archive:
            if archive.testzip() is None:
                return True
        print(f"{self._path(step)} is damaged, so its steps are trained again", file=sys.stderr)
        return False

    def remove(self, but: int | None = None) -> None:
        for step in self._steps() - {but}:
            self._path(step).unlink(missing_ok=True)  # another group may be at it too

    def _path(self, step: int) -> Path:
        return self.folder / f"{self.name}-{step}.pt"

    def _steps(self) -> set[int]:
        return {int(path.stem.split("-")[-1]) for path in self.folder.glob(f"{self.name}-*.pt")}


def _generators() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def _set_generators(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"])
