import json
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from capmoe.bench import timing, tune
from capmoe.bench.isolation import run_isolated
from capmoe.bench.report import Report
from capmoe.bench.shapes import Settings, Shape
from capmoe.bench.stages import Stages
from capmoe.bench.tune import candidates
from capmoe.cli import main
from capmoe.kernels import tiles
from capmoe.kernels.tiles import files as tuned
from capmoe.kernels.tiles.matmul import Problem, Tile
from tests.support.marks import exhaustive

STORED = Path(__file__).with_name("tiles_format_1.json")
STORED_PROBLEM = Problem(90, 2, 64, 48, 4, "swiglu", False, 32)


@pytest.fixture(autouse=True)
def user_file(tmp_path, monkeypatch):
    path = tmp_path / "tiles.json"
    monkeypatch.setenv("CAPMOE_TILES", str(path))
    tiles.matmul_tiles.cache_clear()
    yield path
    tiles.matmul_tiles.cache_clear()


def test_tuning_saves_winners_that_the_library_finds(monkeypatch, user_file, tmp_path):
    monkeypatch.setattr(tune, "candidates", lambda *key: candidates(*key)[:2])
    monkeypatch.setattr(timing, "MAX_REPEATS", 1)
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
def test_decoding_steps_that_share_an_entry_are_tuned_together(monkeypatch, user_file, tmp_path):
    """Each shape has another fastest tile, and the winner is the tile that is second at both."""
    monkeypatch.setattr(tune, "candidates", lambda *_: [Tile(16, 32, 16, 4, n) for n in (1, 2, 3)])
    times = {1: (1.0, 9.0, 2.0), 4: (9.0, 1.0, 2.0)}
    monkeypatch.setattr(
        tune,
        "_milliseconds",
        lambda stages, _, tried, __: dict(zip(tried, times[stages.shape.tokens], strict=True)),
    )
    out, shapes = tmp_path / "tune.json", ["1,32,16,2,1", "4,32,16,2,1"]
    assert main(["bench", "--tune", "--shapes", *shapes, "--out", str(out)]) == 0
    (case,) = json.loads(out.read_text())["cases"]
    assert case["tokens"] == [1, 4] and list(case["candidates"]) == ["up", "down"]
    ((problem, winners),) = tuned.read(user_file).items()
    best = Tile(16, 32, 16, 4, 3)
    assert winners == tiles.default_tiles(problem)._replace(up=best, down=best)


def test_grouped_mm_is_a_candidate_for_the_plain_stages_of_large_experts():
    def stages_with_grouped_mm(problem):
        stages = tiles.default_tiles(problem)._fields
        return [stage for stage in stages if candidates(problem, stage)[-1].grouped_mm]

    large = STORED_PROBLEM._replace(rows=1024)
    assert stages_with_grouped_mm(large) == ["down", "input_grad", "up_grad", "down_grad"]
    assert not stages_with_grouped_mm(STORED_PROBLEM)


@pytest.mark.exhaustive
@pytest.mark.interpreter
def test_few_large_experts_can_go_to_grouped_mm(monkeypatch, user_file):
    monkeypatch.setattr(
        tune, "candidates", lambda *key: list(dict.fromkeys(candidates(*key)[i] for i in (0, -1)))
    )
    monkeypatch.setattr(
        tune, "_milliseconds", lambda _, __, tried, ___: {t: 2.0 - t.grouped_mm for t in tried}
    )
    report = Report(None, Settings(torch.device("cpu"), torch.bfloat16, rounds=1))
    assert tune.tune([Shape(1100, 32, 16, 2, 1)], report)
    (winners,) = tuned.read(user_file).values()
    handed_over = [stage for stage, tile in winners._asdict().items() if tile.grouped_mm]
    assert handed_over == ["down", "input_grad", "up_grad", "down_grad"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"spilled_bytes": 256}, None),
        ({"spilled_bytes": 264}, "spills 264 bytes"),
        ({"fits": False}, "needs 9 bytes of shared memory"),
        ({"racing_writes": ["MOV R4, R5"]}, "writes registers that a wgmma may be reading"),
    ],
)
def test_what_keeps_a_candidate_from_being_timed(change, reason):
    kernel = {"fits": True, "spilled_bytes": 0, "shared_bytes": 9, "racing_writes": []}
    assert tune.rejection_reason(SimpleNamespace(**kernel | change)) == reason


@pytest.mark.interpreter
@pytest.mark.parametrize("wrong", [0, 1], ids=["the default", "another"])
def test_a_wrong_tile_and_a_crashed_compiler_are_skipped(monkeypatch, user_file, capsys, wrong):
    tried, run = [Tile(16, 32, 16, 4, stages) for stages in (1, 2, 3, 4)], Stages.run

    def compile_one(tile):
        return os.kill(os.getpid(), 9) if tile == tried[2] else None

    def compiled(wanted, *_):
        return run_isolated([partial(compile_one, tile) for _, tile in wanted], 60, 2, "fork")

    def run_one(self, stage, tile):
        return [out * (1 + (tile == tried[wrong])) for out in run(self, stage, tile)]

    times = dict(zip(tried, (0.1 + 9 * wrong, 9.1 - 9 * wrong, 0.1, 1.0), strict=True))
    monkeypatch.setattr(tune, "candidates", lambda *_: tried)
    monkeypatch.setattr(tune, "_compile_all", compiled)
    monkeypatch.setattr(tune, "_milliseconds", lambda *_: times)
    monkeypatch.setattr(Stages, "run", run_one)
    assert main(["bench", "--tune", "--shapes", "4,32,16,2,1"]) == 1
    (winners,) = tuned.read(user_file).values()
    assert winners.up == winners.down == tried[3]
    report = " ".join(capsys.readouterr().out.split())
    assert report.count("wrong results") == report.count("its compiler crashed") == 2


@pytest.mark.parametrize(("stages", "fits"), [(6, False), exhaustive(2, True)])
def test_a_candidate_is_compiled_in_a_process_of_its_own(monkeypatch, stages, fits):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    shape, tile = Shape(512, 256, 256, 2, 1), Tile(128, 128, 64, 8, stages)
    call = partial(tune._compile, (89, 101_376), shape, torch.bfloat16, "down", tile)
    (reason,) = run_isolated([call], 300, 1, "spawn")
    assert reason is None if fits else "bytes of shared memory" in reason


def test_portable_tiles_can_be_chosen_over_tuned_ones(monkeypatch, user_file):
    large = STORED_PROBLEM._replace(d_model=4096, d_hidden=4096, rows=1024)
    monkeypatch.setattr(tuned, "SHIPPED_FILE", STORED)
    monkeypatch.setenv("CAPMOE_TILES", "portable")
    assert tiles.matmul_tiles(large) == tiles.PORTABLE
    assert not tiles.matmul_tiles(STORED_PROBLEM).up.tma_loads
    assert main(["bench", "--tune", "--shapes", "tiny"]) == 2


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


def test_format_2_opens(user_file):
    user_file.write_bytes(STORED.with_name("tiles_format_2.json").read_bytes())
    stored = tiles.matmul_tiles(STORED_PROBLEM)
    assert stored.hidden_grad.load_early and stored.down.grouped_mm and not stored.up.grouped_mm
    assert not any(tile.pipeline_epilogue for tile in stored)


def test_tuning_can_overrule_each_of_hoppers_default_switches():
    problem = STORED_PROBLEM._replace(d_model=2048, d_hidden=2048, num_experts=64, rows=1024)
    for stage, change in {
        "up": {"round_singly": True},
        "hidden_grad": {"pipeline_epilogue": False},
        "up_grad": {"persistent": 0, "pieces": 1},
        "down_grad": {"persistent": 0, "pieces": 1},
    }.items():
        default, *others = candidates(problem, stage)
        assert default._replace(**change) in others


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format_version": 1', '"format_version": 4', "format_version is 4"),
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
