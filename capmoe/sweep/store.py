"""results.json: the finished runs of a sweep, and the check of whether they can be resumed."""

import ast
import contextlib
import hashlib
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import BaseFileLock, FileLock, Timeout

from capmoe.core.files import remove_drafts, write_atomically
from capmoe.frontiers.points import LayerCounts, Point, PoolCounts, PositionCounts
from capmoe.frontiers.report import FILES, RESULTS_FILE
from capmoe.sweep.task import LoggedStep, Run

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
    history: tuple[LoggedStep, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Results:
    task: str
    settings: dict[str, object]
    fingerprints: dict[str, str]
    records: dict[Run, Record] = field(default_factory=dict)


def lock(folder: Path) -> BaseFileLock:
    """Reserve the folder for one sweep, until the lock is released or the process ends."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--out must be a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    folder_lock = FileLock(folder / ".lock", timeout=0, thread_local=False)
    try:
        folder_lock.acquire()
    except Timeout:
        raise ValueError(
            f"another sweep is running in {folder}; wait for it, or choose another --out"
        ) from None
    for name in (RESULTS_FILE, *FILES):
        remove_drafts(folder, name)
    remove_drafts(folder / CHECKPOINT_FOLDER)
    return folder_lock


def save(results: Results, folder: Path, rank: int = 0) -> None:
    """Rank 0 writes results.json. Another rank writes its own file among the checkpoints."""
    path = folder / (RANK_RESULTS.replace("*", str(rank)) if rank else RESULTS_FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    runs = [_encode(run, record) for run, record in results.records.items()]
    stored = {
        "format_version": FORMAT_VERSION,
        "task": results.task,
        "settings": results.settings,
        "fingerprints": results.fingerprints,
        "runs": runs,
        "checksum": _checksum(runs),
    }
    write_atomically(path, json.dumps(stored, allow_nan=False).encode() + b"\n")


def _checksum(runs: object) -> int:
    return zlib.crc32(json.dumps(runs, sort_keys=True).encode())


def load_rank_results(wanted: Results, folder: Path) -> dict[Run, Record]:
    """Return the runs that other ranks saved, skipping damaged files and other settings."""
    records: dict[Run, Record] = {}
    for path in folder.glob(RANK_RESULTS):
        with contextlib.suppress(ValueError):
            if not _changes(stored := load(path.parent, path.name), wanted):
                records |= stored.records
    return records


def remove_rank_results(folder: Path) -> None:
    for path in folder.glob(RANK_RESULTS):
        path.unlink(missing_ok=True)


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
            if changes := _changes(stored, wanted):
                raise ValueError(
                    f"{folder} holds results made with other settings ({'; '.join(changes)}); "
                    "choose another --out, or remove it to start again"
                )
            return stored
    # Saving now reports a read-only folder before any training.
    save(wanted, folder)
    return wanted


def _changes(old: Results, new: Results) -> list[str]:
    if old.task != new.task:
        return [f"the task was {old.task!r}, now {new.task!r}"]
    settings = [
        f"{name} was {old.settings.get(name)!r}, now {new.settings.get(name)!r}"
        for name in old.settings | new.settings
        if old.settings.get(name) != new.settings.get(name)
    ]
    return settings or [
        f"the {name.replace('_', ' ')} changed"
        for name in old.fingerprints | new.fingerprints
        if old.fingerprints.get(name) != new.fingerprints.get(name)
    ]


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
    fields = asdict(record)
    point = fields.pop("point")
    del point["layer_factors"], point["variant"], point["seeds"]  # a run has one factor and seed
    point |= {name: _finite_or_text(point[name]) for name in (*LOSSES, "untouched_loss")}
    fields["history"] = [list(map(_finite_or_text, logged)) for logged in record.history]
    return {"variant": run.variant, "seed": run.seed, **point, **fields}


def _finite_or_text(number: float | None) -> float | str | None:
    return number if number is None or math.isfinite(number) else str(number)  # JSON has no NaN


def _decode_layer(layer: dict[str, Any]) -> LayerCounts:
    if pools := layer.get("pools"):
        pools = PoolCounts(**pools | {"peak_load": tuple(pools["peak_load"])})
    layer = layer | {name: tuple(layer[name]) for name in ("load", "peak_load")} | {"pools": pools}
    return LayerCounts(**layer)


def _decode(run: dict[str, Any]) -> tuple[Run, Record]:
    run = {"untouched_loss": run["dropless_loss"], "history": []} | run  # version 1 lacks these
    names = (*LOSSES, "untouched_loss")
    losses: dict[str, Any] = {
        name: None if run[name] is None else float(run[name]) for name in names
    }
    positions = {name: tuple(counts) for name, counts in dict(run["by_position"] or {}).items()}
    point = Point(
        capacity_factor=run["capacity_factor"],
        layers=tuple(map(_decode_layer, run["layers"])),
        batches=run["batches"],
        seconds_per_batch=run["seconds_per_batch"],
        by_position=PositionCounts(**positions) if positions else None,
        **losses,
    )
    record = Record(
        point=point,
        train_seconds=run["train_seconds"],
        environment=run["environment"],
        token_map=run["token_map"] and TokenMap(**run["token_map"]),
        history=tuple(LoggedStep(step, float(loss), rate) for step, loss, rate in run["history"]),
    )
    key = Run(variant=run["variant"], capacity_factor=point.capacity_factor, seed=run["seed"])
    return key, record
