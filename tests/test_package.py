import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_import_loads_nothing_heavy():
    loaded = run("import sys, capmoe; print(*sys.modules)").split()
    heavy = {"triton", "matplotlib", "rich", "transformers", "capmoe.cli", "torch._dynamo"}
    assert not heavy.intersection(loaded)


def test_works_without_triton_and_never_falls_back():
    output = run(
        "import sys; sys.modules['triton'] = None\n"
        "import torch, capmoe\n"
        "capmoe.MoE(4, 4, 2)(torch.ones(3, 4)).sum().backward()\n"
        "try: capmoe.route(torch.ones(3, 4), 1, 1.0, backend='triton')\n"
        "except RuntimeError as error: print(error)"
    )
    assert "needs the triton package" in output


def test_triton_on_a_cpu_says_what_it_needs():
    output = run(
        "import os; os.environ.pop('TRITON_INTERPRET', None)\n"
        "import torch, capmoe\n"
        "try: capmoe.route(torch.ones(3, 4), 1, 1.0, backend='triton')\n"
        "except RuntimeError as error: print(error)"
    )
    assert "backend='torch'" in output


def test_the_readme_example_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "dropped" in run(example)
