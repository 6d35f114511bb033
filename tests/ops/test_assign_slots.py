"""Choices made elsewhere, against the brute force."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capmoe
from tests.support import oracle


def check_choices(backend, experts, weights, num_experts, factor, mask=None, **options):
    weights = weights.clone().requires_grad_()
    found = capmoe.assign_slots(
        experts, weights, num_experts, factor, mask=mask, backend=backend, **options
    )
    real = [True] * len(experts) if mask is None else mask.tolist()
    slots, load, broken = oracle.assign_given(
        experts.tolist(), weights.tolist(), real, num_experts, factor, **options
    )
    assert found.slots.tolist() == slots and found.load.tolist() == load
    assert torch.equal(found.experts, experts)
    kept, lost = found.slots >= 0, torch.tensor(broken)[:, None]
    expected = [weights.where(kept, 0.0), kept.float()]
    results = [found.gates, *torch.autograd.grad(found.gates.sum(), weights)]
    for ours, theirs in zip(results, expected, strict=True):
        torch.testing.assert_close(ours, theirs.masked_fill(lost, math.nan), equal_nan=True)
    assert found.balance_loss.isnan() if any(broken) else found.balance_loss == found.z_loss == 0


def draw(tokens, num_experts, top_k, kind):
    """Weights of both signs, with ties; ids out of range; and tokens that repeat an expert."""
    experts = torch.randint(-1, num_experts + 1, (tokens, top_k))
    weights = (4 * torch.randn(tokens, top_k)).round() / 4
    if kind == "collapsed":
        experts.zero_()
    for value in (math.nan, math.inf, -math.inf) if kind == "broken" else ():
        weights[torch.rand(tokens, top_k) < 0.03] = value
    return experts, weights


@pytest.mark.parametrize("size", [(1, 1), (13, 3), (60, 7)], ids=str)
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


@pytest.mark.parametrize("tokens", [7, 64, 300])
@pytest.mark.parametrize("kind", ["plain", "collapsed", "broken"])
def test_pools_equal_brute_force(target, tokens, kind):
    mask = torch.rand(tokens) > 0.2
    check_choices(target.backend, *draw(tokens, 15, 3, kind), 15, 0.7, mask, pools=3)


def test_a_nan_weight_evicts_nobody_and_shows_in_its_own_output(target):
    layer, x = capmoe.MoE(8, 8, 2, 1, backend=target.backend), torch.randn(2, 8)
    weights = torch.tensor([[0.9], [math.nan]])
    routing = capmoe.assign_slots(torch.zeros(2, 1).long(), weights, 2, 1.0, backend=target.backend)
    assert routing.slots.tolist() == [[0], [-1]] and routing.load.tolist() == [1, 0]
    assert layer.run_experts(x, routing).isnan().all(1).tolist() == [False, True]


@pytest.mark.interpreter
@pytest.mark.parametrize(("tokens", "most"), [(64, 1), (4096, 4)])
def test_it_runs_on_the_kernels_in_no_more_launches_than_routing(tokens, most):
    from tests.support.strict_interpreter import LAUNCHES

    LAUNCHES.clear()
    capmoe.assign_slots(*draw(tokens, 8, 2, "plain"), 8, 1.0, backend="triton")
    assert len(LAUNCHES) == most
