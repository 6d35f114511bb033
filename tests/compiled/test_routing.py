"""The compiled routing kernels against the torch backend, forward and backward."""

import pytest
import torch

import capmoe
from capmoe.core.config import route_options
from capmoe.core.records import RouteInputs
from capmoe.kernels import tiles
from capmoe.ops.routing import route_logits
from tests.layers.test_replicas import skewed
from tests.ops.test_assign_slots import check_choices, draw
from tests.ops.test_replica_plan import check_plan
from tests.ops.test_route_properties import make_logits

FEW = tiles.FEW_TOKENS[-1]  # up to here, one kernel does all the routing
GROUPS = {"num_groups": 8, "top_groups": 4}
# Each is (experts, top_k, capacity factor, kind of logits, options).
ROUTERS = {
    "plain": (128, 8, 1.25, "skewed", {}),
    "dropless": (5, 1, None, "ties", {"mask": True}),
    "by position": (
        13, 3, 0.5, "broken",
        {"priority": "position", "normalize_gates": False, "min_capacity": 7},
    ),
    "sigmoid in groups": (
        64, 6, 0.8, "skewed",
        {"mask": True, "score": "sigmoid", "gate_scale": 2.5, "choice_bias": True, "reroute": 2}
        | GROUPS,
    ),
    "pools": (128, 8, 1.0, "skewed", {"pools": 8}),
    "pools with rerouting": (15, 3, 0.9, "skewed", {"pools": 5, "reroute": 2, "mask": True}),
    "a layout": (
        15, 3, 0.9, "skewed", {"pools": 5, "reroute": 1, "layout": [i * 7 % 15 for i in range(15)]}
    ),
}  # fmt: skip


def route_and_differentiate(backend, logits, top_k, factor, options):
    logits = logits.clone().requires_grad_()
    routing = capmoe.route(logits, top_k, factor, backend=backend, **options)
    weights = torch.linspace(-1, 2, 2 * routing.gates.numel()).view(2, -1, top_k)
    floats = [routing.gates, routing.scores, routing.balance_loss, routing.z_loss]
    grads = torch.autograd.grad(floats, logits, [*weights, torch.tensor(3.0), torch.tensor(0.5)])
    return routing, [*floats, *grads]


def assert_equals_the_torch_backend(logits, top_k, factor, **options):
    (ours, our_floats), (theirs, their_floats) = (
        route_and_differentiate(backend, logits, top_k, factor, options)
        for backend in ("triton", "torch")
    )
    for name in ("experts", "slots", "load"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    torch.testing.assert_close(our_floats, their_floats, equal_nan=True)
    return ours


@pytest.mark.parametrize("tokens", [FEW - 3, 2 * FEW + 22])
@pytest.mark.parametrize("router", ROUTERS)
def test_every_option(gpu, router, tokens):
    experts, top_k, factor, kind, options = ROUTERS[router]
    tensors = {"mask": torch.rand(tokens) > 0.1, "choice_bias": torch.randn(experts) / 10}
    options = {name: tensors.get(name, value) for name, value in options.items()}
    logits = make_logits(kind, tokens, experts, 0)
    routing = assert_equals_the_torch_backend(logits, top_k, factor, **options)
    assert ("route_few_kernel" in gpu.launches) == (tokens <= FEW)
    assert factor is None or routing.load.max() > routing.capacity


def test_one_token(gpu):
    assert_equals_the_torch_backend(torch.randn(1, 8), 2, 1.0)


@pytest.mark.parametrize("pools", [None, 1])
def test_queues_too_long_to_sort_in_one_program(gpu, pools):
    logits = make_logits("plain", 2 * tiles.SORT_CHUNKS[-1] + 400, 3, 0)
    assert_equals_the_torch_backend(logits, 2, 0.7, pools=pools)
    assert "merge_kernel" in gpu.launches


@pytest.mark.parametrize("tokens", [FEW - 3, 2 * FEW + 22])
@pytest.mark.parametrize(("kind", "factor"), [("broken", 0.8), ("collapsed", None)])
def test_choices_made_elsewhere(gpu, tokens, kind, factor):
    check_choices("triton", *draw(tokens, 13, 3, kind), 13, factor, torch.rand(tokens) > 0.1)


@pytest.mark.parametrize("tokens", [FEW - 3, 2 * FEW + 22])
def test_replayed_choices(gpu, tokens):
    logits, forced = torch.randn(tokens, 13), torch.rand(tokens, 13).topk(3).indices.int()
    forced[::4] = -1
    ours, theirs = (
        route_logits(logits, RouteInputs(forced=forced), route_options(13, 3, 0.8), backend)
        for backend in ("triton", "torch")
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("size", "seed", "factor"), [((3, 2, 2), 6, None), ((8, 12, 2), 7, 0.6)])
def test_the_plan_for_replicas(kernels, size, seed, factor):
    targets = kernels, kernels._replace(backend="torch")
    ours, theirs = (check_plan(target, size, seed, factor, 3) for target in targets)
    assert (ours[0].experts >= 0).any()
    torch.testing.assert_close(ours, theirs)


def test_a_capacity_after_replicas(gpu):
    layout = [i * 5 % 16 for i in range(16)]
    options = {"replicas": 1, "capacity_factor": 0.9, "layout": layout}
    layers = [skewed(backend=backend, **options) for backend in ("triton", "torch")]
    ours, theirs = (layer(x, return_routing=True)[1] for layer, x in layers)
    assert torch.equal(ours.slots, theirs.slots) and (ours.slots < 0).any()
    assert gpu.launches.count("replicas_kernel") == 1
