"""The command lines of gpu-check's sweep stage, at a tiny size, through the compiled kernels."""

import pytest

from capmoe.sweep import store
from capmoe.sweep.tasks.language.presets import PRESETS
from train import compare, sweep

# With no --text, it reads the source of Python's standard library.
FLAGS = "--no-control --seeds 1 --factors 1.0 --variants rerouted --preset tiny --device cpu"


def run_sweep(backend, out):
    assert sweep.main([*FLAGS.split(), "--backend", backend, "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run_sweep("torch", tmp_path_factory.mktemp("torch"))


def test_the_language_model_has_the_torch_backends_losses(reference, gpu, tmp_path):
    run_sweep("triton", tmp_path)
    assert compare.main([str(tmp_path), str(reference)]) == 0

    (record,) = store.load(tmp_path).records.values()
    assert record.point.drop_rate > 0 and record.point.reroute_rate > 0
    steps = PRESETS["tiny"].steps
    for kernel, count in {
        "up_kernel": steps + len(store.LOSSES),
        "hidden_grad_kernel": steps,
        "weight_grad_kernel": 2 * steps,
        "logit_grad_kernel": steps,
    }.items():
        assert gpu.launches.count(kernel) == count, kernel
    assert {"choose_kernel", "propose_kernel", "project_kernel", "combine_kernel"} < set(
        gpu.launches
    )
