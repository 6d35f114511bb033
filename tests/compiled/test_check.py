"""`capmoe check` on emulated GPUs: sound ones, and ones with a planted fault."""

import re
import subprocess
import sys

import pytest
import torch

from capmoe.bench import timing
from capmoe.bench.agreement import Trial, compare
from capmoe.bench.check import DEFAULT_CASES
from capmoe.cli import main
from tests.support.marks import exhaustive
from tests.support.small_check import on_the_cpu

SMALL = ["--shapes", "20,32,16,3,2"]


@pytest.fixture
def check(gpu, capsys):
    def run(*flags):
        with on_the_cpu():
            return main(["check", *flags]), capsys.readouterr().out

    return run


@pytest.mark.parametrize("arch", [exhaustive(80), 90])
def test_the_default_cases_pass(check):
    status, report = check()
    assert status == 0 and f"PASSED: all {len(DEFAULT_CASES)} cases" in report, report
    assert f"torch {torch.__version__}" in report


@pytest.mark.parametrize(
    "arch", [exhaustive(80), exhaustive(89), 90, exhaustive(100), exhaustive(120)]
)
def test_the_default_cases_go_through_tritons_own_launcher(arch):
    command = [sys.executable, "-m", "tests.support.launch_cases", str(arch)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    launches, descriptors = map(int, done.stdout.split())
    assert launches > 8 * len(DEFAULT_CASES) and (descriptors > 0) == (arch == 90)


@pytest.mark.parametrize("arch", [80])
def test_a_wrong_gradient_fails_and_is_named(check, gpu):
    def without_a_store(name, ptx):
        return re.sub(r".*st\.global.*\n", "", ptx, count=1) if "weight_grad" in name else ptx

    gpu.edit = without_a_store
    status, report = check(*SMALL)
    assert status == 1 and "FAILED: 3 of 4 cases" in report, report
    assert "the gradient of experts.down_proj is off" in report
    assert "the output is off" not in report


@pytest.mark.parametrize("arch", [90])
def test_slots_in_the_wrong_order_fail(check, monkeypatch):
    module = sys.modules["capmoe.kernels.routing.route_few"]
    constants = module._constants
    monkeypatch.setattr(module, "_constants", lambda *x: constants(*x) | {"BY_POSITION": True})
    status, report = check(*SMALL)
    assert status == 1 and "of the slots differ" in report, report


@pytest.mark.parametrize("arch", [90])
def test_bits_that_change_on_a_rerun_fail(check, gpu):
    def drifting(name, ptx):
        # The first routing kernel's log2(e) is a few roundings off.
        return ptx.replace("0f3FB8AA3B", "0f3FB8AA3F") if len(gpu.launches) == 1 else ptx

    gpu.edit = drifting
    status, report = check(*SMALL)
    assert status == 1 and "a rerun gives other bits for scores" in report, report
    assert "is off by" not in report


@pytest.mark.parametrize("arch", [90])
def test_a_race_that_shows_in_one_rerun_of_twenty_fails(arch):
    results = iter([0.0] * 21 + [1e-9])
    trial = Trial(lambda _: {"y": torch.tensor([1.0, next(results, 0.0)])}, torch.ones(1, 1), 1e-3)
    with on_the_cpu():
        outcome = compare(trial, max(case.reruns for case in DEFAULT_CASES))
    assert "a rerun gives other bits for y" in outcome.differences


@pytest.mark.parametrize("arch", [90])
def test_a_graph_that_replays_stale_results_fails(check, monkeypatch):
    def run_once(call):
        call()
        return lambda: None

    monkeypatch.setattr(timing, "graphed", run_once)
    status, report = check(*SMALL)
    assert status == 1 and report.count("a CUDA graph gives other bits") == 4, report


def test_without_a_gpu_it_gives_no_verdict(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 2
    said = capsys.readouterr()
    assert "torch finds none" in said.err and not said.out
