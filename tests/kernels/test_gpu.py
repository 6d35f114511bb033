"""Full sizes, CUDA graphs and host syncs."""

import pytest
import torch

import capmoe
from capmoe.bench.shapes import GPU_SHAPES, SHAPES, make_layer, set_router
from capmoe.bench.timing import saved_bytes
from tests.ops.test_route_properties import check_routing, make_logits
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits, step

pytestmark = pytest.mark.gpu
BF16, CUDA = torch.bfloat16, torch.device("cuda")


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("name", GPU_SHAPES)
def test_full_size_equals_the_reference_and_itself(kernels, name):
    layer, x = make_layer(SHAPES[name], CUDA, BF16)
    layer.priority = "position"  # so that rounding cannot change who is kept
    for router, factor in (("balanced", None), ("skewed", 1.0), ("collapsed", 1.25)):
        set_router(layer, router)
        layer.backend, layer.capacity_factor = "auto", factor
        ours, routing = step(layer, x, None, x)
        assert_same_bits(step(layer, x, None, x)[0], ours)
        layer.backend = "torch"
        theirs, expected = step(layer, x, None, x)
        assert torch.equal(routing.slots, expected.slots)
        assert_near(ours, theirs, TOLERANCE[BF16])
        del ours, theirs


@pytest.mark.parametrize("kind", ["plain", "ties", "collapsed"])
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(32768, 128, 8), (600_000, 3, 2)])
def test_full_size_routing_equals_brute_force(kernels, tokens, experts, top_k, kind):
    check_routing(kernels, make_logits(kind, tokens, experts, 0), top_k, 1.0)


def test_full_size_rerouting_equals_brute_force(kernels):
    check_routing(kernels, make_logits("skewed", 16384, 64, 0), 4, 1.0, reroute=2)


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_a_cuda_graph_replays_any_routing_without_a_host_sync(options):
    layer = capmoe.MoE(256, 128, 8, 2, 1.0, z_weight=0.1, device=CUDA, dtype=BF16, **options)
    x = torch.randn(2000, 256, device=CUDA, dtype=BF16)
    mask = torch.ones(2000, dtype=torch.int64, device=CUDA)

    def run():
        results = step(layer, x, mask)[0]
        return [result.detach() for result in (*results, layer.stats.drop_rate)]

    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    for batch in (torch.randn_like(x), x[:1].clone()):
        x.copy_(batch)
        mask.bernoulli_(0.8)
        graph.replay()
        assert_same_bits(replayed, run())
    assert replayed[-1] > (0.4 if options else 0.5)


def test_compile_with_its_own_cuda_graphs():
    layer = capmoe.MoE(256, 128, 8, 2, 1.0, device=CUDA, dtype=BF16)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(2000, 256, device=CUDA, dtype=BF16)
        expected = step(layer, x, None, x)[0]
        layer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        y = compiled(x)
        ((y * x).sum() + capmoe.aux_loss(layer)).backward()
        grads = [parameter.grad for parameter in layer.parameters()]
        assert_near([y, *grads], [expected[0], *expected[3:]], TOLERANCE[BF16])


def test_backward_keeps_little():
    layer, x = make_layer(SHAPES["small"], CUDA, BF16)
    least = (4096 * 512 + 2 * 4096 * 4 * 256) * 2
    assert least <= saved_bytes(lambda: layer(x), layer.parameters()) <= 1.1 * least


def test_tf32_is_used_only_when_allowed():
    layer = capmoe.MoE(256, 128, 2, 2, None, device=CUDA)
    x = torch.randn(500, 256, device=CUDA)
    exact = step(layer, x)[0]
    torch.set_float32_matmul_precision("high")
    try:
        rough = step(layer, x)[0]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_near(rough, exact, 1e-2)
    assert not torch.equal(rough[0], exact[0])
