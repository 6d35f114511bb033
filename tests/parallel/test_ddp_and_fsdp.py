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
from tests.parallel.reference import (
    EXACT,
    Net,
    assert_same_step,
    backward,
    backward_on_the_mean,
    batches,
    for_this_rank,
    full_tensor,
    gathered,
    gradients,
    mesh_1d,
    mesh_2d,
    moe,
    with_reference,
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
    expert_parallel(model, mesh_2d()["ep"], max_tokens=12)
    for block in model.blocks:
        fully_shard(block.mlp.experts, mesh=mesh_2d()["dp"])
    return fsdp(model, mesh_1d())


WRAPS = {
    "ddp": DistributedDataParallel,
    "fsdp": lambda model: fsdp(model, mesh_1d()),
    "ep+ddp": lambda model: DistributedDataParallel(expert_parallel(model, mesh_1d())),
    "ep+fsdp": lambda model: fsdp_beside_experts(
        expert_parallel(model, mesh_1d(), max_tokens=12), mesh_1d()
    ),
}
WRAPS_2D = {
    "ep+ddp": lambda model: DistributedDataParallel(
        expert_parallel(model, mesh_2d(), dim="ep", max_tokens=12)
    ),
    "ep+fsdp": lambda model: fsdp_beside_experts(
        expert_parallel(model, mesh_2d(), dim=0), mesh_1d()
    ),
    "ep+hsdp": lambda model: fsdp_beside_experts(
        expert_parallel(model, mesh_2d(), dim="ep"), mesh_2d()
    ),
    "ep+fsdp on experts": fsdp_on_experts_too,
}


def assert_same_training(wrap):
    model, reference = with_reference(Net(bias=True, **EVERY_OPTION | {"pools": 4}))
    wrapped = wrap(model)
    groups = [list(model.parameters())]
    if not model.blocks[0].mlp.dispatcher.is_local:
        experts = expert_parameters(model)
        groups = [experts, [p for p in model.parameters() if p not in experts]]
    # Adam divides by a gradient's size, so with a tiny eps it would magnify rounding.
    options = {"lr": 0.01, "eps": 0.01, "foreach": True}
    optimizers = [
        torch.optim.AdamW([{"params": group} for group in groups], **options),
        torch.optim.AdamW(reference.parameters(), **options),
    ]
    for sizes in [(12, 8, 0, 5), (0, 7, 12, 3)]:
        xs = batches(sizes)
        masks = [torch.arange(len(x)) % 5 < 4 for x in xs]
        assert_same_step(wrapped, reference, xs, masks, wrapped=True)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        assert norm > 0.5
        assert_near([clip_grad_norm_(model.parameters(), 0.5)], [norm], EXACT)
        for optimizer in optimizers:
            optimizer.step()
    assert_near(map(full_tensor, model.parameters()), reference.parameters(), EXACT)


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2, exhaustive=[4])
def test_training_equals_one_process(wrap):
    assert_same_training(WRAPS[wrap])


@pytest.mark.parametrize("wrap", WRAPS_2D)
@on_ranks(4)
def test_training_on_a_2d_mesh_equals_one_process(wrap):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the experts' gradients")
        assert_same_training(WRAPS_2D[wrap])


@on_ranks(4)
def test_expert_replicas_whose_gradients_are_not_averaged_give_a_warning():
    model = expert_parallel(Net(depth=1), mesh_2d()["ep"])
    with pytest.warns(UserWarning, match="2 ranks, of 4.*drift apart"):
        model(for_this_rank(batches()))


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2)
def test_idle_experts_under_checkpointing_equal_one_process(wrap):
    model = Net(checkpointed=True, top_k=1)
    for block in model.blocks:
        nn.init.zeros_(block.mlp.gate.weight)  # a tie goes to expert 0
    model, reference = with_reference(model)
    wrapped = WRAPS[wrap](model)
    for _ in range(2):  # DDP notices a missing gradient in the next step
        assert_same_step(wrapped, reference, batches(), wrapped=True)
    with backward_in_a_worker():
        assert_same_step(wrapped, reference, batches(), wrapped=True)
    assert not full_tensor(model.blocks[0].mlp.experts.down_proj.grad)[1:].any()


@on_ranks(4)
def test_ranks_with_different_seeds_start_from_rank_zeros_weights():
    torch.manual_seed(dist.get_rank())
    model = WRAPS_2D["ep+ddp"](Net())
    torch.manual_seed(0)
    assert_same_bits(map(full_tensor, model.parameters()), Net().parameters())


@pytest.mark.parametrize("experts_sharded", [False, True])
@on_ranks(2)
def test_the_experts_follow_the_mixed_precision_policy_of_fsdp(experts_sharded):
    model, reference = with_reference(Net(depth=1, dtype=torch.float32))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    if experts_sharded:
        fsdp_beside_experts(expert_parallel(model, mesh_1d()), mesh_1d(), mp_policy=policy)
    else:
        fsdp(model, mesh_1d(), mp_policy=policy)
    xs = batches(dtype=torch.bfloat16)
    actual = backward(model, for_this_rank(xs).float())
    expected = backward_on_the_mean(reference.bfloat16(), xs)
    assert actual[0].dtype == torch.bfloat16
    assert {gradient.dtype for gradient in gradients(model)} == {torch.float32}
    assert_near(
        [*actual, *gradients(model)], [*expected, *gradients(reference)], TOLERANCE[torch.bfloat16]
    )


@pytest.mark.parametrize("wrap", WRAPS)
@on_ranks(2, exhaustive=[4])
def test_the_choice_bias_counts_every_micro_batch_of_every_rank(wrap):
    model, reference = with_reference(Net(choice_bias=True, checkpointed=True))
    wrapped, rate = WRAPS[wrap](model), 2**-6
    for _ in range(2):
        model.zero_grad()
        reference.zero_grad()
        loads = torch.zeros(2, 8, dtype=torch.int64)
        # DDP sends rank 0's buffers to all before the pass that follows a synchronised one.
        for synchronised in (False, True, True):
            xs = batches((12, 8, 3, 5))
            no_sync = getattr(wrapped, "no_sync", contextlib.nullcontext)
            with contextlib.nullcontext() if synchronised else no_sync():
                backward(wrapped, for_this_rank(xs))
            for x in xs:
                backward(reference, x, scale=1 / len(xs))
                loads += torch.stack([block.mlp.stats.load for block in reference.blocks])
        assert_near(gradients(model), gradients(reference), EXACT)

        capmoe.update_choice_bias(wrapped, rate)
        for bias, load in zip(reference.buffers(), loads, strict=True):
            bias += rate * (load.double().mean() - load).sign()
        for biases in gathered(list(model.buffers())):
            assert_same_bits(biases, reference.buffers())
    assert all(bias.any() for bias in model.buffers())


@on_ranks(2)
def test_under_fsdp_the_output_can_be_changed_in_place():
    layer, reference = with_reference(moe())
    fully_shard(nn.Sequential(fully_shard(layer, mesh=mesh_1d())), mesh=mesh_1d())
    x = torch.randn(2, 5, layer.d_model, dtype=torch.float64)
    with warnings.catch_warnings(action="error"):
        for model in (layer, reference):
            model(x).add_(x).square().sum().backward()
    torch.testing.assert_close(gradients(layer), gradients(reference))
