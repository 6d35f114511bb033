"""`capmoe check` when a case hangs, crashes or differs. tests/compiled has the real cases."""

import ctypes
import os
import time

import pytest
import torch

pytest.importorskip("triton")

from capmoe.bench import check
from capmoe.bench.agreement import Outcome
from capmoe.bench.shapes import Shape
from capmoe.cli import main
from capmoe.kernels import tiles
from capmoe.kernels.device import dot_precision
from capmoe.kernels.tiles.matmul import Problem

pytestmark = pytest.mark.interpreter
PROBLEM = Problem(90, 2, 4096, 4096, 8, "swiglu", False, 1024)
CASES = [check.Case(Shape(8, 8, 8, 2, 1), dtype) for dtype in (None, torch.float16, torch.float32)]
AGREES = Outcome(0.0, [])


@pytest.fixture
def run(monkeypatch, capfd):
    def run(compare):
        monkeypatch.setattr(check, "DEFAULT_CASES", CASES)
        monkeypatch.setattr(check, "find_gpu", lambda: torch.device("cpu"))
        monkeypatch.setattr(check.Case, "trial", lambda case, device: case)
        monkeypatch.setattr(check, "compare", lambda case, reruns: compare(case))
        return main(["check", "--case-seconds", "2"]), *capfd.readouterr()

    return run


def hang():
    time.sleep(600)


@pytest.mark.parametrize(
    ("fault", "reason", "trace"),
    [
        (hang, "gave no result in 2 s", "in hang"),
        (lambda: os.kill(os.getpid(), 9), "crashed with exit status -9", ""),
        (lambda: ctypes.CDLL("none"), "OSError", "Traceback"),
        (lambda: Outcome(1.0, ["the output is off"]), "the output is off", ""),
    ],
)
def test_a_fault_in_hoppers_tiles_fails_one_case_and_advises_portable_tiles(
    run, fault, reason, trace
):
    def compare(case):
        uses_hopper_tiles = tiles.matmul_tiles(PROBLEM) != tiles.PORTABLE
        return fault() if uses_hopper_tiles and case.dtype == torch.float16 else AGREES

    status, report, errors = run(compare)
    assert status == 1 and reason in report and trace in errors
    assert f"FAILED: 1 of {len(CASES)} cases" in report
    assert "The portable tiles pass: set CAPMOE_TILES=portable" in report


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["routing", "a layer"])
def test_a_fault_that_no_tiles_fix_advises_the_torch_backend(run, dtype):
    status, report, _ = run(lambda case: Outcome(1.0, ["off"]) if case.dtype == dtype else AGREES)
    assert status == 1 and "Use backend='torch'" in report and "tiles pass" not in report


def test_fp32_is_compared_in_fp32_where_tf32_is_on(run):
    def compare(case):
        exact = dot_precision(torch.float32) == "ieee" and not torch.backends.cuda.matmul.allow_tf32
        return AGREES if exact else Outcome(1.0, ["TF32"])

    torch.set_float32_matmul_precision("high")
    try:
        assert run(compare)[0] == 0
    finally:
        torch.set_float32_matmul_precision("highest")
