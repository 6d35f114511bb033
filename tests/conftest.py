"""The fixtures and hooks that all tests share.

Kernels run on the GPU if there is one, and in the strict interpreter if not. With --compiled, their
PTX runs in the emulator instead, once for each architecture.
"""

import contextlib
import gc
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.marks import exhaustive
from tests.support.outcomes import Outcomes
from tests.support.threads import backward_in_a_worker

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

os.environ["CAPMOE_TILES"] = os.path.join(os.devnull, "none")  # this hides any tuned tiles
torch.set_num_threads(1)  # the tensors are small, and threads slow each other on busy cores
if not HAS_TRITON:
    collect_ignore = ["kernels", "bench/test_tune.py"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="run the kernels' PTX in the emulator")
    parser.addoption("--outcomes", help="append each test's outcome to this file, as it ends")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "exhaustive_if(**params): the cases with all these parameters are exhaustive"
    )
    if config.option.outcomes and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Outcomes(config.option.outcomes))
    if config.option.compiled:
        os.environ.pop("TRITON_INTERPRET", None)
    elif HAS_TRITON and not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"
        from tests.support import strict_interpreter

        strict_interpreter.install()


def pytest_ignore_collect(collection_path, config):
    if collection_path == Path(__file__).with_name("compiled") and not config.option.compiled:
        return True
    return None


def pytest_generate_tests(metafunc):
    compiled = metafunc.config.option.compiled
    if "target" in metafunc.fixturenames:
        backends = ["triton"] if compiled else ["torch", "triton"]
        metafunc.parametrize("target", backends, indirect=True)
    marks = metafunc.definition.iter_markers("parametrize")
    test_sets_arch = any("arch" in re.findall(r"\w+", str(mark.args[0])) for mark in marks)
    if compiled and "arch" in metafunc.fixturenames and not test_sets_arch:
        metafunc.parametrize("arch", [exhaustive(80), 90], ids="sm_{}".format)


@pytest.hookimpl(tryfirst=True)  # this must run before `-m` deselects anything
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params.items() if hasattr(item, "callspec") else ()
        conditions = [mark.kwargs.items() for mark in item.iter_markers("exhaustive_if")]
        if any(all(param in params for param in condition) for condition in conditions):
            item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    gc.freeze()  # otherwise each garbage collection would walk everything that was imported


def pytest_runtest_setup(item):
    compiled = item.config.option.compiled
    if item.get_closest_marker("gpu") and (compiled or not HAS_GPU):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and (compiled or HAS_GPU):
        pytest.skip("needs the interpreter, which runs where there is no GPU")


class Target(NamedTuple):
    backend: str
    device: str


@pytest.fixture(autouse=True, scope="session")
def temporary_cache(tmp_path_factory):
    os.environ["CAPMOE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def poisoned_memory():
    """Fills `torch.empty` with NaN or the largest integer, so a read of unwritten memory shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def arch():
    """The emulated architecture: 80 and 90 in turn with --compiled, unless the test names one."""
    return None


@pytest.fixture
def gpu(request, arch, poisoned_memory):
    """The emulated GPU, on which the Triton backend runs until the test ends."""
    if not request.config.option.compiled:
        pytest.skip("needs --compiled")
    from tests.support.emulator import emulate

    with emulate(arch) as emulated:
        yield emulated


@pytest.fixture
def kernels(request, arch, poisoned_memory):
    """The Triton backend: on a GPU, in the interpreter or in the emulator."""
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    from capmoe.kernels import launch

    launch._cache_entry.cache_clear()  # a test may change the tiles
    if request.config.option.compiled:
        request.getfixturevalue("gpu")
        return Target("triton", "cpu")
    return Target("triton", "cuda" if HAS_GPU else "cpu")


@pytest.fixture
def target(request, arch, poisoned_memory):
    """Each backend in turn, with its device as the default device.

    The interpreter is slow, so a test that is not about kernels is marked `triton_is_exhaustive`.
    """
    is_torch = request.param == "torch"
    target = Target("torch", "cpu") if is_torch else request.getfixturevalue("kernels")
    with torch.device(target.device):
        yield target


@pytest.fixture(params=["calling thread", "worker thread"])
def either_thread(request):
    """Runs the test twice: with backward in the calling thread, and in a worker as on CUDA."""
    with backward_in_a_worker() if request.param == "worker thread" else contextlib.nullcontext():
        yield
