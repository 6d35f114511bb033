import json
from pathlib import Path

import pytest
import torch

from capmoe.bench import tune
from capmoe.bench.stages import Stages
from capmoe.cli import main
from capmoe.kernels import tiles, tuned
from capmoe.kernels.tiling import Problem, Tile

STORED = Path(__file__).with_name("tiles_format_1.json")
STORED_PROBLEM = Problem(90, 2, 64, 48, 4, "swiglu", False, 32)


@pytest.fixture(autouse=True)
def user_file(tmp_path, monkeypatch):
    path = tmp_path / "tiles.json"
    monkeypatch.setenv("CAPMOE_TILES", str(path))
    tiles.matmul_tiles.cache_clear()
    yield path
    tiles.matmul_tiles.cache_clear()


def test_tuning_saves_winners_that_the_library_finds(user_file, tmp_path):
    user_file.write_bytes(STORED.read_bytes())
    out = tmp_path / "tune.json"
    assert (
        main(["bench", "--tune", "--shapes", "80,32,16,2,1", "--rounds", "1", "--out", str(out)])
        == 0
    )

    table = dict(tuned.read(user_file))
    assert table.pop(STORED_PROBLEM) == tuned.read(STORED)[STORED_PROBLEM]
    ((problem, winners),) = table.items()
    assert (problem.d_model, problem.d_hidden, problem.rows) == (32, 16, 64)
    assert tiles.matmul_tiles(problem) is winners
    (case,) = json.loads(out.read_text())["cases"]
    assert case["winners"]["up"] == winners.up._asdict()


@pytest.mark.interpreter
def test_a_tile_that_computes_something_else_stops_the_tuning(monkeypatch, user_file):
    monkeypatch.setattr(Stages, "run", lambda self, stage, tile: [torch.tensor(float(hash(tile)))])
    with pytest.raises(RuntimeError, match="up gives different results"):
        main(["bench", "--tune", "--shapes", "tiny"])
    assert not user_file.exists()


def test_the_default_stays_unless_it_is_clearly_beaten():
    rows = [{"tile": "default", "median_ms": 1.0}, {"tile": "spills", "rejected": "spills"}]
    assert tune._winner([*rows, {"tile": "other", "median_ms": 0.995}]) == "default"
    assert tune._winner([*rows, {"tile": "other", "median_ms": 0.9}]) == "other"


def test_format_1_opens(user_file):
    user_file.write_bytes(b"\xef\xbb\xbf" + STORED.read_bytes().replace(b"\n", b"\r\n"))
    assert tiles.matmul_tiles(STORED_PROBLEM).up == Tile(
        32, 64, 32, 4, 2, 2, 1, True, False, group=4
    )
    other_gpu = STORED_PROBLEM._replace(arch=80)
    assert tiles.matmul_tiles(other_gpu) == tiles.default_tiles(other_gpu)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format_version": 1', '"format_version": 2', "format_version is 2"),
        ('"m": 32', '"m": 48', "powers of two"),
        ("]}", "", "JSONDecodeError"),
    ],
)
def test_a_bad_file_is_named_and_kept(user_file, old, new, cause):
    user_file.write_text(STORED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"tiles.json is not a file of tuned tiles.*{cause}"):
        tiles.matmul_tiles(STORED_PROBLEM)
    assert main(["bench", "--tune", "--shapes", "tiny"]) == 2
    assert user_file.read_text() == STORED.read_text().replace(old, new)
