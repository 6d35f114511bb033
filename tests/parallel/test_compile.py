import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel

from capmoe.parallel import expert_parallel
from tests.parallel.ranks import on_ranks
from tests.parallel.twins import Net, assert_same_step, batches, line, mine, moe, pair, square


def compiled(model, **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(model, backend=counter, **options), counter


@on_ranks(2)
def test_one_graph_serves_every_batch_and_stops_all_ranks_at_one_too_large():
    layer, twin = pair(moe(reroute=1))
    expert_parallel(layer, line(), max_tokens=20)
    layer, counter = compiled(layer, fullgraph=True, dynamic=True)
    for sizes in [(13, 9), (11, 20)]:
        assert_same_step(layer, twin, batches(sizes))
    with pytest.raises(ValueError, match=r"max_tokens = 20.*got 21"):
        layer(mine(batches((21, 9))).requires_grad_())
    assert counter.frame_count == 1


@pytest.mark.exhaustive
@on_ranks(4)
def test_a_checkpointed_block_on_two_dimensions():
    model, twin = pair(Net(depth=1, checkpointed=True))
    expert_parallel(model, square(), dim="ep", max_tokens=12)
    assert_same_step(compiled(model, fullgraph=True)[0], twin, batches())


@on_ranks(2)
def test_without_max_tokens_the_graph_breaks_and_says_why():
    layer, twin = pair(moe())
    expert_parallel(layer, line())
    with pytest.raises(torch._dynamo.exc.Unsupported, match="set max_tokens"):
        compiled(layer, fullgraph=True)[0](mine(batches()))
    assert_same_step(DistributedDataParallel(compiled(layer)[0]), twin, batches(), wrapped=True)
