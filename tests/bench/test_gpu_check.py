"""scripts/gpu-check.sh: its order and its resuming with stand-in programs, then a rehearsal."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STAGES = ["check", "quick", "tests", "tune", "bench", "sanitize", "sweep"]
# Stands in for Python and the sanitizer. It notes each call, and fails those that match $FAIL.
STAND_IN = """#!/usr/bin/env bash
[[ $1 != -c ]] || { echo "$GPU"; exit; }
echo "tiles=$CAPMOE_TILES $*" >>calls
[[ $* != *--tune* ]] || echo "$WINNERS" >"$CAPMOE_TILES"
[[ $* != *$FAIL* ]] || exit "$STATUS"
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU timeout")


class Checkout:
    """A copy of the script and the kernels, whose files a test may change."""

    def __init__(self, root):
        self.root = root
        for folder in ("scripts", "capmoe/kernels"):
            shutil.copytree(ROOT / folder, root / folder)
        for folder in ("tests", "train", "bin"):
            (root / folder).mkdir()
        (root / "pyproject.toml").touch()
        for program in ("python3", "compute-sanitizer"):
            (root / "bin" / program).write_text(STAND_IN)
            (root / "bin" / program).chmod(0o755)

    def run(self, *stages, status=0, **variables):
        """The stages that ran. What they called is then in `calls`."""
        (self.root / "calls").write_text("")
        usual = {"GPU": "H100", "FAIL": "nothing", "STATUS": "1", "WINNERS": "a"}
        done = subprocess.run(
            ["bash", self.root / "scripts/gpu-check.sh", "out", *stages],
            env={"PATH": f"{self.root / 'bin'}:{os.environ['PATH']}", **usual, **variables},
            capture_output=True,
            text=True,
        )
        self.printed = done.stdout + done.stderr
        assert done.returncode == status, self.printed
        self.calls = (self.root / "calls").read_text().splitlines()
        return re.findall(r"^(\w+) (?:passed in|FAILED)", done.stdout, re.MULTILINE)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_the_order_and_what_each_stage_runs(checkout):
    assert checkout.run() == STAGES
    swept = ["train.sweep .*--backend triton", "train.sweep .*--backend torch", "train.compare"]
    expected = [
        "^tiles= -m capmoe check$",
        "^tiles= -m capmoe bench --out out/quick.json .*--baselines bound grouped_mm loop padded -",
        *["pytest .*--maxprocesses 8 --dist loadgroup"] * 2,
        "^tiles=out/tiles.json -m capmoe bench --tune",
        "^tiles=out/tiles.json -m capmoe bench --out out/bench.json --resume$",
        "--tool memcheck .*small_steps",
        "--tool racecheck .*small_steps",
        *swept * 2,
    ]
    for call, pattern in zip(checkout.calls, expected, strict=True):
        assert re.search(pattern, call)
    watched = re.search(r"regex=(\S+)", checkout.calls[6])[1]
    for kernel in ("up_kernel", "hidden_grad_kernel", "matvec_kernel", "matmat_kernel"):
        assert re.search(watched, kernel)
    assert not re.search(watched, "vectorized_elementwise_kernel")


def test_passed_stages_are_skipped_unless_named(checkout):
    assert checkout.run("tests", "bench") == ["tests", "bench"]
    assert "Without this check's tuning" in checkout.printed
    assert checkout.run() == [stage for stage in STAGES if stage != "tests"]
    assert checkout.run() == checkout.calls == []
    assert checkout.run("tests") == ["tests"] and len(checkout.calls) == 2


@pytest.mark.parametrize(("code", "message"), [("1", "FAILED after"), ("124", "run it again")])
def test_a_failed_stage_stops_no_other_and_goes_on_where_it_failed(checkout, code, message):
    assert checkout.run(FAIL="racecheck", STATUS=code, status=1) == STAGES
    assert message in checkout.printed
    assert checkout.run() == ["sanitize"]
    (call,) = checkout.calls
    assert "racecheck" in call


@pytest.mark.parametrize(
    ("stage", "call"),
    [("tests", "tests/kernels"), ("sweep", "--tolerance 0.01"), ("sweep", "--tolerance 0.1")],
)
def test_a_stage_that_passed_and_then_fails_in_any_part_is_not_done(checkout, stage, call):
    checkout.run()
    checkout.run(stage, FAIL=call, status=1)
    assert checkout.run() == [stage]


def test_other_code_another_gpu_or_a_rehearsal_does_not_count(checkout):
    checkout.run(TINY="1")
    assert checkout.run() == STAGES
    assert checkout.run(GPU="A100") == STAGES
    with (checkout.root / "capmoe/kernels/__init__.py").open("a") as file:
        file.write("# edited\n")
    assert checkout.run(GPU="A100") == STAGES


def test_new_tiles_are_benchmarked(checkout):
    checkout.run()
    checkout.run("tune", WINNERS="b")
    assert checkout.run() == ["bench"]


def test_results_are_resumed_only_by_an_unfinished_try_and_never_deleted(checkout):
    out = checkout.root / "out"
    checkout.run("bench", "sweep", FAIL="--out", status=1)
    results = [out / "bench.json", out / "sweep", out / "sweep-torch", out / "sweep-short"]
    for path in results:
        path.touch()
    checkout.run("bench", "sweep")
    assert all(path.exists() for path in results)
    checkout.run("bench", "sweep")
    for path in results:
        assert not path.exists() and list(out.glob(f"earlier/*/{path.name}"))


def test_bad_input_runs_nothing(checkout):
    assert checkout.run("bench", "all", status=2) == []
    assert "a stage must be one of check quick" in checkout.printed
    assert checkout.run(GPU="no GPU, torch 2", status=2) == []
    assert "finds no CUDA GPU" in checkout.printed


@pytest.mark.exhaustive
@pytest.mark.interpreter
def test_a_rehearsal_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    # The other stages run what the suite itself runs.
    command = ["bash", ROOT / "scripts/gpu-check.sh", tmp_path, "quick", "tune", "bench", "sweep"]
    assert "finds no CUDA GPU" in subprocess.run(command, capture_output=True, text=True).stderr
    monkeypatch.setenv("TINY", "1")
    subprocess.run(command, check=True)
    written = {path.name for path in tmp_path.iterdir()}
    assert {"quick.json", "tune.json", "tiles.json", "bench.json", "sweep", "sweep-torch"} < written
