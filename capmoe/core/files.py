"""Writing files so that no failure leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path`. An error names `path`."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def drafts_in(folder: Path, name: str) -> list[Path]:
    return [path for path in folder.glob(f".{name}.*.tmp") if path.suffixes[-2][1:].isdecimal()]


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Remove the drafts that a killed process left. No other process may be writing there."""
    for draft in drafts_in(folder, name):
        draft.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("CAPMOE_CACHE") or "~/.cache/capmoe").expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
