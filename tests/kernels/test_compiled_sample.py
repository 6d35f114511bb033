"""A few of the tests in tests/compiled, which need a process without the interpreter."""

import subprocess
import sys
from pathlib import Path

SAMPLE = [
    "test_experts.py::test_a_step_equals_the_torch_backend[sm_80-trailing piece]",
    "test_experts.py::test_a_step_equals_the_torch_backend[sm_90-trailing piece]",
]


def test_a_sample_of_the_compiled_kernels():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--compiled", *(f"tests/compiled/{t}" for t in SAMPLE)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and f"{len(SAMPLE)} passed" in done.stdout, done.stdout
