"""What importing capmoe loads, what it does without Triton, and the README's examples."""

import csv
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from capmoe.cli import main

ROOT = Path(__file__).parent.parent
SCRIPT = """
import json, os, sys

os.environ.pop("TRITON_INTERPRET", None)
import capmoe, torch

def triton_error():
    try:
        capmoe.route(torch.ones(3, 4), 1, 1.0, backend="triton")
    except RuntimeError as error:
        return str(error)

report = {"modules": list(sys.modules)}
sys.modules["triton"] = None
capmoe.MoE(4, 4, 2)(torch.ones(3, 4)).sum().backward()
report["error without triton"] = triton_error()
del sys.modules["triton"]
report["error on a cpu"] = triton_error()
print(json.dumps(report))
"""

pytestmark = pytest.mark.xdist_group("package")


@pytest.fixture(scope="module")
def report():
    """What the script observes in a new Python process."""
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_import_loads_nothing_heavy(report):
    heavy = {"triton", "matplotlib", "rich", "transformers", "capmoe.cli", "torch._dynamo"}
    assert not heavy.intersection(report["modules"])


def test_without_triton_the_default_backend_works_and_the_triton_backend_raises(report):
    assert "needs the triton package" in report["error without triton"]


def test_the_triton_backend_on_a_cpu_suggests_the_torch_backend(report):
    assert "backend='torch'" in report["error on a cpu"]


def test_the_readme_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    exec(example, {})
    assert "dropped" in capsys.readouterr().out


def test_the_readme_command_gives_the_readme_figures(tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text()
    (command,) = re.findall(r"^capmoe (\w+ --.*)", readme.replace("\\\n", ""), re.MULTILINE)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(command)) == 0
    rows = csv.DictReader(Path("out/granite/frontier.csv").read_text().splitlines())
    drops = [f"{100 * float(r['drop_rate']):.2g}" for r in rows if r["capacity_factor"] == "1.0"]
    assert drops == [*re.findall(r"^- with .* ([\d.]+)%", readme, re.MULTILINE), "0"]
