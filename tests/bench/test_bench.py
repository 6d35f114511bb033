import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import capmoe
from capmoe.bench import baselines, cases, shapes, timing
from capmoe.cli import main

CPU = torch.device("cpu")
EAGER = [name for name in cases.BASELINES if name not in ("compiled", "liger")]


def settings(routers, wanted):
    return cases.Settings(
        device=CPU, dtype=torch.float32, rounds=1, routers=routers, baselines=wanted
    )


@pytest.fixture(autouse=True)
def single_calls(monkeypatch):
    monkeypatch.setattr(timing, "MOST_REPEATS", 1)


def test_every_baseline_computes_the_same_function():
    found = list(cases.cases(shapes.SHAPES["tiny"], settings(shapes.ROUTERS, EAGER)))
    assert not any(case["not_timed"] for case in found)
    errors = {name: row["error"] for case in found for name, row in case["results"].items()}
    assert errors.pop(cases.BOUND) is None
    assert {"grouped_mm", "mm loop", "padded bmm", "unfused", "capmoe at factor 2.0"} < set(errors)
    assert max(errors.values()) < 1e-5
    assert [case["drop_rate"] for case in found if case["router"] == "dealt"] == [0]


def test_a_baseline_that_differs_is_not_timed(monkeypatch):
    monkeypatch.setattr(baselines, "grouped_mm", lambda layer: lambda x: 1.1 * layer(x))
    case = next(cases.layer_cases(shapes.SHAPES["tiny"], settings(["balanced"], ["grouped_mm"])))
    assert list(case["results"]) == ["capmoe"]
    assert "differs from capmoe" in case["not_timed"]["grouped_mm"]


def test_dropping_does_not_look_like_speed():
    *_, case = cases.layer_cases(shapes.SHAPES["tiny"], settings(["collapsed"], ["padded"]))
    assert case["drop_rate"] == 0.375  # two experts keep 50 of 80 each
    for row in case["results"].values():
        assert row["tflops"] * 1e9 * row["median_ms"] == pytest.approx(18 * 32 * 16 * 100)


def test_the_routers_are_what_they_are_called():
    layer, x = shapes.make_layer(shapes.Shape(4096, 256, 8, 32, 4), CPU, torch.float32)
    busiest = []
    for router in shapes.ROUTERS:
        shapes.set_router(layer, router)
        layer(x)
        busiest.append(capmoe.stats(layer).load.max().item() / 512)
    assert busiest[0] < 1.4 and 3 < busiest[1] < 6 and busiest[2] == 8


def test_timing_takes_turns_and_medians(monkeypatch):
    order, clock = [], {"a": iter([50, 1, 9, 2]), "b": iter([50, 4, 5, 6])}

    def sample(call, repeats, device):
        order.append(call)
        return next(clock[call])

    monkeypatch.setattr(timing, "_sample", sample)
    assert timing.interleaved({"a": "a", "b": "b"}, 3, CPU) == {"a": (2, 1, 9), "b": (5, 4, 6)}
    assert "".join(order) == "ababbaab"


def test_the_command_prints_tables_and_writes_json(tmp_path, capsys):
    out = tmp_path / "new" / "bench.json"
    flags = ["--routers", "balanced", "--baselines", "loop", "--rounds", "2", "--out", str(out)]
    assert main(["bench", "--shapes", "tiny", "4,32,16,4,2", *flags]) == 0
    stored = json.loads(out.read_text())
    assert (stored["format_version"], stored["environment"]["torch"]) == (1, torch.__version__)
    training = stored["cases"][1]
    ours, theirs = training["results"].values()
    assert theirs["ratio"] == pytest.approx(theirs["median_ms"] / ours["median_ms"], rel=2e-3)
    assert 0 < ours["saved_bytes"] < theirs["saved_bytes"]
    assert any(
        "experts_backward" in name or "weight_grad" in name for name, _ in training["kernels"]
    )
    assert (stored["cases"][-1]["shape"]["tokens"], stored["cases"][-1]["pass"]) == (4, "forward")
    assert "mm loop" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shapes", "qwen"], "--shapes must be among fine, qwen3"),
        (["--shapes", "8,8,8,4,5"], "top_k must be at most num_experts (4), got 5"),
        (["--shapes", "0,8,8,4,2"], "tokens must be at least 1, got 0"),
        (["--rounds", "0"], "--rounds must be at least 1, got 0"),
        (["--out", "."], "--out must be a file"),
    ],
)
def test_bad_input_is_one_line(flags, message, capsys):
    assert main(["bench", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.interpreter
def test_the_gpu_check_refuses_a_cpu_and_rehearses_on_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [
        "bash",
        Path(__file__).parents[2] / "scripts/gpu-check.sh",
        tmp_path,
        "bench",
        "tune",
    ]
    assert "finds no CUDA GPU" in subprocess.run(command, capture_output=True, text=True).stderr
    monkeypatch.setenv("TINY", "1")
    subprocess.run(command, capture_output=True, check=True)
    assert {"bench.json", "tune.json", "tiles.json"} < {path.name for path in tmp_path.iterdir()}
