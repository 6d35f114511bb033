"""results.json: what a sweep has finished, and with which settings."""

import contextlib
import json
import math
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from capmoe.core.files import remove_drafts, write_atomically
from capmoe.frontiers.points import Assessed, LayerCounts, PoolCounts, PositionCounts
from capmoe.frontiers.report import FILES, RESULTS_FILE
from capmoe.sweep import checkpoints
from capmoe.sweep.task import Logged, Run
from capmoe.sweep.tracking import TENSORBOARD_FOLDER

FORMAT_VERSION = 3
OUTPUTS = (RESULTS_FILE, *FILES, checkpoints.FOLDER, TENSORBOARD_FOLDER)
ASIDE = "finished-on-rank*.json"
LOSSES = ("loss", "position_order_loss", "dropless_loss")


@dataclass(frozen=True, kw_only=True)
class TokenMap:
    """One batch's tokens: where each lies, its first choice, and whether it reached no expert."""

    x: list[float]
    y: list[float]
    expert: list[int]
    dropped: list[bool]


@dataclass(frozen=True, kw_only=True)
class Record:
    """A finished run. Each has its own environment, since a sweep can resume elsewhere."""

    point: Assessed
    train_seconds: float
    environment: dict[str, str]
    token_map: TokenMap | None
    history: tuple[Logged, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Results:
    task: str
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    records: dict[Run, Record] = field(default_factory=dict)


def lock(folder: Path) -> BaseFileLock:
    """Take the folder for one sweep, until the lock is released or the process ends."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--out must be a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / ".lock", timeout=0, thread_local=False)
    try:
        held.acquire()
    except Timeout:
        raise ValueError(
            f"another sweep is running in {folder}; wait for it, or choose another --out"
        ) from None
    for name in (RESULTS_FILE, *FILES):
        remove_drafts(folder, name)
    remove_drafts(folder / checkpoints.FOLDER)
    return held


def save(results: Results, folder: Path, name: str = RESULTS_FILE) -> None:
    runs = [_encode(run, record) for run, record in results.records.items()]
    stored = {
        "format_version": FORMAT_VERSION,
        "task": results.task,
        "settings": results.settings,
        "fingerprints": results.fingerprints,
        "runs": runs,
        "checksum": _checksum(runs),
    }
    write_atomically(folder / name, json.dumps(stored, allow_nan=False).encode() + b"\n")


def _checksum(runs: list[dict[str, Any]]) -> int:
    return zlib.crc32(json.dumps(runs, sort_keys=True).encode())


def set_aside(results: Results, folder: Path, rank: int) -> None:
    """For a rank that does not own results.json: the runs that it has finished so far."""
    (folder / checkpoints.FOLDER).mkdir(parents=True, exist_ok=True)
    save(results, folder / checkpoints.FOLDER, ASIDE.replace("*", str(rank)))


def records_set_aside(wanted: Results, folder: Path) -> dict[Run, Record]:
    """Those of a damaged file, or of other settings, are trained again."""
    records: dict[Run, Record] = {}
    for path in (folder / checkpoints.FOLDER).glob(ASIDE):
        with contextlib.suppress(ValueError):
            if not _changes(found := load(path.parent, path.name), wanted):
                records |= found.records
    return records


def remove_set_aside(folder: Path) -> None:
    for path in (folder / checkpoints.FOLDER).glob(ASIDE):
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
    """The results already in `folder`, if they were made as `wanted` asks; else `wanted`."""
    if (folder / RESULTS_FILE).exists():
        found = load(folder)
        if found.records or any((folder / checkpoints.FOLDER).glob("[!.]*")):
            if changes := _changes(found, wanted):
                raise ValueError(
                    f"{folder} holds results made with other settings ({'; '.join(changes)}); "
                    "choose another --out, or remove it to start again"
                )
            return found
    # Writing now finds a read-only folder before the first run, not after it.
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


def _encode(run: Run, record: Record) -> dict[str, Any]:
    fields = asdict(record)
    point = fields.pop("point")
    del point["layer_factors"]  # a run has one factor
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
    point = Assessed(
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
        history=tuple(Logged(step, float(loss), rate) for step, loss, rate in run["history"]),
    )
    key = Run(variant=run["variant"], capacity_factor=point.capacity_factor, seed=run["seed"])
    return key, record
