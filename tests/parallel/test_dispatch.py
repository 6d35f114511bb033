"""The all-to-all dispatcher: sharded experts give the outputs and gradients of one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import capmoe
from capmoe.core.records import ExpertWeights
from capmoe.ops.experts import run_experts
from capmoe.parallel import expert_parallel, expert_parameters
from tests.parallel.ranks import on_ranks
from tests.parallel.reference import (
    EXACT,
    D,
    Net,
    assert_same_step,
    average_plain_gradients,
    backward,
    batches,
    for_this_rank,
    gradients,
    mesh_1d,
    moe,
    with_reference,
)
from tests.support import strict_interpreter
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits
from tests.support.threads import backward_in_a_worker

# Without max_tokens, the ranks agree on the size of the messages in each call.
with_and_without_max_tokens = pytest.mark.parametrize("max_tokens", [None, 12])


def sharded(model, max_tokens=None):
    model, reference = with_reference(model)
    assert expert_parallel(model, mesh_1d(), max_tokens=max_tokens) is model
    return model, reference


@on_ranks(2, exhaustive=[4])
def test_each_rank_stores_only_its_own_experts():
    layer, reference = sharded(moe(bias=True))
    assert list(layer.state_dict()) == list(reference.state_dict())
    assert not isinstance(layer.gate.weight, DTensor)
    assert list(map(id, expert_parameters(layer))) == list(map(id, layer.experts.parameters()))
    for shard, unsharded in zip(
        layer.experts.parameters(), reference.experts.parameters(), strict=True
    ):
        assert shard.placements == (Shard(0),)
        assert torch.equal(shard.to_local(), for_this_rank(unsharded.chunk(dist.get_world_size())))
        assert (
            shard.to_local().untyped_storage().nbytes() == unsharded.nbytes // dist.get_world_size()
        )


@with_and_without_max_tokens
@on_ranks(2, 4)
def test_gradients_do_not_depend_on_the_number_of_ranks(max_tokens):
    layer, reference = sharded(moe(capacity_factor=None), max_tokens)
    x = torch.randn(12, D, dtype=torch.float64)
    layer(x.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    average_plain_gradients(layer)
    reference(x).square().mean().backward()
    assert_near(gradients(layer), gradients(reference), EXACT)


@with_and_without_max_tokens
@pytest.mark.parametrize("factor", [0.5, 1.25, None])
@on_ranks(2, 4)
def test_uneven_and_empty_batches_equal_one_process(factor, max_tokens):
    layer, reference = sharded(moe(capacity_factor=factor), max_tokens)
    for sizes in [(8, 12, 1, 7), (8, 0, 0, 3), (0, 0, 0, 0)]:
        assert_same_step(layer, reference, batches(sizes))


@with_and_without_max_tokens
@on_ranks(4, exhaustive=[2])
def test_every_option_equals_one_process(max_tokens):
    for options in [
        EVERY_OPTION | {"pools": 4},
        {"num_experts": dist.get_world_size(), "top_k": 2},
        {"top_k": 1, "activation": "relu", "bias": True},
        {"num_experts": 12, "top_k": 7, "priority": "position", "min_capacity": 9},
    ]:
        assert_same_step(*sharded(Net(**options), max_tokens), batches())


@with_and_without_max_tokens
@on_ranks(2, exhaustive=[4])
def test_rerouting_equals_one_process(max_tokens):
    layer, reference = sharded(moe(reroute=2), max_tokens)
    assert_same_step(layer, reference, batches((12, 12, 8, 12)))
    assert layer.stats.rerouted > 0


@with_and_without_max_tokens
@on_ranks(2, exhaustive=[4])
def test_nan_in_padding_changes_no_result(max_tokens):
    layer, reference = sharded(moe(reroute=1, bias=True, shared_hidden=3), max_tokens)
    xs = batches((12, 8, 4, 5))
    masks = [torch.arange(len(x)) % 3 > 0 for x in xs]
    masks[1][:] = False
    xs = [x.where(mask[:, None], torch.nan) for x, mask in zip(xs, masks, strict=True)]
    assert_same_step(layer, reference, xs, masks)


@with_and_without_max_tokens
@on_ranks(2)
def test_a_nan_token_changes_no_other_token(max_tokens):
    layer, reference = sharded(moe(), max_tokens)
    xs = batches()
    xs[0][0] = torch.nan
    (y, d_x), expected = backward(layer, for_this_rank(xs)), backward(reference, for_this_rank(xs))
    torch.testing.assert_close([y, d_x], expected, rtol=EXACT, atol=EXACT, equal_nan=True)
    assert y.isnan().any(1).sum() == (dist.get_rank() == 0)
    assert all(gradient.isfinite().all() for gradient in gradients(layer.experts))


@with_and_without_max_tokens
@on_ranks(2, exhaustive=[4])
def test_ranks_whose_experts_are_idle_get_zero_gradients(max_tokens):
    layer = moe(top_k=1, capacity_factor=None)
    with torch.no_grad():
        layer.gate.weight[0] = 10
    layer, reference = sharded(layer, max_tokens)
    assert_same_step(layer, reference, [x.abs() for x in batches()])
    assert layer.experts.down_proj.grad.to_local().any() == (dist.get_rank() == 0)


@on_ranks(2)
def test_the_factor_can_change_between_calls():
    layer, reference = sharded(moe(eval_capacity_factor=None), 12)
    for factor, training in [(0.5, True), (2.0, True), (0.5, False)]:
        for model in (layer, reference):
            model.train(training).capacity_factor = factor
        assert_same_step(layer, reference, batches())
    with torch.inference_mode():
        x = for_this_rank(batches())
        assert_near([layer(x)], [reference(x)], EXACT)


@with_and_without_max_tokens
@on_ranks(2)
def test_checkpointing_equals_one_process(max_tokens):
    xs = batches()
    masks = [torch.arange(len(x)) % 4 > 0 for x in xs]
    models = sharded(Net(checkpointed=True), max_tokens)
    assert_same_step(*models, xs, masks)
    with backward_in_a_worker():
        assert_same_step(*models, xs, masks)


@on_ranks(2)
def test_frozen_tied_and_copied_experts_equal_one_process():
    model = Net(depth=4)
    first, second, third, fourth = (block.mlp for block in model.blocks)
    first.experts.requires_grad_(False)
    third.experts = second.experts
    fourth.experts.down_proj = second.experts.down_proj
    model, reference = sharded(model, 12)
    assert len(expert_parameters(model)) == 5
    assert_same_step(copy.deepcopy(model), reference, batches())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_same_step(model, reference, batches())


class TransposedExperts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.first = nn.Parameter(experts.gate_up_proj.detach().mT)
        self.down_proj = nn.Parameter(experts.down_proj.detach().mT)

    def forward(self, batch):
        def compute(weights, plan):
            weights = ExpertWeights(weights.up.mT, weights.down.mT, None, None)
            return run_experts(batch.tokens, batch.gates, weights, plan, "swiglu", batch.backend)

        return batch.run(compute, ExpertWeights(self.first, self.down_proj, None, None))


@on_ranks(2)
def test_experts_of_another_class_and_weight_layout_can_be_sharded():
    layer, reference = with_reference(moe())
    layer.experts = TransposedExperts(layer.experts)
    expert_parallel(layer, mesh_1d())
    x = for_this_rank(batches())
    assert_near(backward(layer, x), backward(reference, x), EXACT)


@on_ranks(2)
def test_autocast_is_deterministic_and_near_one_process():
    layer, reference = sharded(moe(top_k=8, dtype=torch.float32), 300)
    xs = batches((300, 290), torch.float32)
    runs = []
    for _ in range(2):
        layer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            runs.append([*backward(layer, for_this_rank(xs)), *gradients(layer)])
    assert_same_bits(*runs)
    assert runs[0][0].dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_step(layer, reference, xs, tolerance=TOLERANCE[torch.bfloat16])


@pytest.mark.interpreter
@on_ranks(2)
def test_the_triton_backend_equals_one_process():
    pytest.importorskip("triton")
    strict_interpreter.install()  # the ranks inherit TRITON_INTERPRET, but not its patches
    layer, reference = sharded(moe(4, bias=True, reroute=1, dtype=torch.float32), 12)
    layer.backend = "triton"
    xs = batches((12, 0), torch.float32)
    assert_same_step(layer, reference, xs, tolerance=TOLERANCE[torch.float32])
    assert "up_kernel" in {launch.kernel for launch in strict_interpreter.LAUNCHES}


class OpRecorder(TorchDispatchMode):
    """Records the ops that a GPU would be asked to run. It does not look inside capmoe's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))

    def named(self, *words):
        return [args for op, args in self.calls if any(word in op.name() for word in words)]


@pytest.mark.parametrize("factor", [0.25, 1.25, None])
@on_ranks(2, exhaustive=[4])
def test_with_max_tokens_a_step_sends_each_token_to_a_rank_once_and_never_syncs(factor):
    ranks, (tokens, d, experts, top_k) = dist.get_world_size(), (32, 1024, 16, 8)
    layer = capmoe.MoE(d, 4, experts, top_k, factor, dtype=torch.bfloat16)
    expert_parallel(layer, mesh_1d(), max_tokens=tokens)
    with OpRecorder() as seen:
        backward(layer, torch.randn(tokens, d, dtype=torch.bfloat16))
    local = experts // ranks
    assignments = min(
        local * capmoe.expert_capacity(tokens, experts, factor, top_k), tokens * local
    )
    rows = ranks * min(assignments, tokens)
    sent = [args[0].nbytes for args in seen.named("all_to_all")]
    assert sorted(sent) == [rows * 4 * (2 * top_k + 1)] * 2 + [rows * d * 2] * 4
    assert sum(sent) <= 1.1 * 4 * rows * d * 2
    assert not seen.named("all_reduce", "allreduce", "all_gather", "allgather", "broadcast")
    assert not seen.named("_local_scalar_dense", "nonzero", "masked_select")
    assert not seen.named("index_add", "scatter_add", "index_put")


@on_ranks(2)
def test_unused_buffer_rows_are_not_computed():
    layer, _ = sharded(moe(), 100)
    with OpRecorder() as seen:
        layer(for_this_rank(batches()))
    (arguments,) = seen.named("capmoe::experts")
    computed, stats = arguments[8][-1].long(), capmoe.parallel.sum_stats(layer.stats)
    dist.all_reduce(computed)
    assert computed == stats.assignments - stats.dropped < len(arguments[0])


@on_ranks(2)
def test_the_shared_expert_runs_while_the_tokens_travel():
    layer, _ = sharded(moe(shared_hidden=3), 12)
    events = []
    layer.shared_expert.register_forward_hook(lambda *_: events.append("shared"))
    wait = AsyncCollectiveTensor.wait

    def record_wait(rows):
        events.append("tokens" if rows.shape[1] == D else "choices")
        return wait(rows)

    with mock.patch.object(AsyncCollectiveTensor, "wait", record_wait):
        layer(for_this_rank(batches()))
    assert events == ["choices", "shared", "tokens", "tokens"]


@with_and_without_max_tokens
@on_ranks(2)
def test_recompute_with_sequence_balance_and_replay_equals_one_process(max_tokens):
    layer, reference = sharded(moe(recompute=True, balance="sequence", pools=2), max_tokens)
    xs, choices = [x.view(2, 6, D) for x in batches((12, 12))], torch.rand(2, 6, 1, 8).topk(2)[1]
    with (
        capmoe.replay(layer, choices, allow_drops=True),
        capmoe.replay(reference, choices, allow_drops=True),
    ):
        assert_same_step(layer, reference, xs)
