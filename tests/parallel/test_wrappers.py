"""DDP and FSDP2, with and without sharded experts."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import capmoe
from capmoe.parallel import clip_grad_norm_, expert_parallel, expert_parameters
from tests.parallel.ranks import on_ranks
from tests.parallel.twins import (
    EXACT,
    Net,
    assert_same_step,
    backward,
    backward_on_the_mean,
    batches,
    gathered,
    gradients,
    line,
    mine,
    moe,
    pair,
    square,
    whole,
)
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits
from tests.support.threads import backward_in_a_worker


def fsdp(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp_beside_experts(model, mesh, **options):
    return fsdp(model, mesh, ignored_params=expert_parameters(model), **options)


def fsdp_on_experts_too(model):
    expert_parallel(model, square()["ep"], max_tokens=12)
    for block in model.blocks:
        fully_shard(block.mlp.experts, mesh=square()["dp"])
    return fsdp(model, line())


WRAPS = {
    "ddp": DistributedDataParallel,
    "fsdp": lambda model: fsdp(model, line()),
    "ep+ddp": lambda model: DistributedDataParallel(expert_parallel(model, line())),
    "ep+fsdp": lambda model: fsdp_beside_experts(
        expert_parallel(model, line(), max_tokens=12), line()
    ),
}
WRAPS_2D = {
    "ep+ddp": lambda model: DistributedDataParallel(
        expert_parallel(model, square(), dim="ep", max_tokens=12)
    ),
    "ep+fsdp": lambda model: fsdp_beside_experts(expert_parallel(model, square(), dim=0), line()),
    "ep+hsdp": lambda model: fsdp_beside_experts(
        expert_parallel(model, square(), dim="ep"), square()
    ),
    "ep+fsdp on experts": fsdp_on_experts_too,
}


def assert_same_training(wrap):
    model, twin = pair(Net(bias=True, **EVERY_OPTION | {"pools": 4}))
    wrapped = wrap(model)
    groups = [list(model.parameters())]
    if not model.blocks[0].mlp.dispatcher.is_local:
        experts = expert_parameters(model)
        groups = [experts, [p for p in model.parameters() if p not in experts]]
    # Adam divides by a gradient's size, so with a tiny eps it would magnify rounding.
    options = {"lr": 0.01, "eps": 0.01, "foreach": True}
    optimizers = [
        torch.optim.AdamW([{"params": group} for group in groups], **options),
        torch.optim.AdamW(twin.parameters(), **options),
    ]
    for sizes in [(12, 8, 0, 5), (0, 7, 12, 3)]:
        xs = batches(sizes)
        masks = [torch.arange(len(x)) % 5 < 4 for x in xs]
        assert_same_step(wrapped, twin, xs, masks, wrapped=True)
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        assert norm > 0.5
        assert_near([clip_grad_norm_(model.parameters(), 0.5)], [norm], EXACT)
        for optimizer in optimizers:
            optimizer.step()
    assert_near(map(whole, model.parameters()), twin.parameters(), EXACT)


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2, exhaustive=[4])
def test_training_equals_one_process(wrap):
    assert_same_training(WRAPS[wrap])


@pytest.mark.parametrize("wrap", WRAPS_2D)
@on_ranks(4)
def test_training_on_two_dimensions_equals_one_process(wrap):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the experts' gradients")
        assert_same_training(WRAPS_2D[wrap])


@on_ranks(4)
def test_copies_that_nothing_averages_are_warned_of():
    model = expert_parallel(Net(depth=1), square()["ep"])
    with pytest.warns(UserWarning, match="2 ranks, of 4.*drift apart"):
        model(mine(batches()))


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_idle_experts_and_checkpointing(wrap):
    model = Net(checkpointed=True, top_k=1)
    for block in model.blocks:
        nn.init.zeros_(block.mlp.gate.weight)  # a tie goes to expert 0
    model, twin = pair(model)
    wrapped = WRAPS[wrap](model)
    for _ in range(2):  # DDP notices a missing gradient in the next step
        assert_same_step(wrapped, twin, batches(), wrapped=True)
    with backward_in_a_worker():
        assert_same_step(wrapped, twin, batches(), wrapped=True)
    assert not whole(model.blocks[0].mlp.experts.down_proj.grad)[1:].any()


@on_ranks(4)
def test_ranks_with_different_seeds_start_from_the_first_ones_model():
    torch.manual_seed(dist.get_rank())
    model = WRAPS_2D["ep+ddp"](Net())
    torch.manual_seed(0)
    assert_same_bits(map(whole, model.parameters()), Net().parameters())


@pytest.mark.parametrize("experts_sharded", [False, True])
@on_ranks(2)
def test_the_experts_follow_fsdp_into_bf16(experts_sharded):
    model, twin = pair(Net(depth=1, dtype=torch.float32))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    if experts_sharded:
        fsdp_beside_experts(expert_parallel(model, line()), line(), mp_policy=policy)
    else:
        fsdp(model, line(), mp_policy=policy)
    xs = batches(dtype=torch.bfloat16)
    ours = backward(model, mine(xs).float())
    theirs = backward_on_the_mean(twin.bfloat16(), xs)
    assert ours[0].dtype == torch.bfloat16
    assert {gradient.dtype for gradient in gradients(model)} == {torch.float32}
    assert_near([*ours, *gradients(model)], [*theirs, *gradients(twin)], TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2, exhaustive=[4])
def test_the_choice_bias_counts_every_micro_batch_of_every_rank(wrap):
    model, twin = pair(Net(choice_bias=True, checkpointed=True))
    wrapped, rate = WRAPS[wrap](model), 2**-6
    for _ in range(2):
        model.zero_grad()
        twin.zero_grad()
        loads = torch.zeros(2, 8, dtype=torch.int64)
        # DDP sends rank 0's buffers to all before the pass that follows a synchronised one.
        for synchronised in (False, True, True):
            xs = batches((12, 8, 3, 5))
            quiet = getattr(wrapped, "no_sync", contextlib.nullcontext)
            with contextlib.nullcontext() if synchronised else quiet():
                backward(wrapped, mine(xs))
            for x in xs:
                backward(twin, x, scale=1 / len(xs))
                loads += torch.stack([block.mlp.stats.load for block in twin.blocks])
        assert_near(gradients(model), gradients(twin), EXACT)

        capmoe.update_choice_bias(wrapped, rate)
        for bias, load in zip(twin.buffers(), loads, strict=True):
            bias += rate * (load.double().mean() - load).sign()
        for biases in gathered(list(model.buffers())):
            assert_same_bits(biases, twin.buffers())
    assert all(bias.any() for bias in model.buffers())


@on_ranks(2)
def test_under_fsdp_the_output_can_be_changed_in_place():
    layer, twin = pair(moe())
    fully_shard(nn.Sequential(fully_shard(layer, mesh=line())), mesh=line())
    x = torch.randn(2, 5, layer.d_model, dtype=torch.float64)
    with warnings.catch_warnings(action="error"):
        for each in (layer, twin):
            each(x).add_(x).square().sum().backward()
    torch.testing.assert_close(
        *([whole(p.grad) for p in each.parameters()] for each in (layer, twin))
    )
