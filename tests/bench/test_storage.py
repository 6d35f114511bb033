import json
import sys

import numpy as np
import pytest

from capmoe.cli import main
from tests.support import stored  # noqa: F401, as it skips without the storage extra

# isort: split
from capmoe.bench.storage import layer, traces
from train import traces as recording


def run(folder, *flags):
    assert main(["bench", "--out", str(folder / "out.json"), "--storage", *flags]) == 0
    assert [path.name for path in folder.iterdir()] == ["out.json"]
    return json.loads((folder / "out.json").read_text())["cases"]


def test_pinning_on_a_known_trace():
    phases = {"warm-up": [0, 1], "prose": [0, 1, 0, 2, 0, 1], "code": [3, 3, 3, 0]}
    phases = {name: np.array(experts)[:, None] for name, experts in phases.items()}
    assert traces.pinned_hit_rates(phases, 2) == {"prose": 5 / 6, "code": 1 / 4}


def test_recording_gives_traces_like_the_shipped_ones(tmp_path, monkeypatch):
    shipped, pool = traces.workload(copies=2, tokens=5)
    assert pool == 512 and (shipped["code"] // 64 == np.arange(40)[:, None] % 8).all()
    assert recording.main(["--out", str(tmp_path / "t.npz"), "--steps", "1"]) == 0
    monkeypatch.setattr(traces, "RECORDED", tmp_path / "t.npz")
    ours, _ = traces.workload(copies=2, tokens=5)
    assert ours["code"].shape == shipped["code"].shape == (40, 4)


def test_speed_beside_ggml_where_it_is_installed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = ["1,256,512,4,2", "40,256,512,4,2"]
    for case in run(tmp_path, "speed", "--shapes", *shapes, "--rounds", "1"):
        exact, *others = case["results"].values()
        assert exact["error"] < 3e-6 and all(row["error"] < 0.03 for row in others)
        assert len(others) == 1 + (layer.find_ggml() is not None)


def test_a_whole_model_is_timed_warm_and_cold(tmp_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    pytest.importorskip("tests.support.gguf_models").written("qwen3moe", path, "Q8_0")
    warm, cold = run(tmp_path, "model", "--model", str(path), "--rounds", "1")
    assert all(row["divergence"] < 0.01 for row in warm["results"].values())
    assert all(row["tokens_a_second"] > 0 for row in cold["results"].values())


def test_wider_types_have_less_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = run(
        tmp_path, "precision", "--shapes", "1,256,256,4,2", "70,256,256,4,2", "--rounds", "1"
    )
    assert len(cases) == 2
    for case in cases:
        fp32, mixed, low, high = case["results"].values()
        assert 0 == fp32["error"] < high["error"] < mixed["error"] < low["error"] < 0.2
        assert mixed["bytes"] == 3 * 256 * (4 * 144 + 272)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's counters")
def test_the_replay_counts_the_bytes_read_from_the_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (("EXPERT_BYTES", 2**16), ("TOKENS", 8), ("HEADROOM", 0)):
        monkeypatch.setattr(traces, name, value)
    monkeypatch.setattr(traces, "_available_memory", lambda: 20 * 2**16)
    (case,) = run(tmp_path, "cache", "--pool-gb", "0.01")
    assert 0 < case["results"]["pinned, code"]["hit_rate"] < 1
    if not any(row.get("device_bytes") for row in case["results"].values()):
        pytest.skip("needs a temporary folder on a disk")
    row = case["results"]["page cache, hints, code"]
    missed = (1 - row["hit_rate"]) * case["needed_bytes"]
    assert 0 < row["device_bytes"] == pytest.approx(missed, rel=0.05)


def test_a_pool_larger_than_the_disk_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--storage", "cache", "--pool-gb", "1e9"]) == 2
    assert "--pool-gb needs" in capsys.readouterr().err
