import csv
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from capmoe.cli import main
from capmoe.sweep import store

ROOT = Path(__file__).parents[1]


def rows_in(folder):
    return list(csv.DictReader((folder / "frontier.csv").read_text().splitlines()))


def failure(capsys, *argv):
    try:
        code = main(argv)
    except SystemExit as stop:
        code = stop.code
    assert code == 2
    return capsys.readouterr().err


@pytest.fixture
def my_task(tmp_path, monkeypatch):
    """Write the example from docs/sweep.md to ./my_task.py in a new current directory."""
    manual = (ROOT / "docs" / "sweep.md").read_text("utf-8")
    path = tmp_path / "my_task.py"
    path.write_text(re.search(r"```python\n(# my_task\.py\n.*?)```", manual, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield path
    sys.modules.pop("my_task", None)


@pytest.mark.parametrize("seeds", ["1", pytest.param("3", marks=pytest.mark.exhaustive)])
def test_the_built_in_task_meets_the_limits_only_with_the_balance_loss(tmp_path, capsys, seeds):
    assert main(["sweep", "--out", str(tmp_path), "--factors", "1.1875", "--seeds", seeds]) == 0
    balanced, collapsed = rows_in(tmp_path)
    assert (balanced["variant"], balanced["capacity"]) == ("balanced", "38")
    assert int(balanced["batches"]) >= 100 and balanced["seeds"] == seeds
    assert float(balanced["worst_drop_rate"]) <= 0.02 and balanced["meets_gate"] == "True"
    assert float(collapsed["drop_rate"]) > 0.2
    assert "cost <= 1.2) is balanced, factor 1.1875" in capsys.readouterr().out
    assert "Where tokens are dropped" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.exhaustive
def test_a_real_sigint_prints_one_line_and_the_same_command_resumes(tmp_path, capsys):
    argv = ["sweep", "--out", str(tmp_path), "--variants", "balanced", "--factors", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "capmoe", *argv, "--seeds", "1000"],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background inherits SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("[1/1000]"))
        process.send_signal(signal.SIGINT)
        rest = [line for line in process.stderr if not line.startswith("[")]
    assert process.returncode == 130
    assert rest == ["capmoe: interrupted; finished runs are saved, and the same command resumes\n"]

    saved = store.load(tmp_path)
    assert main([*argv, "--seeds", "1"]) == 0
    assert "1 already finished" in capsys.readouterr().err
    assert store.load(tmp_path) == saved


def test_the_documented_task_runs_from_the_current_folder_and_edits_are_noticed(my_task, capsys):
    argv = ["sweep", "my_task:make", "--out", "out", "--seeds", "1", "--factors", "dropless"]
    assert main(argv) == 0
    assert [row["variant"] for row in rows_in(Path("out"))] == ["light", "heavy"]

    del sys.modules["my_task"]
    my_task.write_text(my_task.read_text().replace("1e-2", "1e-3"))
    assert "other settings (the task code changed)" in failure(capsys, *argv)
    assert "the task was 'Sine'" in failure(capsys, "sweep", "--out", "out")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("top_k=2", "top_k=9", r"top_k.*9.*\(my_task\.py, line \d+\)"),
        ("import torch", "import no_such_module", "cannot import.*no_such_module"),
        ("def make():", "def make(:", r"cannot import.*my_task\.py, line \d+"),
        ("def make():", "def other():", "no function 'make'"),
        ("return Task(", "return dict(", "must return a capmoe.sweep.Task, got dict"),
    ],
)
def test_a_broken_task_is_reported_without_a_traceback(my_task, capsys, old, new, message):
    my_task.write_text(my_task.read_text().replace(old, new))
    error = failure(capsys, "sweep", "my_task:make", "--out", "out")
    assert re.search(message, error.splitlines()[-1])
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--factors 0", "factors must be positive.*got 0"),
        ("--factors 1 -1", "factors must be positive.*got -1"),
        ("--factors nan", "factors must be positive.*got nan"),
        ("--factors 1,2", "--factors.*separated by spaces, got '1,2'"),
        ("--seeds 0", "seeds must be at least 1, got 0"),
        ("--variants fair", r"\['balanced', 'collapsed'\], got 'fair'"),
        ("--max-drop-rate 2", "max_drop_rate must be from 0 to 1.*got 2"),
        ("--max-cost 0", "max_cost must be.*got 0"),
        ("--colour", "unrecognized arguments: --colour"),
        ("--out my_task.py", "must be a folder, but my_task.py is a file"),
        ("my_task", "must be module:function.*got 'my_task'"),
        ("my_task.py:make", "must be module:function"),
        ("missing:make", "No module named 'missing'"),
    ],
)
def test_bad_input_is_one_line_before_anything_is_written(my_task, capsys, arguments, message):
    (line,) = failure(capsys, "sweep", "--out", "out", *arguments.split()).splitlines()
    assert re.search(message, line)
    assert not Path("out").exists()


def test_a_missing_subcommand_lists_the_choices(capsys):
    assert "sweep" in failure(capsys)
