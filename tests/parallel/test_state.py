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
from tests.parallel.twins import (
    Net,
    assert_same_step,
    backward,
    batches,
    line,
    mine,
    moe,
    pair,
    square,
    whole,
)
from tests.support.compare import assert_same_bits


def initialised(layer, seed=1):
    layer.to_empty(device="cpu")
    torch.manual_seed(seed)
    layer.reset_parameters()
    return layer


@on_ranks(2, 4)
def test_experts_initialised_after_sharding_differ_and_are_those_of_one_process():
    layer = initialised(expert_parallel(moe(bias=True, device="meta"), line()))
    twin = initialised(moe(bias=True, device="meta"))
    for weight in layer.experts.parameters():
        assert len(whole(weight).unique(dim=0)) == 8
    assert_same_bits(map(whole, layer.parameters()), twin.parameters())
    assert_same_step(DistributedDataParallel(layer), twin, batches(), wrapped=True)


@pytest.mark.parametrize("how", ["replicas", "fsdp", "fsdp by rows", "both"])
@on_ranks(4)
def test_initialising_under_other_placements(how):
    layer = moe(4, device="meta")
    if how == "replicas":
        expert_parallel(layer, square(), dim="ep")
    elif how == "both":
        fully_shard(expert_parallel(layer, square()["ep"]).experts, mesh=square()["dp"])
    else:
        placement = Shard(0 if how == "fsdp" else 1)
        fully_shard(layer.experts, mesh=square(), shard_placement_fn=lambda _: placement)
    # Replicas follow the first, whatever their own seeds.
    initialised(layer, 1 if how == "both" or dist.get_rank() < 2 else 2)
    expected = initialised(moe(4, device="meta"))
    assert_same_bits(map(whole, layer.experts.parameters()), expected.experts.parameters())


@on_ranks(2)
def test_saved_on_two_ranks_and_loaded_on_one(tmp_path):
    layer = expert_parallel(moe(4), line())
    with torch.no_grad():
        for weight in layer.experts.parameters():
            for index, expert in enumerate(weight.to_local()):
                expert.fill_(2 * dist.get_rank() + index)
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
    alone = moe(4)
    dcp.load(alone.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    for weight in alone.experts.parameters():
        assert [expert.unique().tolist() for expert in weight] == [[0], [1], [2], [3]]


def trainer(seed):
    torch.manual_seed(seed)
    model = Net(choice_bias=True)
    if dist.get_world_size() == 2:
        wrapped = DistributedDataParallel(expert_parallel(model, line()))
    else:
        expert_parallel(model, line())
        wrapped = fully_shard(model, mesh=line(), ignored_params=expert_parameters(model))
    experts = expert_parameters(model)
    others = [parameter for parameter in model.parameters() if parameter not in experts]
    return wrapped, torch.optim.AdamW([{"params": experts}, {"params": others}], foreach=True)


def step_and_describe(model, optimizer):
    """With one batch for all ranks, a step does not depend on their number."""
    optimizer.zero_grad()
    backward(model, torch.linspace(-2, 2, 60, dtype=torch.float64).view(10, 6).sin())
    optimizer.step()
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


@on_ranks(2, 4)
def resume_or_save(folder):
    if (folder / "next.pt").exists():
        model, optimizer = trainer(seed=2)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        expected = torch.load(folder / "next.pt")
        torch.testing.assert_close(
            step_and_describe(model, optimizer), expected, rtol=0, atol=1e-12
        )
        return
    model, optimizer = trainer(seed=1)
    for _ in range(2):
        step_and_describe(model, optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder)
    expected = step_and_describe(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(expected, folder / "next.pt")


@pytest.mark.xdist_group("4-ranks")
@pytest.mark.parametrize("sizes", [(2, 4), (4, 2)])
def test_training_resumes_at_another_world_size(sizes, world_of, tmp_path):
    for size in sizes:
        world_of(size).run(__name__, "resume_or_save", {"folder": tmp_path})
        assert (tmp_path / "next.pt").exists()


@on_ranks(2)
def test_a_whole_state_dict_is_not_taken_for_a_shard():
    layer, twin = pair(moe())
    expert_parallel(layer, line())
    with pytest.raises(RuntimeError, match="DTensor"):
        layer.load_state_dict(twin.state_dict())
    layer.load_state_dict(twin.state_dict(), assign=True)
    with pytest.raises(TypeError, match="must stay a DTensor"):
        layer(mine(batches()))
