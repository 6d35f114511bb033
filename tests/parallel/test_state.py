"""Initialising, saving and loading sharded experts."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from capmoe.parallel import expert_parallel, expert_parameters
from tests.parallel.ranks import on_ranks
from tests.parallel.reference import (
    Net,
    assert_same_step,
    backward,
    batches,
    for_this_rank,
    full_tensor,
    mesh_1d,
    mesh_2d,
    moe,
    with_reference,
)
from tests.support.compare import assert_same_bits
from tests.support.marks import exhaustive


def initialised(layer, seed=1):
    layer.to_empty(device="cpu")
    torch.manual_seed(seed)
    layer.reset_parameters()
    return layer


@on_ranks(2, exhaustive=[4])
def test_experts_initialised_after_sharding_are_distinct_and_equal_one_process():
    layer = initialised(expert_parallel(moe(bias=True, device="meta"), mesh_1d()))
    reference = initialised(moe(bias=True, device="meta"))
    for weight in layer.experts.parameters():
        assert len(full_tensor(weight).unique(dim=0)) == 8
    assert_same_bits(map(full_tensor, layer.parameters()), reference.parameters())
    assert_same_step(DistributedDataParallel(layer), reference, batches(), wrapped=True)


@on_ranks(2, exhaustive=[4])
def test_routers_and_shared_experts_initialised_under_fsdp_equal_one_process():
    options = {"bias": True, "shared_hidden": 5, "shared_gate": True, "device": "meta"}
    layer = expert_parallel(moe(**options), mesh_1d())
    fully_shard(layer, mesh=mesh_1d(), ignored_params=expert_parameters(layer))
    expected = initialised(moe(**options))
    assert_same_bits(map(full_tensor, initialised(layer).parameters()), expected.parameters())


@pytest.mark.parametrize("how", ["replicas", "fsdp", "fsdp by rows", "both"])
@on_ranks(4)
def test_initialising_under_replication_or_fsdp_equals_one_process(how):
    layer = moe(4, device="meta")
    if how == "replicas":
        expert_parallel(layer, mesh_2d(), dim="ep")
    elif how == "both":
        fully_shard(expert_parallel(layer, mesh_2d()["ep"]).experts, mesh=mesh_2d()["dp"])
    else:
        placement = Shard(0 if how == "fsdp" else 1)
        fully_shard(layer.experts, mesh=mesh_2d(), shard_placement_fn=lambda _: placement)
    # Replicas copy the first replica's weights, whatever their own seeds.
    initialised(layer, 1 if how == "both" or dist.get_rank() < 2 else 2)
    expected = initialised(moe(4, device="meta"))
    assert_same_bits(map(full_tensor, layer.experts.parameters()), expected.experts.parameters())


@on_ranks(2)
def test_a_checkpoint_from_two_ranks_loads_in_one_process(tmp_path):
    layer = expert_parallel(moe(4), mesh_1d())
    with torch.no_grad():
        for weight in layer.experts.parameters():
            for index, expert in enumerate(weight.to_local()):
                expert.fill_(2 * dist.get_rank() + index)
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
    unsharded = moe(4)
    dcp.load(unsharded.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    for weight in unsharded.experts.parameters():
        assert [expert.unique().tolist() for expert in weight] == [[0], [1], [2], [3]]


def model_and_optimizer(seed):
    torch.manual_seed(seed)
    model = Net(choice_bias=True)
    if dist.get_world_size() == 2:
        wrapped = DistributedDataParallel(expert_parallel(model, mesh_1d()))
    else:
        expert_parallel(model, mesh_1d())
        wrapped = fully_shard(model, mesh=mesh_1d(), ignored_params=expert_parameters(model))
    experts = expert_parameters(model)
    others = [parameter for parameter in model.parameters() if parameter not in experts]
    return wrapped, torch.optim.AdamW([{"params": experts}, {"params": others}], foreach=True)


def train_one_step(model, optimizer):
    """Returns the new state. All ranks take the same batch, so their number does not matter."""
    optimizer.zero_grad()
    backward(model, torch.linspace(-2, 2, 60, dtype=torch.float64).view(10, 6).sin())
    optimizer.step()
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


@on_ranks(2, 4)
def resume_or_save(folder):
    if (folder / "next.pt").exists():
        model, optimizer = model_and_optimizer(seed=2)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        expected = torch.load(folder / "next.pt")
        torch.testing.assert_close(train_one_step(model, optimizer), expected, rtol=0, atol=1e-12)
        return
    model, optimizer = model_and_optimizer(seed=1)
    for _ in range(2):
        train_one_step(model, optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder)
    expected = train_one_step(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(expected, folder / "next.pt")


@pytest.mark.xdist_group("4-ranks")
@pytest.mark.parametrize("sizes", [(2, 4), exhaustive((4, 2))])
def test_training_resumes_at_another_world_size(sizes, world_of, tmp_path):
    for size in sizes:
        world_of(size).run(__name__, "resume_or_save", {"folder": tmp_path})
        assert (tmp_path / "next.pt").exists()


@on_ranks(2)
def test_an_unsharded_state_dict_is_refused():
    layer, reference = with_reference(moe())
    expert_parallel(layer, mesh_1d())
    with pytest.raises(RuntimeError, match="DTensor"):
        layer.load_state_dict(reference.state_dict())
    layer.load_state_dict(reference.state_dict(), assign=True)
    with pytest.raises(TypeError, match="must stay a DTensor"):
        layer(for_this_rank(batches()))
