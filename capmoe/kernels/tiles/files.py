"""Files of tuned tiles: the shipped one, and the one that `capmoe bench --tune` writes."""

import functools
import json
import os
from pathlib import Path

from capmoe.kernels.tiles.matmul import MatmulTiles, Problem, Tile

FORMAT_VERSION = 3
# Earlier versions lack some of a tile's switches, which are then off.
READABLE_VERSIONS = (1, 2, 3)
SHIPPED_FILE = Path(__file__).with_name("tuned.json")
PORTABLE = "portable"


def wants_portable() -> bool:
    """CAPMOE_TILES=portable asks for the tiles that every GPU can run, and for no tuned ones."""
    return os.environ.get("CAPMOE_TILES") == PORTABLE


def user_file() -> Path:
    return Path(os.environ.get("CAPMOE_TILES") or "~/.cache/capmoe/tiles.json").expanduser()


@functools.cache
def read(path: Path) -> dict[Problem, MatmulTiles]:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) not in READABLE_VERSIONS:
            raise ValueError(f"format_version is {version}, not one of {READABLE_VERSIONS}")
        return {
            Problem(**entry["problem"]): MatmulTiles(
                **{stage: Tile(**tile).checked() for stage, tile in entry["tiles"].items()}
            )
            for entry in stored["entries"]
        }
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a file of tuned tiles that this capmoe reads ({error!r}): "
            "move it away, or point CAPMOE_TILES elsewhere"
        ) from error


def dumps(table: dict[Problem, MatmulTiles]) -> str:
    """JSON with a line for each tile, so that a retuning reads well as a diff."""
    entries = [
        f' {{"problem": {json.dumps(problem._asdict())}, "tiles": {{\n'
        + ",\n".join(
            f'  "{stage}": {json.dumps(tile._asdict())}' for stage, tile in tiles._asdict().items()
        )
        + "}}"
        for problem, tiles in sorted(table.items())
    ]
    return f'{{"format_version": {FORMAT_VERSION}, "entries": [\n' + ",\n".join(entries) + "\n]}\n"
