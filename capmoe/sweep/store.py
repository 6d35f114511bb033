"""results.json: the finished runs of a sweep, and the check of whether they can be resumed."""

import ast
import contextlib
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from capmoe.core.files import remove_drafts, write_atomically
from capmoe.frontiers.points import LayerCounts, Point, PoolCounts, PositionCounts
from capmoe.frontiers.report import FILES, RESULTS_FILE
from capmoe.sweep.task import Run
from capmoe.sweep.tracking import LoggedStep

FORMAT_VERSION = 3
CHECKPOINT_FOLDER, TENSORBOARD_FOLDER = "checkpoints", "tensorboard"
OUTPUTS = (RESULTS_FILE, *FILES, CHECKPOINT_FOLDER, TENSORBOARD_FOLDER)
RANK_RESULTS = f"{CHECKPOINT_FOLDER}/finished-on-rank*.json"
LOSSES = ("loss", "position_order_loss", "dropless_loss")


@dataclass(frozen=True, kw_only=True)
class TokenMap:
    """For each token of a batch: its position, its first choice, and whether it was dropped."""

    x: list[float]
    y: list[float]
    expert: list[int]
    dropped: list[bool]


@dataclass(frozen=True, kw_only=True)
class Record:
    """A finished run. It records its environment, since a sweep can resume on another machine."""

    point: Point
    train_seconds: float
    environment: dict[str, str]
    token_map: TokenMap | None
    history: list[LoggedStep]


@dataclass(frozen=True, kw_only=True)
class Results:
    task: str
    settings: dict[str, object]
    fingerprints: dict[str, str]
    records: dict[Run, Record] = field(default_factory=dict)


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Reserve the folder for one sweep, until the block or the process ends."""
    if folder.is_file():
        raise ValueError(f"--out must be a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another sweep is running in {folder}; choose another --out") from None
    with held:
        for name in (RESULTS_FILE, *FILES):
            remove_drafts(folder, name)
        remove_drafts(folder / CHECKPOINT_FOLDER)
        yield


def save(results: Results, folder: Path, rank: int = 0) -> None:
    """Rank 0 writes results.json. Another rank writes its own file among the checkpoints."""
    path = folder / (RANK_RESULTS.replace("*", str(rank)) if rank else RESULTS_FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    runs = [_encode(run, record) for run, record in results.records.items()]
    stored = {"format_version": FORMAT_VERSION, **vars(results), "runs": runs}
    del stored["records"]
    stored["checksum"] = _checksum(runs)
    write_atomically(path, json.dumps(stored, allow_nan=False).encode() + b"\n")


def _checksum(runs: object) -> int:
    return zlib.crc32(json.dumps(runs, sort_keys=True).encode())


def load_rank_results(wanted: Results, folder: Path) -> dict[Run, Record]:
    """Return the runs that other ranks saved, skipping damaged files and other settings."""
    records: dict[Run, Record] = {}
    for path in folder.glob(RANK_RESULTS):
        with contextlib.suppress(ValueError):
            if not changes(stored := load(path.parent, path.name), wanted):
                records |= stored.records
    return records


def load(folder: Path, name: str = RESULTS_FILE) -> Results:
    path = folder / name
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
        if version in range(1, FORMAT_VERSION + 1):
            if stored.get("checksum") not in (None, _checksum(stored["runs"])):
                raise ValueError("its runs do not have its checksum")
            return Results(
                task=stored["task"],
                settings=dict(stored["settings"]),
                fingerprints=dict(stored["fingerprints"]),
                records=dict(map(_decode, stored["runs"])),
            )
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged or is not a sweep's ({type(error).__name__}: {error}); "
            "remove it or choose another --out"
        ) from None
    raise ValueError(
        f"{path} has format version {version!r}, and this capmoe reads up to {FORMAT_VERSION}; "
        "upgrade capmoe or choose another --out"
    )


def resume(wanted: Results, folder: Path) -> Results:
    """Return the folder's results, which must match `wanted`, or else start from `wanted`."""
    if (folder / RESULTS_FILE).exists():
        stored = load(folder)
        if stored.records or any((folder / CHECKPOINT_FOLDER).glob("[!.]*")):
            if changed := changes(stored, wanted):
                raise ValueError(
                    f"{folder} holds results made with other settings ({'; '.join(changed)}); "
                    "choose another --out, or remove it to start again"
                )
            return stored
    # Saving now reports a read-only folder before any training.
    save(wanted, folder)
    return wanted


def changes(old: Results, new: Results) -> list[str]:
    """Describe each difference that keeps the runs of the two from being comparable."""
    if old.task != new.task:
        return [f"the task was {old.task!r}, now {new.task!r}"]
    settings = [
        f"{name} was {old.settings.get(name)!r}, now {new.settings.get(name)!r}"
        for name in old.settings | new.settings
        if old.settings.get(name) != new.settings.get(name)
    ]
    differing = dict(old.fingerprints.items() ^ new.fingerprints.items())
    return settings or [f"the {name.replace('_', ' ')} changed" for name in sorted(differing)]


def data_fingerprint(batches: object) -> str:
    digest = hashlib.sha256()
    for piece in _content_bytes(batches):
        digest.update(piece)
    return digest.hexdigest()


def _content_bytes(value: object) -> Iterator[bytes]:
    """Objects of other types are skipped, because their repr may hold a memory address."""
    if isinstance(value, torch.Tensor):
        yield repr((tuple(value.shape), value.dtype)).encode()
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield from _content_bytes(value.tolist())
    elif isinstance(value, Mapping):
        yield from _content_bytes(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"[%d]" % len(value)
        for item in value:
            yield from _content_bytes(item)
    elif isinstance(value, str | bytes | int | float):
        yield repr(value).encode()


def code_fingerprint(source: str, function: str) -> str:
    """Hash a task function's name and its module's source, ignoring comments and layout."""
    return hashlib.sha256(f"{function}\n{ast.unparse(ast.parse(source))}".encode()).hexdigest()


def _encode(run: Run, record: Record) -> dict[str, object]:
    values = asdict(record)
    point = values.pop("point")
    # A run has one factor and one seed, and its history gives the drop rate of its training.
    del point["layer_factors"], point["variant"], point["seeds"], point["training_drop_rate"]
    text = json.dumps({"variant": run.variant, "seed": run.seed, **point, **values})
    return json.loads(text, parse_constant=str.lower)  # JSON has no NaN, so it becomes a string


def _decode(run: dict[str, Any]) -> tuple[Run, Record]:
    run = {"untouched_loss": run["dropless_loss"], "history": []} | run  # version 1 lacks these
    run |= {name: run[name] and float(run[name]) for name in (*LOSSES, "untouched_loss")}
    layers = [layer | {"pools": _build(PoolCounts, layer.get("pools"))} for layer in run["layers"]]
    run["layers"] = [_build(LayerCounts, layer) for layer in layers]
    run["by_position"] = _build(PositionCounts, run["by_position"])
    record = Record(
        point=_build(Point, run | {"variant": None}),
        train_seconds=run["train_seconds"],
        environment=run["environment"],
        token_map=run["token_map"] and TokenMap(**run["token_map"]),
        history=[(step, float(loss), float(rate)) for step, loss, rate in run["history"]],
    )
    return _build(Run, run), record


def _build(cls: type, stored: dict[str, Any] | None) -> Any:
    """Make a dataclass from those stored values that are its fields. Lists become tuples."""
    if stored is None:
        return None
    values = {f.name: stored[f.name] for f in fields(cls) if f.name in stored}
    return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})
