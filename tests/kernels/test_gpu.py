"""Full sizes, CUDA graphs and host syncs.

Without a GPU each test still runs, at a small size and on stand-ins for CUDA, so that a mistake in
a test does not first show on a GPU.
"""

import contextlib
import subprocess
import sys

import pytest
import torch
import triton

import capmoe
from capmoe.bench.shapes import GPU_SHAPES, SHAPES, Shape, make_layer, set_router
from capmoe.bench.timing import saved_bytes
from tests.ops.test_route_properties import check_routing, make_logits
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits, step
from tests.support.cuda_stand_ins import stand_ins

BF16, FULL_SIZE = torch.bfloat16, torch.cuda.is_available()
DEVICE = torch.device("cuda" if FULL_SIZE else "cpu")
SMALL_SHAPES = {"training": Shape(70, 32, 16, 3, 2), "decoding": Shape(2, 32, 16, 4, 2)}
LAYER_SHAPES = {name: SHAPES[name] for name in GPU_SHAPES} if FULL_SIZE else SMALL_SHAPES
TOKENS, D_MODEL, D_HIDDEN = (2000, 256, 128) if FULL_SIZE else (70, 16, 16)


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def cuda():
    torch.manual_seed(0)
    with contextlib.nullcontext() if FULL_SIZE else stand_ins():
        yield


def moe(*sizes, **options):
    return capmoe.MoE(D_MODEL, D_HIDDEN, *sizes, backend="triton", device=DEVICE, **options)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("name", LAYER_SHAPES)
def test_full_size_equals_the_reference_and_itself(kernels, name):
    layer, x = make_layer(LAYER_SHAPES[name], DEVICE, BF16)
    layer.train()  # eval mode, which decoding shapes start in, would ignore the capacity factor
    layer.priority = "position"  # so that rounding cannot change who is kept
    for router, factor in (("balanced", None), ("skewed", 1.0), ("collapsed", 1.25)):
        set_router(layer, router)
        layer.backend, layer.capacity_factor = "triton", factor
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
    tokens = tokens if FULL_SIZE else tokens // 500
    check_routing(kernels, make_logits(kind, tokens, experts, 0), top_k, 1.0)


def test_full_size_rerouting_equals_brute_force(kernels):
    # Among this many different rows, nearly every token would have a near-tie.
    rows = make_logits("skewed", 128, 64, 0)
    logits = rows[torch.randint(len(rows), (16384 if FULL_SIZE else 70,))]
    check_routing(kernels, logits, 4, 1.0, reroute=2)


@pytest.mark.parametrize("tokens", [TOKENS, 40])
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_a_cuda_graph_replays_any_routing_without_a_host_sync(cuda, options, tokens):
    # Two pools would have room for every token's two choices at factor 1.
    layer = moe(8, 2, 0.5 if options else 1.0, z_weight=0.1, dtype=BF16, **options)
    x = torch.randn(tokens, D_MODEL, device=DEVICE, dtype=BF16)
    # On a CPU the layer reads an integer mask, to check its values.
    mask = torch.ones(tokens, dtype=torch.int64 if FULL_SIZE else torch.bool, device=DEVICE)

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
    x.copy_(x[:1].clone())  # all tokens now want the same experts
    mask.bernoulli_(0.8)
    graph.replay()
    assert_same_bits(replayed, run())
    assert replayed[-1] > (0.4 if options else 0.5)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_compile_with_its_own_cuda_graphs(cuda, backend):
    layer = moe(8 if FULL_SIZE else 2, 2, 1.0, dtype=BF16)
    layer.backend = backend
    how = {"mode": "reduce-overhead"} if FULL_SIZE else {"backend": "aot_eager"}
    compiled = torch.compile(layer, fullgraph=True, **how)
    for _ in range(4 if FULL_SIZE else 2):  # a graph is first replayed in the third step
        x = torch.randn(TOKENS, D_MODEL, device=DEVICE, dtype=BF16)
        expected = step(layer, x, None, x)[0]
        layer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        y = compiled(x)
        ((y * x).sum() + capmoe.aux_loss(layer)).backward()
        grads = [parameter.grad for parameter in layer.parameters()]
        assert_near([y, *grads], [expected[0], *expected[3:]], TOLERANCE[BF16])


def test_backward_keeps_little():
    tokens, d, h, _, top_k = shape = SHAPES["small"] if FULL_SIZE else Shape(40, 512, 128, 2, 1)
    layer, x = make_layer(shape, DEVICE, BF16)
    layer.train()
    layer.backend, least = "triton", (tokens * d + 2 * tokens * top_k * h) * 2
    assert least <= saved_bytes(lambda: layer(x), layer.parameters()) <= 1.1 * least


def test_tf32_is_used_only_when_allowed():
    layer, x = moe(2, 2, None), torch.randn(TOKENS, D_MODEL, device=DEVICE)
    exact = step(layer, x)[0]
    torch.set_float32_matmul_precision("high")
    try:
        rough = step(layer, x)[0]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_near(rough, exact, 1e-2)
    if not triton.knobs.runtime.interpret:  # the interpreter has no TF32
        assert not torch.equal(rough[0], exact[0])


def test_the_check_for_users_passes():
    """In a new process, since this one may have started CUDA."""
    small = ["tests.support.interpreted", "tests.support.small_check", "--shapes", "5,8,8,2,1"]
    command = [sys.executable, "-m", *(["capmoe", "check"] if FULL_SIZE else small)]
    assert "PASSED" in subprocess.check_output(command, text=True)


def test_choices_made_elsewhere_need_no_host_sync(cuda):
    layer, x = moe(8, 2), torch.randn(TOKENS, D_MODEL, device=DEVICE)
    mask = torch.arange(TOKENS, device=DEVICE) > 4

    def run():
        weights, experts = layer.gate(x).softmax(1).topk(2)
        y = layer.run_experts(
            x, capmoe.assign_slots(experts, weights, 8, 0.9, mask=mask, backend="triton")
        )
        return [y, *torch.autograd.grad(y.sum(), list(layer.parameters()))]

    expected = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(found, expected)
