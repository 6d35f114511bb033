"""Faults that only NCCL would show: the device that a collective uses, and CUDA graphs."""

import contextlib
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

import capmoe
from capmoe.core import ranks
from tests.parallel.ranks import on_ranks
from tests.parallel.reference import D, Net, gathered, moe
from tests.support.cuda_stand_ins import stand_ins


def enter_global_batch(model):
    with capmoe.global_batch(model):
        pass


JOBS = {
    "update_choice_bias": capmoe.update_choice_bias,
    "global_batch": enter_global_batch,
    "calibrate": lambda model: capmoe.calibrate(model, torch.randn(2, 16, D).double().unbind()),
    "place": lambda model: capmoe.place(model, torch.randn(2, 16, D).double().unbind(), 2),
}


class FakeGpu(str):
    """A device whose `type` is "cuda", but which torch treats as the CPU."""

    type = "cuda"


@pytest.mark.parametrize("job", JOBS)
@on_ranks(2)
def test_objects_are_gathered_on_the_layers_gpu_and_not_the_current_one(job):
    model, layer_gpu = Net(choice_bias=True, balance="global"), FakeGpu("cpu")
    current, used, all_gather_object = ["cuda:0"], [], dist.all_gather_object

    @contextlib.contextmanager
    def select(device):
        current.append(device)
        yield
        current.pop()

    def gather(*args):
        used.append(current[-1])
        all_gather_object(*args)

    with (
        mock.patch.object(capmoe.MoE, "compute_device", layer_gpu),
        mock.patch.object(torch.cuda, "device", select),
        mock.patch.object(dist, "all_gather_object", gather),
    ):
        JOBS[job](model)
    assert used and all(device is layer_gpu for device in used)


@on_ranks(2)
def test_the_fourth_bias_update_can_be_captured_in_a_cuda_graph():
    layer = moe(choice_bias=True)
    for _ in range(3):
        capmoe.update_choice_bias(layer)
    layer(torch.randn(16, D).double() + dist.get_rank())
    capturing = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}
    with stand_ins(), mock.patch.multiple(torch.cuda, **capturing):
        torch.cuda.set_sync_debug_mode("error")
        capmoe.update_choice_bias(layer)
    first, second = gathered(layer.gate.e_score_correction_bias)
    assert first.any() and torch.equal(first, second)

    layer.gate.weight.data += dist.get_rank()  # the deferred consistency check must still run
    with pytest.raises(ValueError, match="hold different MoE layers"):
        capmoe.update_choice_bias(layer)


def test_a_shard_that_fsdp_has_offloaded_computes_and_is_gathered_on_its_gpu(monkeypatch):
    """`CPUOffloadPolicy` keeps DTensors on the CPU, though their mesh is a CUDA mesh."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.Tensor, "full_tensor", lambda shard: shard, raising=False)
    with FakeTensorMode():
        layer = capmoe.MoE(8, 8, 4)
        layer.experts.down_proj.device_mesh = types.SimpleNamespace(device_type="cuda")
        assert layer.compute_device == torch.device("cuda", 1)
        with torch.no_grad():
            assert ranks.full_tensor(layer.experts.down_proj).device == layer.compute_device
