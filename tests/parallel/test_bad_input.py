"""Bad arguments and inputs raise on every rank, and leave the model unchanged."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from capmoe.parallel import expert_parallel, expert_parameters
from tests.parallel.ranks import on_ranks
from tests.parallel.reference import (
    Net,
    assert_same_step,
    batches,
    for_this_rank,
    mesh_1d,
    mesh_2d,
    moe,
    with_reference,
)


@contextlib.contextmanager
def refused(model, message, error=ValueError):
    def state():
        return [id(p) for p in model.parameters()], [dict(vars(m)) for m in model.modules()]

    before = state()
    with pytest.raises(error, match=message):
        yield
    assert state() == before


@on_ranks(2)
def test_bad_arguments_are_refused():
    model = Net()
    for options, error, message in [
        ({"mesh": dist.group.WORLD}, TypeError, "mesh must be a DeviceMesh, got ProcessGroup"),
        ({"dim": "tp"}, ValueError, "one of 'ep', 0, got 'tp'"),
        ({"dim": 1}, ValueError, "one of 'ep', 0, got 1"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be between 1 and"),
        ({"max_tokens": 8.0}, TypeError, "max_tokens must be an integer"),
    ]:
        with refused(model, message, error):
            expert_parallel(model, **{"mesh": mesh_1d(), **options})
    with pytest.raises(ValueError, match="Linear has no MoE layer"):
        expert_parallel(nn.Linear(2, 2), mesh_1d())
    with pytest.raises(ValueError, match="must have been through expert_parallel"):
        expert_parameters(model)


@on_ranks(4)
def test_a_mesh_that_does_not_fit_the_layers_is_refused():
    model = nn.Sequential(moe(8), moe(6))
    with refused(model, "divisible by the mesh dimension's 4 ranks, but layer '1' has 6"):
        expert_parallel(model, mesh_1d())
    with refused(model, "one of 'dp', 'ep', 0, 1, got None"):
        expert_parallel(model, mesh_2d())
    expert_parallel(model, mesh_2d(), dim="ep")
    with refused(model, "already sharded over dimension 1"):
        expert_parallel(model, mesh_2d(), dim="dp")


@on_ranks(2)
def test_experts_that_cannot_be_sharded_are_refused():
    for change, message in [
        (lambda e: e.add_module("adapter", nn.Linear(8, 8)), r"got adapter.weight \[8, 8\]"),
        (lambda e: e.register_parameter("gain", nn.Parameter(torch.ones(3))), r"got gain \[3\]"),
        (lambda e: e.register_buffer("scales", torch.ones(8)), "buffer scales"),
        (lambda e: e._parameters.clear(), "no parameters"),
        (lambda e: setattr(e, "forward", e.forward), "replaced their forward"),
    ]:
        model = Net()
        change(model.blocks[1].mlp.experts)
        with refused(model, f"'blocks.1.mlp' .Experts. cannot be sharded.*{message}"):
            expert_parallel(model, mesh_1d())


@on_ranks(2)
def test_expert_parallel_after_ddp_or_fsdp_is_refused():
    for model in (DistributedDataParallel(Net()), fully_shard(Net(), mesh=mesh_1d())):
        with refused(model, "must come before"):
            expert_parallel(model, mesh_1d())
    with refused(model, "is a DTensor already"):
        expert_parallel(model.blocks[0], mesh_1d())


@on_ranks(2)
def test_ddp_and_fsdp_raise_if_they_would_also_wrap_the_sharded_experts():
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=r"(?i)mesh"):
        fully_shard(expert_parallel(Net(), mesh_1d()), mesh=mesh_1d())
    model, reference = with_reference(Net())
    expert_parallel(model.blocks, mesh_1d())
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=r"DTensor|DeviceMesh"):
        DistributedDataParallel(model)
    wrapped = DistributedDataParallel(expert_parallel(model, mesh_1d()))
    assert_same_step(wrapped, reference, batches(), wrapped=True)


@on_ranks(4)
def test_a_mistake_on_one_rank_raises_on_all():
    is_different = dist.get_rank() == 3
    for model, max_tokens, message in [
        (nn.Linear(2, 2) if is_different else moe(), None, "no MoE layer"),
        (moe(7 if is_different else 8), None, "divisible"),
        (
            moe(4 if is_different else 8),
            None,
            r"same on all ranks.*\[8, 10, 6\].*\[4, 10, 6\].* on rank 3",
        ),
        (Net(depth=1 + is_different), None, "the MoE layers must be the same"),
        (
            moe(),
            8 + is_different,
            "max_tokens must be the same on all ranks, got 8 on rank 0 and 9 on",
        ),
        (moe(capacity_factor=1 + is_different), 8, "capacity_factor of the layer must be the same"),
    ]:
        with refused(model, message):
            expert_parallel(model, mesh_2d(), dim="ep", max_tokens=max_tokens)


@pytest.mark.parametrize("mesh", ["1d", "2d"])
@on_ranks(4)
def test_too_many_tokens_on_one_rank_raise_on_all(mesh):
    layer, reference = with_reference(moe(choice_bias=True))
    mesh = mesh_1d() if mesh == "1d" else mesh_2d()
    expert_parallel(layer, mesh, dim="ep", max_tokens=12)
    for too_many in (13, 300):
        with pytest.raises(ValueError, match=f"max_tokens = 12 .* got {too_many}"):
            layer(for_this_rank(batches((12, 0, 3, too_many))))
    assert layer.stats is None and not layer.expert_bias.load.any()
    assert_same_step(layer, reference, batches())

    before = list(map(id, layer.parameters()))
    expert_parallel(layer, mesh, dim="ep", max_tokens=13)
    assert list(map(id, layer.parameters())) == before
    assert_same_step(layer, reference, batches((12, 0, 3, 13)))


@on_ranks(2)
def test_ranks_must_agree_on_whether_the_input_requires_a_gradient():
    layer = expert_parallel(moe(), mesh_1d())
    with pytest.raises(ValueError, match="gradient on all ranks or on none"):
        layer(for_this_rank(batches()).requires_grad_(dist.get_rank() == 0))
