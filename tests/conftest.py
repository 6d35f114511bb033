"""Kernels run on the GPU if there is one, and in the strict interpreter if not."""

import importlib.util
import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

os.environ["CAPMOE_TILES"] = os.path.join(os.devnull, "none")  # not this machine's tuning
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if not HAS_TRITON:
    collect_ignore = ["kernels", "bench/test_tune.py"]
elif not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support import strict_interpreter

    strict_interpreter.install()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and HAS_GPU:
        pytest.skip("needs the interpreter, which runs where there is no GPU")


class Target(NamedTuple):
    backend: str
    device: str


@pytest.fixture
def poisoned_memory():
    """Fills `torch.empty` with NaN or the largest integer, so a read of unwritten memory shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def kernels(poisoned_memory):
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    return Target("triton", "cuda" if HAS_GPU else "cpu")


@pytest.fixture(params=["torch", "triton"])
def target(request, poisoned_memory):
    """Each backend in turn, with its device as the default one."""
    found = (
        Target("torch", "cpu") if request.param == "torch" else request.getfixturevalue("kernels")
    )
    with torch.device(found.device):
        yield found
