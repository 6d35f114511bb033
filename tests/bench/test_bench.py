import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import capmoe
from capmoe.bench import baselines, cases, floors, report, run, shapes, timing
from capmoe.cli import main

CPU = torch.device("cpu")
EAGER = [name for name in shapes.BASELINES if name not in ("compiled", "liger")]


def settings(routers, wanted):
    return shapes.Settings(
        device=CPU, dtype=torch.float32, rounds=1, routers=routers, baselines=wanted
    )


@pytest.fixture(autouse=True)
def single_calls(monkeypatch):
    monkeypatch.setattr(timing, "MAX_REPEATS", 1)


def test_every_baseline_computes_the_same_function():
    measured = list(cases.cases(shapes.SHAPES["tiny"], settings(shapes.ROUTERS, EAGER)))
    assert not any(case["not_timed"] for case in measured)
    for what in ("autocast", "autocast from bf16"):
        (autocast,) = [case for case in measured if case["what"] == what]
        assert list(autocast["results"]) == ["capmoe", "grouped_mm", "mm loop", "capmoe in bf16"]
        assert 1e-4 < autocast["results"]["grouped_mm"]["error"] < 2e-2  # it computes in bf16
        measured.remove(autocast)
    errors = defaultdict(list)
    for case in measured:
        for name, row in case["results"].items():
            errors[name].append(row["error"])
    assert set(errors.pop(cases.BOUND)) == {None}
    for name in ("grouped_mm", "mm loop", "padded bmm", "unfused"):
        assert len(errors[name]) == 6  # three routers, and two passes
    assert len(errors["capmoe at factor 2.0"]) == 1
    for name, values in errors.items():
        assert all(error < 1e-5 for error in values), name
    assert [case["drop_rate"] for case in measured if case["router"] == "dealt"] == [0]


def test_a_baseline_that_differs_is_not_timed(monkeypatch):
    monkeypatch.setattr(baselines, "grouped_mm", lambda layer: lambda x: 1.1 * layer(x))
    case = next(cases.layer_cases(shapes.SHAPES["tiny"], settings(["balanced"], ["grouped_mm"])))
    assert list(case["results"]) == ["capmoe"]
    assert "differs from capmoe" in case["not_timed"]["grouped_mm"]


def test_tflops_count_only_the_kept_assignments():
    *_, case = cases.layer_cases(shapes.SHAPES["tiny"], settings(["collapsed"], ["padded"]))
    assert case["drop_rate"] == 0.375  # two experts keep 50 of 80 each
    for row in case["results"].values():
        assert row["tflops"] * 1e9 * row["median_ms"] == pytest.approx(18 * 32 * 16 * 100)


def test_the_routers_give_balanced_skewed_and_collapsed_loads():
    layer, x = shapes.make_layer(shapes.Shape(4096, 256, 8, 32, 4), CPU, torch.float32)
    busiest = []
    for router in shapes.ROUTERS:
        shapes.set_router(layer, router)
        layer(x)
        busiest.append(capmoe.stats(layer).load.max().item() / 512)
    assert busiest[0] < 1.4 and 3 < busiest[1] < 6 and busiest[2] == 8


def test_timing_alternates_the_order_and_takes_medians(monkeypatch):
    order, clock = [], {"a": iter([50, 1, 9, 2]), "b": iter([50, 4, 5, 6])}

    def sample(call, repeats, device):
        order.append(call)
        return next(clock[call])

    monkeypatch.setattr(timing, "_sample", sample)
    assert timing.interleaved({"a": "a", "b": "b"}, 3, CPU) == {
        "a": {"median_ms": 2, "min_ms": 1, "max_ms": 9, "ratio": 1},
        "b": {"median_ms": 5, "min_ms": 4, "max_ms": 6, "ratio": 2.5},
    }
    assert "".join(order) == "ababbaab"


@pytest.mark.parametrize(("host_ms", "gpu_ms", "expected"), [(1, 20, 20), (3, 1, 3)])
def test_a_gpu_sample_starts_with_a_full_queue(host_ms, gpu_ms, expected, monkeypatch):
    """On a simulated GPU, a step takes as long as the slower of the host and the GPU."""
    clocks = {"host": 0, "gpu": 0}

    def step():
        clocks["host"] += host_ms
        clocks["gpu"] = max(clocks.values()) + gpu_ms

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self):
            self.time = max(clocks.values())

        def synchronize(self):
            clocks["host"] = self.time

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    time = timing.interleaved({"step": step}, 3, torch.device("cuda"))["step"]
    assert time["min_ms"] == time["max_ms"] == expected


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
    assert {target["verdict"] for target in stored["targets"]} == {"not measured"}
    printed = capsys.readouterr().out
    assert "mm loop" in printed and printed.count("not measured") == len(stored["targets"])


def test_nothing_is_timed_after_the_profiler_has_run(monkeypatch):
    events, sample = [], timing._sample
    monkeypatch.setattr(timing, "_sample", lambda *args: events.append("time") or sample(*args))
    monkeypatch.setattr(timing, "kernel_times", lambda *_: events.append("profile") or {})
    floors.peak_rates.cache_clear()
    flags = ["--routers", "balanced", "--baselines", "--rounds", "1"]
    assert main(["bench", "--shapes", "70,8,8,4,2", "4,8,8,4,2", *flags]) == 0
    assert events[events.index("profile") :] == ["profile"] * 2


def test_the_floors_at_qwen3():
    h100 = 797e9, 2.8e9  # FLOPs and bytes in a millisecond
    measured = floors.floors(shapes.SHAPES["qwen3"], 2, h100)
    expected = {
        "up": [2.07],
        "project": [1.035, 2.07],
        "combine": [0.431] * 2,
        "hidden_grad": [1.035],
    }
    for name, times in expected.items():
        assert measured[f"{name}_kernel"] == pytest.approx(times, rel=0.01)


def test_a_kernel_has_no_floor_if_torch_ran_one_of_its_stages(monkeypatch):
    launches = {"project_kernel": [1.0, 2.0], "gemm": [3.0], "weight_grad_kernel": [4.0]}
    monkeypatch.setattr(timing, "kernel_times", lambda *_: launches)
    case = {"shape": shapes.SHAPES["tiny"]._asdict(), "pass": "forward+backward"}
    floors.profile(case, settings([], []))
    assert [ms for _, ms in case["kernels"]] == [1, 2, 3, 4]
    assert [floor is not None for floor in case["floors"]] == [True, True, False, False]


@pytest.mark.interpreter
def test_the_hosts_time_is_reported_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert main(["bench", "--shapes", "host", "--rounds", "1", "--out", f"{tmp_path}/b.json"]) == 0
    (case,) = json.loads((tmp_path / "b.json").read_text())["cases"]
    assert list(case["results"]) == ["capmoe", "four empty launches"], case["not_timed"]
    targets = json.loads((tmp_path / "b.json").read_text())["targets"]
    (target,) = (target for target in targets if target["shape"] == "host")
    assert target["value"] * case["results"]["four empty launches"]["ratio"] == pytest.approx(
        1, 0.01
    )


def test_decoding_is_timed_eagerly_and_under_a_graph(monkeypatch):
    captured = []
    monkeypatch.setattr(shapes.Settings, "graphs", (False, True))  # as on a GPU
    monkeypatch.setattr(timing, "graphed", lambda step: captured.append(step) or step)
    measured = cases.cases(
        shapes.Shape(4, 32, 16, 4, 2), settings(["skewed"], ["grouped_mm", "loop"])
    )
    eager = next(measured)
    assert (eager["cuda_graph"], len(captured)) == (False, 0)
    assert list(eager["results"]) == ["capmoe", "grouped_mm", "mm loop"]
    (graphed,) = measured
    assert (graphed["cuda_graph"], len(captured)) == (True, 2)
    assert list(graphed["results"]) == ["capmoe", "grouped_mm"]


def test_decoding_is_timed_on_the_fast_path(monkeypatch):
    results, decode = [], capmoe.MoE.fast_path

    def recording(*arguments):
        results.append(decode(*arguments))
        return results[-1]

    monkeypatch.setattr(capmoe.MoE, "fast_path", staticmethod(recording))
    (case,) = cases.cases(shapes.Shape(4, 32, 16, 4, 2), settings(["balanced"], []))
    assert results and all(result is not None for result in results)
    row = case["results"]["capmoe"]
    assert row["tflops"] * 1e9 * row["median_ms"] == pytest.approx(6 * 32 * 16 * 8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the results are a CPU's")
def test_the_committed_results_can_be_resumed(tmp_path, monkeypatch, capsys):
    out = shutil.copy(Path(__file__).parents[2] / "docs/results/cpu.json", tmp_path)
    stored = json.loads(Path(out).read_text())
    monkeypatch.setattr(report, "environment", lambda _: dict(stored["environment"]))
    monkeypatch.setattr(report, "installed_version", stored["environment"].get)
    flags = ["--routers", *stored["routers"], "--baselines", *stored["baselines"]]
    assert main(["bench", *flags, "--rounds", str(stored["rounds"]), "--out", out, "--resume"]) == 0
    assert "Keeping 4 finished shape(s)" in capsys.readouterr().out


def test_resuming_keeps_finished_shapes_and_repeats_an_interrupted_one(
    tmp_path, monkeypatch, capsys
):
    out, started = tmp_path / "bench.json", []
    argv = ["bench", "--shapes", "1,8,8,4,2", "2,8,8,4,2", "--routers", "skewed", "collapsed"]
    argv += ["--baselines", "--rounds", "1", "--out", str(out), "--resume"]

    def interrupted_once(shape, settings):
        started.append(shape.tokens)
        for case in cases.cases(shape, settings):
            yield case
            if started == [1, 2]:
                raise KeyboardInterrupt

    monkeypatch.setattr(run, "cases", interrupted_once)
    assert main(argv) == 130
    before = json.loads(out.read_text())["cases"]
    assert main(argv) == 0
    after = json.loads(out.read_text())["cases"]
    assert started == [1, 2, 2] and len(before) == 3 and after[:2] == before[:2]
    assert [case["shape"]["tokens"] for case in after] == [1, 1, 2, 2]

    assert main([*argv, "--rounds", "2"]) == 2
    assert "--resume needs the same rounds" in capsys.readouterr().err
    out.write_text('{"format_version": 1, "cases": []}')
    assert main(argv) == 2
    assert "--resume cannot go on from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shapes", "qwen"], "--shapes must be among fine, qwen3"),
        (["--shapes", "8,8,8,4,5"], "top_k must be at most num_experts (4), got 5"),
        (["--shapes", "0,8,8,4,2"], "tokens must be at least 1, got 0"),
        (["--rounds", "0"], "--rounds must be at least 1, got 0"),
        (["--out", "."], "--out must be a file"),
        (["--resume"], "--resume needs --out"),
    ],
)
def test_bad_input_is_one_line(flags, message, capsys):
    assert main(["bench", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.exhaustive
def test_replicas_are_timed_on_two_ranks(tmp_path):
    out = tmp_path / "b.json"
    assert main(["bench", "--shapes", "replicas", "--rounds", "1", "--out", str(out)]) == 0
    report = json.loads(out.read_text())
    results = report["cases"][0]["results"]
    assert results["capmoe"]["busiest_device"] == 1
    assert results["no replicas"]["busiest_device"] == pytest.approx(1.6, abs=0.03)
    assert report["targets"][-1]["value"] > 0
