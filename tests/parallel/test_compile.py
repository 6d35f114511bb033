"""Sharded experts under `torch.compile`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel

from capmoe.parallel import expert_parallel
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


def compiled(model, **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(model, backend=counter, **options), counter


@on_ranks(2)
def test_one_graph_serves_every_batch_size_and_still_checks_max_tokens():
    layer, reference = with_reference(moe(reroute=1))
    expert_parallel(layer, mesh_1d(), max_tokens=20)
    layer, counter = compiled(layer, fullgraph=True, dynamic=True)
    for sizes in [(13, 9), (11, 20)]:
        assert_same_step(layer, reference, batches(sizes))
    with pytest.raises(ValueError, match=r"max_tokens = 20.*got 21"):
        layer(for_this_rank(batches((21, 9))).requires_grad_())
    assert counter.frame_count == 1


@pytest.mark.exhaustive
@on_ranks(4)
def test_a_checkpointed_block_compiles_on_a_2d_mesh():
    model, reference = with_reference(Net(depth=1, checkpointed=True))
    expert_parallel(model, mesh_2d(), dim="ep", max_tokens=12)
    assert_same_step(compiled(model, fullgraph=True)[0], reference, batches())


@on_ranks(2)
def test_without_max_tokens_the_graph_breaks_with_a_reason():
    layer, reference = with_reference(moe())
    expert_parallel(layer, mesh_1d())
    with pytest.raises(torch._dynamo.exc.Unsupported, match="set max_tokens"):
        compiled(layer, fullgraph=True)[0](for_this_rank(batches()))
    assert_same_step(
        DistributedDataParallel(compiled(layer)[0]), reference, batches(), wrapped=True
    )
