"""Reads text, and splits it into a part to train on and a part to hold out."""

import os
import sys
import sysconfig
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

HOLD_OUT_ONE_IN = 10
STRETCH_BYTES = 16_384
# Installed packages, tests (which some distributions leave out) and tables of code points.
NOT_DEFAULT_TEXT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


@dataclass(frozen=True, kw_only=True)
class Corpus:
    train: Tensor  # [N] bytes
    held_out: Tensor  # [windows, context + 1] bytes, in a fixed random order


def default_text() -> bytes:
    """The source of the standard library, with its comments and documentation."""
    root = Path(sysconfig.get_path("stdlib"))
    sources = [path for path in _walk(root, NOT_DEFAULT_TEXT) if path.suffix == ".py"]
    return _join(_read_usable(sources))


def read_text(paths: Sequence[Path], ignore: Collection[Path] = ()) -> bytes:
    """The UTF-8 text of files and of all that folders hold, other than the files to `ignore`."""
    ignored = {path.resolve() for path in ignore}
    documents: list[str] = []
    for path in paths:
        if path.is_dir():
            found = _read_usable([file for file in _walk(path) if file.resolve() not in ignored])
        elif path.exists():
            found = [_read(path)]
        else:
            raise ValueError(f"--text {path} does not exist; give text files or folders")
        if not any(found):
            raise ValueError(f"--text {path} is empty: it holds no UTF-8 text")
        documents += found
    return _join(documents)


def _walk(root: Path, skip: Collection[str] = ()) -> Iterator[Path]:
    """Files in an order that no file system changes, without hidden files and caches."""
    for folder, folders, files in os.walk(root):
        wanted = {name for name in folders if not name.startswith((".", "__pycache__", "__MACOSX"))}
        folders[:] = sorted(wanted.difference(skip))
        paths = (Path(folder, name) for name in sorted(files) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        problem = f"byte 0x{error.object[error.start]:02x} at offset {error.start}"
    else:
        if "\0" not in text:
            # What an editor does not show should not change the results.
            lines = unicodedata.normalize("NFC", text).rstrip().split("\n")
            return "\n".join(line.rstrip() for line in lines)
        problem = "it has NUL bytes, as UTF-16 and binary files do"
    raise ValueError(f"--text {path} is not UTF-8 text ({problem}); save it as UTF-8")


def _read_usable(files: list[Path]) -> list[str]:
    """A folder may hold pictures beside its text, so there a bad file is named and left out."""
    documents, problems = [], []
    for file in files:
        try:
            documents.append(_read(file))
        except ValueError as error:
            problems.append(str(error))
    if problems and not any(documents):
        raise ValueError(problems[0])
    if problems:
        print(f"Leaving out {len(problems)} file(s), first: {problems[0]}", file=sys.stderr)
    return documents


def _join(documents: list[str]) -> bytes:
    # A second copy of a file would put held-out text into training.
    return "".join(f"{text}\n" for text in dict.fromkeys(documents) if text).encode()


def split(text: bytes, *, context: int, batch_size: int) -> Corpus:
    """Holds out every tenth stretch, so that all parts of the text are represented."""
    window = context + 1
    needed = HOLD_OUT_ONE_IN * batch_size * window
    if len(text) < needed:
        raise ValueError(
            f"--text is too short: it has {len(text):,} bytes, and holding out a tenth as one "
            f"batch of {batch_size} x {window} takes at least {needed:,}"
        )
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, window, window)
    stretch = max(1, min(STRETCH_BYTES // window, batch_size))
    # Counting from the start of each ten, so that the least text still yields a whole batch.
    is_held_out = torch.arange(len(windows)) // stretch % HOLD_OUT_ONE_IN == 0
    held_out = windows[is_held_out]
    order = torch.randperm(len(held_out), generator=torch.Generator().manual_seed(0))
    return Corpus(train=windows[~is_held_out].flatten(), held_out=held_out[order])


def training_batches(
    text: Tensor, *, context: int, batch_size: int, steps: int, seed: int
) -> Iterator[Tensor]:
    """Random windows [batch_size, context + 1] of `text`, cut on its device."""
    generator = torch.Generator().manual_seed(seed)
    # Drawn on the CPU, so every device sees the same batches; copied once, so no step waits.
    starts = torch.randint(len(text) - context, (steps, batch_size, 1), generator=generator)
    offsets = torch.arange(context + 1, device=text.device)
    for start in starts.to(text.device):
        yield text[start + offsets]
