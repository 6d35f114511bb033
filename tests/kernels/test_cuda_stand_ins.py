"""The stand-ins must fail where CUDA would, or tests that run on them prove nothing."""

import pytest
import torch

import capmoe
from capmoe.bench import timing
from tests.support.compare import assert_same_bits, step
from tests.support.cuda_stand_ins import stand_ins

SYNCS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x[0] > 0),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "synchronize": lambda x: torch.cuda.synchronize(),
    "within an op": lambda x: capmoe.MoE(4, 4, 2, backend="torch")(x[None]),
}


@pytest.fixture(autouse=True)
def on_stand_ins():
    with stand_ins():
        yield


def test_capture_runs_nothing_and_replay_runs_no_python():
    x, total, scale = torch.ones(3), torch.zeros(3), 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = (x * scale)[torch.arange(1, 3)].unsqueeze_(0)
        total += x
    assert y.isnan().all() and total.tolist() == [0, 0, 0]
    scale = 100
    for value in (3, 4):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [[2 * value] * 2]
    assert total.tolist() == [7, 7, 7]


@pytest.mark.parametrize("sync", SYNCS.values(), ids=SYNCS)
def test_a_host_sync_raises_only_where_it_is_forbidden(sync):
    x = torch.randn(4)
    with pytest.raises(RuntimeError, match="host sync"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        sync(x)
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="host sync"):
        sync(x)
    torch.cuda.set_sync_debug_mode("default")
    sync(x)


def test_a_graph_replays_a_training_step_on_new_tokens(kernels):
    if kernels.device == "cuda":
        pytest.skip("the stand-ins are for machines without a GPU")
    layer = capmoe.MoE(32, 32, 2, 2, 0.75, backend="triton", dtype=torch.bfloat16)
    x, replayed = torch.randn(140, 32, dtype=torch.bfloat16), []
    replay = timing.graphed(lambda: replayed.append(step(layer, x)[0]))
    x.normal_()
    replay()
    assert_same_bits(replayed[-1], step(layer, x)[0])
    assert not torch.equal(replayed[-1][0], replayed[0][0])
