"""Routing against an independent brute force, and against Megatron-Core."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capmoe
from capmoe.bench.agreement import without_near_ties
from capmoe.core.config import layout_table, route_options
from capmoe.core.records import RouteInputs
from capmoe.ops.routing import route_logits
from tests.support import oracle
from tests.support.marks import exhaustive, exhaustive_on_triton, pairwise, triton_is_exhaustive

# The list is short, because a GPU compiles kernels for each (E, k).
SIZES = [(1, 1), exhaustive_on_triton((2, 2)), (13, 3), exhaustive_on_triton((60, 7)), (200, 1)]


def make_logits(kind, tokens, experts, seed):
    rng = torch.Generator("cpu").manual_seed(seed)
    logits = torch.randn(tokens, experts, generator=rng, device="cpu")
    chance = torch.rand(tokens, experts, generator=rng, device="cpu")
    if kind == "ties":
        logits = logits.round()[(chance[:, 0] * min(tokens, 5)).long()]
    elif kind == "collapsed":
        logits[:, : experts // 3 + 1] += 20
    elif kind == "skewed":
        logits += 2 * logits[0]
    elif kind == "repeated":
        logits = logits[(chance[:, 0] * min(tokens, 5)).long()]
    elif kind == "huge":
        logits *= 100
    elif kind == "forbidden":
        logits[:, 1:][chance[:, 1:] < 0.8] = -math.inf
    elif kind == "broken":
        logits[chance < 0.1 / experts] = math.nan
        logits[chance > 1 - 0.1 / experts] = math.inf
    return logits


def check_routing(
    target, logits, top_k, factor, mask=None, min_capacity=0, priority="score", bias=None, **router
):
    (tokens, experts), rows = logits.shape, logits.tolist()
    if router.get("reroute"):
        # Rounding decides near-ties, and the loser's score is not returned, so they are masked.
        sigmoid = router.get("score") == "sigmoid"
        exact = logits.double().sigmoid() if sigmoid else logits.double().softmax(1)
        clear = without_near_ties(exact, router.get("pools")).to(target.device)
        assert clear.sum() >= tokens / 4  # saturated sigmoids have many near-ties
        mask = clear if mask is None else mask & clear
    real = [True] * tokens if mask is None else mask.tolist()
    options = route_options(
        experts, top_k, factor, min_capacity=min_capacity, priority=priority, **router
    )
    layout = router.get("layout")
    table = layout and layout_table(layout, target.device)
    routed = route_logits(
        logits.to(target.device), RouteInputs(mask, bias, layout=table), options, target.backend
    )

    limit = oracle.capacity(sum(real), experts, top_k, factor, min_capacity)
    usable = [keep and oracle.is_usable(row) for keep, row in zip(real, rows, strict=True)]
    biases = None if bias is None else bias.tolist()
    rankings = [
        ok and oracle.ranking(row, bias=biases, **router)
        for ok, row in zip(usable, rows, strict=True)
    ]
    if router.get("reroute"):
        scores = exact.tolist()
    else:  # the backend's own scores decide its near-ties
        pairs = zip(routed.experts.tolist(), routed.scores.tolist(), strict=True)
        scores = [dict(zip(*pair, strict=True)) for pair in pairs]

    def priority_of(token, expert):
        return scores[token][expert] if priority == "score" else 0

    chosen, slots, load = oracle.assign(
        rows, rankings, priority_of, top_k, limit, options.reroute, router.get("pools"), layout
    )
    assert routed.experts.tolist() == chosen
    assert routed.slots.tolist() == slots
    assert routed.load.tolist() == load
    assert routed.totals.tolist() == [sum(real), sum(usable), limit]

    kept = sorted(
        (chosen[token][choice], slots[token][choice], token * top_k + choice)
        for token in range(tokens)
        for choice in range(top_k)
        if slots[token][choice] >= 0
    )
    assignments = [assignment for _, _, assignment in kept]
    unused = len(routed.assignment_of_row) - len(kept)
    assert routed.assignment_of_row.tolist() == assignments + [-1] * unused
    row_of = {assignment: row for row, assignment in enumerate(assignments)}
    expected = [row_of.get(assignment, -1) for assignment in range(tokens * top_k)]
    assert routed.row_of_assignment.flatten().tolist() == expected
    filled = Counter(expert for expert, _, _ in kept)
    assert routed.offsets.diff().tolist() == [filled[expert] for expert in range(experts)]
    assert ((routed.gates == 0) | routed.gates.isnan())[routed.slots < 0].all()


@pytest.mark.parametrize("size", SIZES, ids=str)
@settings(max_examples=20)
@given(
    tokens=st.sampled_from([1, 7, 33, 64, 65, 300]),
    kind=st.sampled_from(["plain", "ties", "collapsed", "huge", "forbidden", "broken"]),
    factor=st.sampled_from([0.1, 0.5, 1.0, 1.1, 2.5, None]),
    min_capacity=st.sampled_from([0, 0, 4]),
    priority=st.sampled_from(["score", "score", "position"]),
    padding=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 1000),
)
def test_slots_equal_brute_force(
    target, size, tokens, kind, factor, min_capacity, priority, padding, seed
):
    torch.manual_seed(seed)
    mask = torch.rand(tokens) >= padding if padding else None
    logits = make_logits(kind, tokens, size[0], seed)
    check_routing(target, logits, size[1], factor, mask, min_capacity, priority)


@pytest.mark.parametrize(
    ("experts", "top_k", "biased", "router"),
    [
        exhaustive_on_triton(5, 1, False, {}),
        (13, 3, False, {}),
        exhaustive_on_triton(13, 3, True, {}),
        exhaustive_on_triton(12, 2, False, {"num_groups": 4, "top_groups": 2}),
        exhaustive_on_triton(6, 2, True, {"num_groups": 6, "top_groups": 3, "score": "sigmoid"}),
        (30, 4, True, {"num_groups": 5, "top_groups": 2, "score": "sigmoid"}),
    ],
    ids=str,
)
@settings(max_examples=12)
@given(
    tokens=st.sampled_from([1, 7, 33, 150]),
    kind=st.sampled_from(["plain", "skewed", "repeated", "forbidden", "broken"]),
    factor=st.sampled_from([0.5, 1.0, 1.0, 1.1]),
    reroute=st.sampled_from([0, 1, 2, 4]),
    priority=st.sampled_from(["score", "score", "position"]),
    padding=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 1000),
)
def test_rerouting_biases_and_groups_equal_brute_force(
    target, experts, top_k, biased, router, tokens, kind, factor, reroute, priority, padding, seed
):
    torch.manual_seed(seed)
    mask = torch.rand(tokens) >= padding if padding else None
    bias = 0.2 * torch.randn(experts) if biased else None
    logits = make_logits(kind, tokens, experts, seed)
    check_routing(target, logits, top_k, factor, mask, 0, priority, bias, reroute=reroute, **router)


@pytest.mark.parametrize(
    ("experts", "top_k", "pools", "router"),
    [
        exhaustive_on_triton(4, 1, 1, {}),
        (15, 3, 3, {}),
        exhaustive_on_triton(60, 7, 4, {}),
        exhaustive_on_triton(12, 3, 4, {"reroute": 2}),
        (12, 2, 2, {"reroute": 1, "num_groups": 4, "top_groups": 3, "score": "sigmoid"}),
    ],
    ids=str,
)
@settings(max_examples=15)
@given(
    tokens=st.sampled_from([1, 7, 33, 64, 65, 150]),
    kind=st.sampled_from(["plain", "skewed", "repeated", "collapsed", "forbidden", "broken"]),
    factor=st.sampled_from([0.3, 0.9, 1.0, 1.1, None]),
    priority=st.sampled_from(["score", "score", "position"]),
    padding=st.sampled_from([0, 0.3]),
    biased=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_pools_equal_brute_force(
    target, experts, top_k, pools, router, tokens, kind, factor, priority, padding, biased, seed
):
    torch.manual_seed(seed)
    mask = torch.rand(tokens) >= padding if padding else None
    # Collapsed sigmoids saturate, and near-ties would then leave too few tokens.
    kind = "plain" if router and kind == "collapsed" else kind
    bias = 0.2 * torch.randn(experts) if biased and kind != "collapsed" else None
    logits = make_logits(kind, tokens, experts, seed)
    layout = tuple(torch.randperm(experts).tolist()) if seed % 2 else None
    router = {"pools": pools, "layout": layout, **router}
    check_routing(target, logits, top_k, factor, mask, 0, priority, bias, **router)


@pytest.mark.parametrize("tokens", [40, 200])
def test_ties_in_a_pool_go_to_the_earlier_token_and_then_its_earlier_choice(target, tokens):
    check_routing(target, make_logits("ties", tokens, 12, 0), 5, 0.7, pools=2)
    check_routing(target, torch.zeros(tokens, 12), 5, 0.7, pools=3)


@pytest.mark.parametrize("tokens", [exhaustive_on_triton(9), exhaustive(65)])
def test_the_most_experts_and_choices_equal_brute_force(target, tokens):
    check_routing(target, make_logits("plain", tokens, 1024, 0), 32, 1.0)


@pairwise(
    case=[
        (1, 5, {}),
        (3, 13, {}),
        (7, 60, {}),
        (3, 13, {"reroute": 2}),
        (3, 13, {"score": "sigmoid", "gate_scale": 2.5}),
        (3, 13, {"reroute": 2, "choice_bias": 0.2}),
        (2, 12, {"score": "sigmoid", "reroute": 1, "choice_bias": 0.5}),
        (2, 12, {"score": "sigmoid", "reroute": 1, "num_groups": 3, "top_groups": 2}),
    ],
    kind=["plain", "forbidden"],
    normalize=[False, True],
)
@pytest.mark.exhaustive_if(target="triton", kind="plain")
def test_values_and_gradients_equal_autograd(target, case, kind, normalize):
    top_k, experts, router = case
    logits = make_logits(kind, 150, experts, 0).to(target.device).requires_grad_()
    mask = torch.rand(150) > 0.2
    options = {"mask": mask, "normalize_gates": normalize, "backend": target.backend, **router}
    if "choice_bias" in router:
        options["choice_bias"] = router["choice_bias"] * torch.randn(experts)
    routing = capmoe.route(logits, top_k, 0.9, **options)
    topk_experts = capmoe.route(logits, top_k, None, **options).experts
    assert (routing.experts != topk_experts).any() == ("reroute" in router)
    scoring = {key: router[key] for key in ("score", "gate_scale") if key in router}
    exact = oracle.gates_and_losses(
        logits.double(), mask, routing.experts, routing.slots, normalize, topk_experts, **scoring
    )
    outputs = (routing.scores, routing.gates, routing.balance_loss, routing.z_loss)
    for output, expected in zip(outputs, exact, strict=True):
        torch.testing.assert_close(output.double(), expected, rtol=3e-6, atol=1e-9)
        # The losses are means, so their gradients are scaled up to the others' size.
        weights = torch.randn_like(output) if output.dim() else torch.full_like(output, 50)
        grads = [
            torch.autograd.grad((value * weights).sum(), logits, retain_graph=True)[0]
            for value in (output, expected)
        ]
        torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("experts", "top_k", "factor"), [(8, 1, 1.0), (8, 2, 0.5), (16, 4, 1.25), (60, 6, 0.75)]
)
@triton_is_exhaustive
def test_kept_sets_and_losses_equal_megatron_core(target, experts, top_k, factor):
    with torch.device("cpu"):
        megatron = pytest.importorskip("megatron.core.transformer.moe.moe_utils")
    logits = torch.randn(240, experts) + torch.randn(experts)
    routing = capmoe.route(logits, top_k, factor, normalize_gates=False, backend=target.backend)

    probs, requested = megatron.topk_routing_with_score_function(
        logits, top_k, use_pre_softmax=True
    )
    gates, kept = megatron.apply_router_token_dropping(probs, requested, top_k, factor)
    assert kept.sum() < requested.sum()
    assert torch.equal(torch.zeros_like(kept).scatter(1, routing.experts, routing.slots >= 0), kept)
    torch.testing.assert_close(routing.gates, gates.gather(1, routing.experts))
    balance = megatron.switch_load_balancing_loss_func(
        logits.softmax(1), requested.sum(0), len(logits), top_k, experts, 1.0
    )
    torch.testing.assert_close(routing.balance_loss, balance)
    torch.testing.assert_close(routing.z_loss, megatron.z_loss_func(logits, 1.0))
