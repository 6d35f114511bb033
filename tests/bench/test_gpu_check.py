"""`make gpu-check` when commands hang, crash or run out of time, and a dry run of all of it."""

import importlib
import json
import os
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import pytest

from scripts import gpu_check
from scripts.gpu_stages import Step

ROOT = Path(__file__).parents[2]
HANG = "import time\ndef stuck_in_a_kernel(): time.sleep(600)\nstuck_in_a_kernel()"
KILLED = "def test_b(): os.kill(os.getpid(), 9)"
NO_GGUF = "import sys; sys.modules['gguf'] = None; pytest.importorskip('gguf')"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")


def python(code, seconds=60):
    return Step("a command", seconds, [sys.executable, "-c", code])


def files_in(out):
    with tarfile.open(out / "gpu-check.tar.gz") as archive:
        files = [member for member in archive if member.isfile()]
        return {file.name[2:]: archive.extractfile(file).read() for file in files}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A function that runs the given stages, and returns the exit status, verdicts and files."""

    def run(*flags, **stages):
        def steps_of(name, work, tiny):
            return stages[name](work) if callable(stages[name]) else stages[name]

        monkeypatch.setattr(gpu_check, "steps_of", steps_of)
        arguments = [tmp_path / "out", "--wheels", tmp_path, *flags, "--stages", *stages]
        status = gpu_check.main(list(map(str, arguments)))
        files = {name: text.decode() for name, text in files_in(tmp_path / "out").items()}
        return status, json.loads(files["verdicts.json"]), files

    return run


def test_a_hang_and_a_crash_leave_tracebacks_and_later_steps_still_run(run, tmp_path):
    crash = "import ctypes\ndef launch(): ctypes.string_at(0)\nlaunch()"
    status, verdicts, files = run(
        check=[python(HANG, 1)],
        bench=[python(crash), python("print('the second shape')")],
        sweep=[python("pass")],
        sanitize=[Step("memcheck", 5, ["no-such-sanitizer"])],
    )
    assert status == 1 and verdicts["sweep"].startswith("passed")
    assert "ran past 1 s" in verdicts["check"] and "stuck_in_a_kernel" in files["check.log"]
    assert "status -11" in verdicts["bench"] and "in launch" in files["bench.log"]
    assert "the second shape" in files["bench.log"] and "cannot run" in verdicts["sanitize"]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "gpu-check.tar.gz",
        "summary.md",
    }
    assert all(verdict in files["summary.md"] for verdict in verdicts.values())


def test_the_deadline_ends_even_a_command_that_ignores_signals_and_its_children(run, monkeypatch):
    stubborn = "import os, signal\nsignal.signal(signal.SIGABRT, signal.SIG_IGN)\n"
    stubborn += f"os.fork() or print('child', os.getpid())\n{HANG}"
    monkeypatch.setattr(gpu_check, "TRACEBACK_SECONDS", 0.2)
    limit = gpu_check.TRACEBACK_SECONDS + gpu_check.ARCHIVE_SECONDS + 1.5
    status, verdicts, files = run(
        "--limit", limit, check=[python(stubborn, 600)], bench=[python("")]
    )
    assert status == 1 and "ran past" in verdicts["check"] and "no time" in verdicts["bench"]
    child = Path("/proc", files["check.log"].split()[-1], "stat")
    time.sleep(0.2)
    assert not child.exists() or child.read_text().split()[2] == "Z"


@pytest.mark.parametrize(
    ("modules", "verdict", "detail"),
    [
        ([f"def test_a(): 1 / 0\n{KILLED}"], "FAILED: 0 passed and 1 failed", "ZeroDivision"),
        (["def test_a(): pytest.skip('no GPU')"], "FAILED: 0 passed", ""),
        (["def test_a(): pass", "pytest.importorskip('lost')"], "FAILED: test_1.py ran no", "lost"),
        (["def test_a(): pass", NO_GGUF], "passed: 1 passed", "gguf"),
    ],
    ids=["a failure and then a kill", "none ran", "a missing package", "no gguf"],
)  # fmt: skip
def test_the_verdict_on_tests(run, tmp_path, modules, verdict, detail):
    for number, code in enumerate(modules):
        (tmp_path / f"test_{number}.py").write_text(f"import os, pytest\n{code}")

    def steps(work):
        plugin = f"Outcomes({str(work / 'tests.jsonl')!r})"
        flags = ["--rootdir", str(tmp_path), "-c", os.devnull, str(tmp_path)]
        code = "import pytest\nfrom tests.support.outcomes import Outcomes\n"
        code += f"raise SystemExit(pytest.main({flags}, [{plugin}]))"
        return [python(code)._replace(env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})]

    _, verdicts, files = run(tests=steps)
    assert verdicts["tests"].startswith(verdict) and detail in files.get("tests.jsonl", "")


def test_running_tests_until_the_time_is_up_is_not_a_failure(run):
    def steps(work):
        passed = json.dumps({"test": "test_a", "outcome": "passed", "detail": ""})
        write = f"print({passed!r}, file=open({str(work / 'tests.jsonl')!r}, 'w'), flush=True)"
        return [python(f"{write}\n{HANG}", 1)]

    status, verdicts, _ = run(tests=steps)
    assert status == 0 and verdicts["tests"].startswith("passed: 1 passed and 0 failed before")


def test_a_second_command_adds_to_the_first_and_uses_the_tiles_that_passed(run, tmp_path):
    run(check=[python("print('The portable tiles pass: set CAPMOE_TILES=portable'); exit(1)")])
    first = (tmp_path / "out/gpu-check.tar.gz").read_bytes()
    tiles = [python("import os; print('with', os.environ['CAPMOE_TILES'])")]
    status, verdicts, files = run("--earlier", tmp_path / "out/gpu-check.tar.gz", bench=tiles)
    assert status == 0 and list(verdicts) == ["check", "bench"]
    assert "with portable" in files["bench.log"]
    assert [path.read_bytes() for path in tmp_path.glob("out/earlier-*")] == [first]
    assert "tiles.json" in run(bench=tiles)[2]["bench.log"]


def test_the_summary_names_the_optional_packages_that_are_missing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    (tmp_path / "liger_kernel.py").touch()
    status, _, files = run(check=[python("pass")])
    assert status == 0 and "gguf is not installed" in files["summary.md"]
    assert "Liger" not in files["summary.md"]
    (tmp_path / "liger_kernel.py").rename(tmp_path / "gguf.py")
    importlib.invalidate_caches()
    assert "Liger was not timed" in run(check=[python("pass")])[2]["summary.md"]


def test_a_wheel_is_installed_only_if_its_package_is_missing(run, tmp_path):
    for name in ("bundled", "pytest"):
        with zipfile.ZipFile(tmp_path / f"{name}-0.1-py3-none-any.whl", "w") as wheel:
            info = f"{name}-0.1.dist-info"
            wheel.writestr(f"{name}.py", "__version__ = '0.1'")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{info}/RECORD", "")
    code = "import pytest, bundled; assert bundled.__version__ == '0.1' != pytest.__version__"
    assert run(check=[python(code)])[0] == 0


@pytest.mark.exhaustive
@pytest.mark.interpreter
def test_a_dry_run_through_the_emulator(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    make = ["make", "TINY=1", "LIMIT=3000", f"OUT={tmp_path}", f"ANY_PYTHON={sys.executable}"]
    subprocess.run([*make, "gpu-check"], cwd=ROOT, check=True)
    subprocess.run([*make, "gpu-tune"], cwd=ROOT, check=True)
    files = files_in(tmp_path)
    assert {"tiles.json", "bench-tiny.json", "bench-tiny-tuned.json"} < files.keys()
    page = files["summary.md"].decode()
    assert page.count("| passed") == 7 and page.count(" apart") == 3 and "PASSED: all" in page
    assert "autocast: " in page and "step 4: loss" in page and len(page.splitlines()) < 80
