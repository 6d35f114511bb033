"""Every rank gets the error, and the model is as it was."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from capmoe.parallel import expert_parallel, expert_parameters
from tests.parallel.ranks import on_ranks
from tests.parallel.twins import Net, assert_same_step, batches, line, mine, moe, pair, square


@contextlib.contextmanager
def refused(model, message, error=ValueError):
    def state():
        return [id(p) for p in model.parameters()], [dict(vars(m)) for m in model.modules()]

    before = state()
    with pytest.raises(error, match=message):
        yield
    assert state() == before


@on_ranks(2)
def test_bad_arguments():
    model = Net()
    for options, error, message in [
        ({"mesh": dist.group.WORLD}, TypeError, "mesh must be a DeviceMesh, got ProcessGroup"),
        ({"dim": "tp"}, ValueError, "one of 'ep', 0, got 'tp'"),
        ({"dim": 1}, ValueError, "one of 'ep', 0, got 1"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be between 1 and"),
        ({"max_tokens": 8.0}, TypeError, "max_tokens must be an integer"),
    ]:
        with refused(model, message, error):
            expert_parallel(model, **{"mesh": line(), **options})
    with pytest.raises(ValueError, match="Linear has no MoE layer"):
        expert_parallel(nn.Linear(2, 2), line())
    with pytest.raises(ValueError, match="must have been through expert_parallel"):
        expert_parameters(model)


@on_ranks(4)
def test_a_mesh_that_does_not_fit():
    model = nn.Sequential(moe(8), moe(6))
    with refused(model, "divisible by the mesh dimension's 4 ranks, but layer '1' has 6"):
        expert_parallel(model, line())
    with refused(model, "one of 'dp', 'ep', 0, 1, got None"):
        expert_parallel(model, square())
    expert_parallel(model, square(), dim="ep")
    with refused(model, "already sharded over dimension 1"):
        expert_parallel(model, square(), dim="dp")


@on_ranks(2)
def test_unsupported_experts():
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
            expert_parallel(model, line())


@on_ranks(2)
def test_the_wrong_order():
    for model in (DistributedDataParallel(Net()), fully_shard(Net(), mesh=line())):
        with refused(model, "must come before"):
            expert_parallel(model, line())
    with refused(model, "is a DTensor already"):
        expert_parallel(model.blocks[0], line())


@on_ranks(2)
def test_wrappers_that_would_take_the_experts_raise():
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=r"(?i)mesh"):
        fully_shard(expert_parallel(Net(), line()), mesh=line())
    model, twin = pair(Net())
    expert_parallel(model.blocks, line())
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=r"DTensor|DeviceMesh"):
        DistributedDataParallel(model)
    wrapped = DistributedDataParallel(expert_parallel(model, line()))
    assert_same_step(wrapped, twin, batches(), wrapped=True)


@on_ranks(4)
def test_one_ranks_mistake_stops_all():
    odd = dist.get_rank() == 3
    for model, max_tokens, message in [
        (nn.Linear(2, 2) if odd else moe(), None, "no MoE layer"),
        (moe(7 if odd else 8), None, "divisible"),
        (moe(4 if odd else 8), None, r"same on all ranks.*\[8, 10, 6\].*\[4, 10, 6\].* on rank 3"),
        (Net(depth=1 + odd), None, "the MoE layers must be the same"),
        (moe(), 8 + odd, "max_tokens must be the same on all ranks, got 8 on rank 0 and 9 on"),
        (moe(capacity_factor=1 + odd), 8, "capacity_factor of the layer must be the same"),
    ]:
        with refused(model, message):
            expert_parallel(model, square(), dim="ep", max_tokens=max_tokens)


@pytest.mark.parametrize("mesh", ["line", "square"])
@on_ranks(4)
def test_too_many_tokens_on_one_rank_stop_all(mesh):
    layer, twin = pair(moe(choice_bias=True))
    mesh = line() if mesh == "line" else square()
    expert_parallel(layer, mesh, dim="ep", max_tokens=12)
    for too_many in (13, 300):
        with pytest.raises(ValueError, match=f"max_tokens = 12 .* got {too_many}"):
            layer(mine(batches((12, 0, 3, too_many))))
    assert layer.stats is None and not layer.expert_bias.load.any()
    assert_same_step(layer, twin, batches())

    before = list(map(id, layer.parameters()))
    expert_parallel(layer, mesh, dim="ep", max_tokens=13)
    assert list(map(id, layer.parameters())) == before
    assert_same_step(layer, twin, batches((12, 0, 3, 13)))


@on_ranks(2)
def test_ranks_that_disagree_on_the_inputs_gradient():
    layer = expert_parallel(moe(), line())
    with pytest.raises(ValueError, match="gradient on all ranks or on none"):
        layer(mine(batches()).requires_grad_(dist.get_rank() == 0))
