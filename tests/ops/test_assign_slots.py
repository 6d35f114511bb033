"""`assign_slots`, which takes choices made outside capmoe, against the brute force."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capmoe
from tests.support import oracle
from tests.support.marks import exhaustive_on_triton, pairwise


def check_choices(backend, experts, weights, num_experts, factor, mask=None, **options):
    weights = weights.clone().requires_grad_()
    routing = capmoe.assign_slots(
        experts, weights, num_experts, factor, mask=mask, backend=backend, **options
    )
    real = [True] * len(experts) if mask is None else mask.tolist()
    slots, load, unusable = oracle.assign_choices(
        experts.tolist(), weights.tolist(), real, num_experts, factor, **options
    )
    assert routing.slots.tolist() == slots and routing.load.tolist() == load
    assert torch.equal(routing.experts, experts)
    kept, is_nan = routing.slots >= 0, torch.tensor(unusable)[:, None]
    expected = [t.masked_fill(is_nan, math.nan) for t in (weights.where(kept, 0.0), kept.float())]
    results = [routing.gates, *torch.autograd.grad(routing.gates.sum(), weights)]
    for result, reference in zip(results, expected, strict=True):
        torch.testing.assert_close(result, reference, equal_nan=True)
    if any(unusable):
        assert routing.balance_loss.isnan()
    else:
        assert routing.balance_loss == routing.z_loss == 0


def draw(tokens, num_experts, top_k, kind):
    """Random choices with negative and tied weights, unknown experts, and repeated experts."""
    experts = torch.randint(-1, num_experts + 1, (tokens, top_k))
    weights = (4 * torch.randn(tokens, top_k)).round() / 4
    if kind == "collapsed":
        experts.zero_()
    for value in (math.nan, math.inf, -math.inf) if kind == "broken" else ():
        weights[torch.rand(tokens, top_k) < 0.03] = value
    return experts, weights


@pytest.mark.parametrize("size", [(1, 1), (13, 3), exhaustive_on_triton((60, 7))], ids=str)
@settings(max_examples=15)
@given(
    tokens=st.sampled_from([1, 7, 64, 65, 300]),
    kind=st.sampled_from(["plain", "collapsed", "broken"]),
    factor=st.sampled_from([0.5, 1.0, 2.5, None]),
    priority=st.sampled_from(["score", "score", "position"]),
    padding=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 1000),
)
def test_slots_equal_brute_force(target, size, tokens, kind, factor, priority, padding, seed):
    torch.manual_seed(seed)
    mask = torch.rand(tokens) >= padding if padding else None
    choices = draw(tokens, *size, kind)
    check_choices(target.backend, *choices, size[0], factor, mask, priority=priority)


@pairwise(tokens=[7, 64, 300], kind=["plain", "collapsed", "broken"])
def test_pools_equal_brute_force(target, tokens, kind):
    mask = torch.rand(tokens) > 0.2
    check_choices(target.backend, *draw(tokens, 15, 3, kind), 15, 0.7, mask, pools=3)


def test_a_token_with_a_nan_weight_takes_no_slot_and_gives_a_nan_output(target):
    layer, x = capmoe.MoE(8, 8, 2, 1, backend=target.backend), torch.randn(2, 8)
    weights = torch.tensor([[0.9], [math.nan]])
    routing = capmoe.assign_slots(torch.zeros(2, 1).long(), weights, 2, 1.0, backend=target.backend)
    assert routing.slots.tolist() == [[0], [-1]] and routing.load.tolist() == [1, 0]
    assert layer.run_experts(x, routing).isnan().all(1).tolist() == [False, True]


@pytest.mark.interpreter
@pytest.mark.parametrize(("tokens", "launches"), [(64, 1), (4096, 4)])
def test_assign_slots_needs_no_more_launches_than_route(tokens, launches):
    from tests.support.strict_interpreter import LAUNCHES

    LAUNCHES.clear()
    capmoe.assign_slots(*draw(tokens, 8, 2, "plain"), 8, 1.0, backend="triton")
    assert len(LAUNCHES) == launches
