"""Global balance, summed gradients, pipelines, sharded sequences and torchtitan."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import capmoe
from capmoe.parallel import expert_parallel, expert_parameters
from tests.parallel.ranks import ROOT, on_ranks, torchrun
from tests.parallel.reference import (
    EXACT,
    Block,
    D,
    Net,
    backward,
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
from tests.support.compare import assert_near
from tests.support.marks import exhaustive


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_the_global_loss_uses_all_ranks_loads_and_this_ranks_probabilities(compiled):
    layer, loads = moe(balance="global", z_weight=0), 0

    def loss_of(x):
        layer(x)
        return capmoe.aux_loss(layer)

    torch.compiler.reset()
    loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True) if compiled else loss_of
    with capmoe.global_batch(layer):
        for x in (for_this_rank(batches((12, 8))) for _ in range(2)):
            (loss := loss_of(x)).backward()
            loads += sum(gathered(layer.stats.load))
            expected = 0.5 * 8 * layer.gate(x).softmax(1).mean(0).dot(loads.double() / loads.sum())
            assert_near([loss], [expected], EXACT)


@pytest.mark.parametrize("same_names", [False, True])
@on_ranks(2)
def test_summing_loads_over_ranks_that_hold_different_layers_is_refused(same_names):
    torch.manual_seed(dist.get_rank())
    name = "layer" if same_names else f"layer{dist.get_rank()}"
    stage = nn.Sequential()
    stage.add_module(name, layer := moe(choice_bias=True, balance="global"))
    xs, single_rank_group = batches(), for_this_rank([dist.new_group([rank]) for rank in range(2)])
    for call in (
        capmoe.update_choice_bias,
        lambda stage, **group: capmoe.global_batch(stage, **group).__enter__(),
        lambda stage, **group: capmoe.calibrate(stage, xs, **group),
        lambda stage, **group: capmoe.place(stage, xs, 2, **group),
    ):
        layer(xs[0])
        with pytest.raises(ValueError, match="hold different MoE layers"):
            call(stage)
        call(stage, group=single_rank_group)


@on_ranks(2)
def test_stages_that_started_from_the_same_weights_are_refused_once_they_differ():
    torch.manual_seed(0)
    layer = moe(choice_bias=True)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-3)
    layer(for_this_rank(batches())).square().sum().backward()
    capmoe.update_choice_bias(layer)
    optimizer.step()
    with pytest.raises(ValueError, match="hold different MoE layers"):
        capmoe.update_choice_bias(layer)


@pytest.mark.parametrize("placement", [Shard(1), Replicate()], ids=str)
@on_ranks(2)
def test_gradient_divisor_1_sums_the_gradients_of_ranks_that_share_one_loss(placement):
    layer, reference = with_reference(moe(capacity_factor=None))
    expert_parallel(layer, mesh_1d(), gradient_divisor=1.0)
    x, mask = torch.randn(2, 6, D, dtype=torch.float64), torch.rand(2, 6) > 0.2
    with capmoe.padding_mask(layer, distribute_tensor(mask, mesh_1d(), [placement])):
        layer(distribute_tensor(x, mesh_1d(), [placement])).full_tensor().sin().sum().backward()
    reference(x, mask).sin().sum().backward()
    assert_near(gradients(layer), gradients(reference), EXACT)


def sum_gradients(module):
    """Make FSDP sum this module's gradients over the ranks, and not average them."""
    module.set_gradient_divide_factor(1.0)
    module.set_force_sum_reduction_for_comms(True)  # gloo has no other way to scale


@on_ranks(2)
def test_the_experts_sum_their_gradients_if_a_separately_wrapped_router_does():
    (layer, reference), xs = with_reference(moe()), batches()
    expert_parallel(layer, mesh_1d())
    fully_shard(layer.gate, mesh=mesh_1d())
    fully_shard(layer, mesh=mesh_1d(), ignored_params=set(expert_parameters(layer)))
    sum_gradients(layer.gate)
    layer(for_this_rank(xs)).sin().sum().backward()
    for x in xs:
        reference(x).sin().sum().backward()
    assert_near(gradients(layer), gradients(reference), EXACT)


@pytest.mark.parametrize("how", ["ignored", "compiled", "by hand"])
@on_ranks(2, exhaustive=[4])
def test_the_experts_sum_their_gradients_if_the_rest_of_the_model_does(how):
    (model, reference), xs = with_reference(Net(depth=1)), batches()
    options = {"max_tokens": 12, "gradient_divisor": 1.0 if how == "by hand" else None}
    expert_parallel(model, mesh_1d(), **options)
    if how == "compiled":
        torch.compiler.reset()
        model.blocks[0].compile(backend="aot_eager", fullgraph=True)
    if how != "by hand":
        fully_shard(model, mesh=mesh_1d(), ignored_params=set(expert_parameters(model)))
        sum_gradients(model)
    backward(model, for_this_rank(xs))
    for weight in model.parameters() if how == "by hand" else ():
        if weight not in expert_parameters(model):
            dist.all_reduce(weight.grad)
    for x in xs:
        backward(reference, x)
    assert_near(gradients(model), gradients(reference), EXACT)


@on_ranks(4)
def test_experts_that_fsdp_also_shards_sum_their_gradients():
    (model, reference), xs = with_reference(Net(depth=1)), batches()
    expert_parallel(model, mesh_2d()["ep"], max_tokens=12)
    sum_gradients(fully_shard(model.blocks[0].mlp.experts, mesh=mesh_2d()["dp"]))
    sum_gradients(fully_shard(model, mesh=mesh_1d()))
    backward(model, for_this_rank(xs))
    for x in xs:
        backward(reference, x)
    assert_near(gradients(model), gradients(reference), EXACT)


class Stage(nn.Module):
    """A pipeline stage that passes the sum of the auxiliary losses on with its output."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x, earlier=0):
        with capmoe.collect(self) as step:
            x = self.block(x)
        return x, earlier + step.aux_loss.reshape(1)


@on_ranks(2)
def test_a_pipeline_carries_each_stages_loss_with_the_activations():
    model, x = nn.Sequential(Block(), Block()), torch.randn(4, 6, D, dtype=torch.float64)
    stage = Stage(copy.deepcopy(for_this_rank(model)))

    def loss_of(outputs, target):
        y, aux_loss = outputs
        return (y - target).square().mean() + aux_loss.sum()

    schedule = Schedule1F1B(
        PipelineStage(stage, dist.get_rank(), 2, torch.device("cpu")), 4, loss_of
    )
    if dist.get_rank() == 0:
        schedule.step(x)
    else:
        schedule.step(target=x.sin(), return_outputs=False)
    for batch in x.split(1):
        (((model(batch) - batch.sin()).square().mean() + capmoe.aux_loss(model)) / 4).backward()
    assert_near(gradients(stage), gradients(for_this_rank(model)), EXACT)


@pytest.mark.parametrize("experts_sharded", [False, True])
@pytest.mark.parametrize("placement", [Shard(1), Replicate()], ids=str)
@on_ranks(2)
def test_a_dtensor_input_equals_one_process(placement, experts_sharded):
    layer, reference = with_reference(moe(shared_hidden=3))
    if experts_sharded:
        expert_parallel(layer, mesh_1d())
    x, mask = torch.randn(2, 7, D, dtype=torch.float64, requires_grad=True), torch.rand(2, 7) > 0.2
    x_sharded = distribute_tensor(x.detach(), mesh_1d(), [placement]).requires_grad_()
    y = layer(x_sharded, distribute_tensor(mask, mesh_1d(), [placement]))
    assert y.placements == (placement,)
    (y.full_tensor().sin().sum() + capmoe.aux_loss(layer)).backward()
    parts = 2 if placement.is_shard() else 1
    with capmoe.collect(reference) as step:
        expected = torch.cat(list(map(reference, x.chunk(parts, 1), mask.chunk(parts, 1))), 1)
    (expected.sin().sum() + step.aux_loss / parts).backward()
    actual = [y.full_tensor(), x_sharded.grad.full_tensor(), *gradients(layer)]
    assert_near(actual, [expected, x.grad, *gradients(reference)], EXACT)
    with pytest.raises(ValueError, match="replicated or sharded by its tokens"):
        layer(distribute_tensor(x.detach(), mesh_1d(), [Shard(2)]))


@on_ranks(2)
def test_a_tensor_parallel_shared_expert_takes_only_replicated_tokens():
    layer, reference = with_reference(moe(shared_hidden=4, capacity_factor=None))
    x, plan = torch.randn(2, 6, D, dtype=torch.float64), {"down_proj": RowwiseParallel()}
    plan |= {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    parallelize_module(layer.shared_expert, mesh_1d(), plan)
    with pytest.raises(ValueError, match="needs the same tokens on all ranks"):
        layer(distribute_tensor(x, mesh_1d(), [Shard(1)]))
    y = layer(distribute_tensor(x, mesh_1d(), [Replicate()])).full_tensor()
    assert_near([y], [reference(x)], EXACT)


@on_ranks(2)
def test_a_shared_expert_under_fsdp_takes_sharded_tokens():
    layer, reference = with_reference(moe(shared_hidden=4, capacity_factor=None))
    fully_shard(layer.shared_expert, mesh=mesh_1d())
    x = torch.randn(2, 6, D, dtype=torch.float64)
    layer(distribute_tensor(x, mesh_1d(), [Shard(1)])).full_tensor().sin().sum().backward()
    reference(x).sin().sum().backward()
    assert_near(gradients(layer), gradients(reference), EXACT)


@pytest.mark.parametrize("reduced_for", ["copies of experts", "sharded tokens"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@on_ranks(2)
def test_gradients_that_capmoe_reduces_follow_fsdps_reduce_dtype(dtype, reduced_for):
    layer, reference = with_reference(moe(capacity_factor=None))
    x = inputs = torch.randn(2, 6, D, dtype=torch.float64)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 1))
    if reduced_for == "copies of experts":
        expert_parallel(layer, mesh, dim=1)
    else:
        inputs = distribute_tensor(x, mesh_1d(), [Shard(1)])
    policy, experts = MixedPrecisionPolicy(reduce_dtype=dtype), set(layer.experts.parameters())
    y = fully_shard(layer, mesh=mesh_1d(), mp_policy=policy, ignored_params=experts)(inputs)
    full_tensor(y).sin().sum().backward()
    reference(x).sin().sum().backward()
    grad = full_tensor(layer.experts.down_proj.grad)
    assert_near([grad], [reference.experts.down_proj.grad], 1e-6)
    assert torch.equal(grad.float().double(), grad) == (dtype == torch.float32)


@pytest.mark.exhaustive
@on_ranks(2)
def test_training_inside_torchtitans_model_equals_one_process():
    from torchtitan.models.llama4.infra.parallelize import apply_fsdp
    from torchtitan.models.qwen3 import Qwen3Model, Qwen3ModelArgs

    sizes = {"dim": 16, "n_heads": 2, "n_kv_heads": 2, "head_dim": 8, "vocab_size": 32}
    model = Qwen3Model(Qwen3ModelArgs(n_layers=2, max_seq_len=8, moe_enabled=True, **sizes))
    for block in model.layers.values():
        block.moe = capmoe.MoE(16, 16, 4, pools=2)
    reference = copy.deepcopy(model)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("efsdp", "ep"))
    expert_parallel(model, mesh["ep"], max_tokens=16)
    apply_fsdp(
        model, mesh_1d(), torch.float32, torch.float32, False, ep_degree=2, edp_mesh=mesh["efsdp"]
    )
    for module in model.modules():
        if hasattr(module, "set_force_sum_reduction_for_comms"):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other way to scale

    def trained(model, ranks):
        optimizer = torch.optim.SGD(model.parameters(), 0.5, foreach=False)
        for step in torch.randint(32, (3, 2, 2, 9), generator=torch.Generator().manual_seed(0)):
            for ids in step[ranks]:
                logits, targets = model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()
                # torchtitan divides the sum over this rank's tokens by all ranks' token count.
                loss = nn.functional.cross_entropy(logits, targets, reduction="sum")
                ((loss + len(targets) * capmoe.aux_loss(model)) / 32).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]

    assert_near(trained(model, [dist.get_rank()]), trained(reference, [0, 1]), 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [exhaustive(1), 2])
def test_the_example_resumes_to_the_same_bits(tmp_path, ranks):
    def last_line(folder, steps):
        flags = ["--out", tmp_path / folder, "--steps", steps, "--every", 2]
        printed = torchrun(ranks, ROOT / "examples" / "pretrain.py", *flags)
        return printed, next(line for line in printed.splitlines() if line.startswith("weights"))

    (_, uninterrupted), _ = last_line("whole", 6), last_line("resumed", 2)
    printed, resumed = last_line("resumed", 6)
    assert resumed == uninterrupted and "step 1:" not in printed and "step 3:" in printed
    moved = re.findall(r"([\d.]+)% moved to replicas", printed)
    assert any(map(float, moved)) == (ranks > 1)
