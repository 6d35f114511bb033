"""The verdicts on the speed targets, from synthetic times."""

import json
from pathlib import Path

import pytest
import torch

from capmoe.bench import baselines, cases, targets, timing
from capmoe.bench.shapes import BASELINES, SHAPES, Settings

H100 = {"gpu": "NVIDIA H100 80GB HBM3"}
TRAINING = "forward+backward"
SPEED = "speed over the best baseline"
DROPLESS = ("grouped_mm", "grouped_mm compiled", "mm loop", "transformers grouped_mm")


def case(shape, ratios, *, ms=1.0, tflops=1.0, step=TRAINING, **fields):
    results = {"capmoe": {"median_ms": ms, "ratio": 1.0, "tflops": tflops}}
    results |= {name: {"ratio": ratio} for name, ratio in ratios.items()}
    usual = {"what": "layer", "router": "balanced", "factor": None, "cuda_graph": False}
    return {"shape": SHAPES[shape]._asdict(), "pass": step, "results": results} | usual | fields


def layer(shape, dropless, padded=9.0):
    return [
        case(shape, dict.fromkeys(DROPLESS, 9.0) | {"mm loop": dropless}),
        case(shape, {"padded bmm": 9.0, "padded bmm compiled": padded}, factor=1.25),
    ]


def routing(ratios, **fields):
    return [
        case("qwen3", {"unfused": ratio}, what="routing", step=step, **fields)
        for step, ratio in zip(("forward", TRAINING), ratios, strict=True)
    ]


def outcome(measured, shape, what, environment=H100):
    judged = {(row.shape, row.what): row for row in targets.judge(measured, environment)}
    row = judged[shape, what]
    return row.verdict, row.value, *row.caveats


@pytest.mark.parametrize(
    ("shape", "limit"), [("fine", 1.25), ("qwen3", 1.25), ("wide", 1.25), ("mixtral", 1.0)]
)
def test_the_best_baseline_decides_whatever_its_capacity(shape, limit):
    below = limit - 0.01
    assert outcome(layer(shape, limit), shape, SPEED) == ("met", limit)
    assert outcome(layer(shape, below), shape, SPEED) == ("missed", below)
    assert outcome(layer(shape, limit, padded=below), shape, SPEED) == ("missed", below)


def test_other_shapes_passes_routers_and_contestants_do_not_count():
    others = [
        *layer("wide", 0.5),
        case("fine", {"mm loop": 0.5}, step="forward"),
        case("fine", {"mm loop": 0.5}, router="skewed"),
        case("fine", {cases.BOUND: 0.5, "liger": 0.5}),
    ]
    assert outcome(others, "fine", SPEED) == ("not measured", None)
    assert outcome([*others, *layer("fine", 2.0)], "fine", SPEED) == ("met", 2.0)


@pytest.mark.parametrize("gpu", ["NVIDIA H200", "NVIDIA H100 80GB HBM3 MIG 3g.40gb", None])
def test_a_verdict_names_other_hardware_and_missing_baselines(gpu, capsys):
    measured, environment = layer("fine", 2.0)[:1], {"gpu": gpu} if gpu else {}
    caveats = (
        f"measured on {gpu or 'CPU'}, not H100",
        "not compared with padded bmm, padded bmm compiled",
    )
    assert outcome(measured, "fine", SPEED, environment) == ("met", 2.0, *caveats)
    targets.print_verdicts(targets.judge(measured, environment))
    printed = capsys.readouterr().out
    assert "fine: {}\nfine: {}\n".format(*caveats) in printed


@pytest.mark.parametrize(("shape", "limit"), [("fine", 430), ("qwen3", 540), ("wide", 650)])
def test_tflops_are_those_of_the_dropless_step(shape, limit):
    for tflops, verdict in ((limit, "met"), (limit - 1, "missed")):
        measured = [case(shape, {}, tflops=tflops), case(shape, {}, tflops=1, factor=1.25)]
        assert outcome(measured, shape, "TFLOP/s") == (verdict, tflops)


def test_routing_is_judged_by_its_worse_pass():
    measured = routing((6, 4.9)) + routing((5, 7), cuda_graph=True)
    assert outcome(measured, "qwen3", "routing speed, eager") == ("missed", 4.9)
    assert outcome(measured, "qwen3", "routing speed, CUDA graph") == ("met", 5)
    assert outcome(measured[:1], "qwen3", "routing speed, eager") == ("not measured", None)


def test_an_upper_limit_is_met_up_to_its_value():
    collapse, factor = "routing time when collapsed", "time at factor 2.0 over 1.0"
    assert outcome(routing((1, 1)), "qwen3", collapse) == ("not measured", None)
    for excess, verdict in ((0, "met"), (0.01, "missed")):
        measured = routing((1, 1)) + routing((1, 1), router="collapsed", ms=2 + excess)
        measured.append(case("qwen3", {cases.DOUBLE_FACTOR: 1.03 + excess}, router="dealt"))
        assert outcome(measured, "qwen3", collapse) == (verdict, 2 + excess)
        assert outcome(measured, "qwen3", factor) == (verdict, 1.03 + excess)


@pytest.mark.parametrize("goal", [t for t in targets.TARGETS if t.hardware == "CPU"])
def test_the_manual_gives_the_committed_cpu_figures(goal):
    docs = Path(__file__).parents[2] / "docs"
    stored = json.loads((docs / "results/cpu.json").read_text())
    verdict, value = outcome(stored["cases"], goal.shape, goal.what, stored["environment"])
    row = f"{goal.what} | {goal.limit} | {value:.2f} | {verdict} |"
    assert row in (docs / "performance.md").read_text()


def test_a_full_run_measures_every_target(monkeypatch):
    """Renaming a contestant or a case must not leave a target unmeasured."""
    for name in SHAPES.keys() - {"host", "replicas"}:
        monkeypatch.setitem(SHAPES, name, SHAPES["tiny"])
    monkeypatch.setattr(Settings, "graphs", (False, True))
    monkeypatch.setattr(timing, "graphed", lambda step: step)
    monkeypatch.setattr(timing, "_sample", lambda *_: 1.0)
    monkeypatch.setattr(torch, "compile", lambda forward, **_: forward)
    monkeypatch.setattr(cases, "find_spec", lambda package: True)
    monkeypatch.setattr(baselines, "transformers_experts", lambda moe, _: baselines.mm_loop(moe))
    settings = Settings(
        device=torch.device("cpu"),
        dtype=torch.bfloat16,
        rounds=1,
        routers=["balanced", "collapsed"],
        baselines=BASELINES,
    )
    measured = list(cases.cases(SHAPES["tiny"], settings))
    for row in targets.judge(measured, H100):
        assert row.value is not None or row.shape in ("host", "replicas"), row
        assert not any("not compared" in caveat for caveat in row.caveats), row
