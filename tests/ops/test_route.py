"""Small routing cases with known answers, on both backends."""

import math

import pytest
import torch

import capmoe

NAN, INF = math.nan, math.inf


def slots(routing):
    return routing.slots.flatten().tolist()


def test_an_expert_with_32_slots_and_40_tokens_drops_8(route):
    experts = torch.cat([torch.zeros(40), 1 + torch.arange(216) % 7]).long()
    routing = route(torch.eye(8)[experts] * (1 + torch.rand(256, 1)))
    assert (routing.capacity, routing.load[0]) == (32, 40)
    assert (routing.slots < 0).sum() == (routing.slots[:40] < 0).sum() == 8


def test_uniform_routing_at_factor_one_half_drops_half(route):
    routing = route(torch.eye(8)[torch.arange(256) % 8], factor=0.5)
    assert routing.capacity == 16
    assert (routing.slots < 0).sum() == 128


@pytest.mark.parametrize(
    ("tokens", "experts", "factor", "kept"),
    [(400, 8, 1.1, 55), (25, 2, 1.2, 15), (2400, 8, 5 / 3, 500)],
)
def test_the_capacity_computed_on_the_device_is_exact(route, tokens, experts, factor, kept):
    routing = route(torch.zeros(tokens, experts), factor=factor)
    assert routing.capacity == (routing.slots >= 0).sum() == kept


def test_capacity_stops_at_the_number_of_tokens(route):
    routing = route(torch.randn(4, 2), 2, 2.0)
    assert routing.capacity == 4
    assert (routing.slots >= 0).all()


def test_slots_follow_probabilities_not_logits(route):
    assert slots(route([[-1, -2], [-1, -3], [-2, -1], [-3, -1]])) == [1, 0, 1, 0]


def test_a_strong_second_choice_beats_a_weak_first_choice(route):
    routing = route([[0.1, 0, -0.1], [2, 2.1, -9], [-9, 0, 0]], 2, 0.5)
    assert routing.slots.tolist() == [[-1, -1], [0, 0], [-1, 0]]


def test_ties_go_to_the_earlier_token_and_the_lower_expert(route):
    routing = route([[-0.0, 0.0]] * 8)
    assert routing.experts.flatten().tolist() == [0] * 8
    assert slots(routing) == [0, 1, 2, 3, -1, -1, -1, -1]


def test_choice_is_by_logit_even_where_probabilities_underflow(route):
    assert route([[0, -300, -200]], 2, None).experts.tolist() == [[0, 2]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.uint8])
def test_padding_takes_no_slot(route, dtype):
    routing = route([[3, 0], [1, 0]], mask=torch.tensor([0, 1], dtype=dtype))
    assert slots(routing) == [-1, 0]
    assert routing.gates[0] == 0


def test_padding_changes_nothing_for_real_tokens(route):
    logits = torch.tensor([[2.0, 0], [NAN, INF], [1, 0], [9, 0], [3, 0]], requires_grad=True)
    mask = torch.tensor([True, False, True, False, True])
    padded, unpadded = route(logits, mask=mask), route(logits[mask])
    assert (padded.capacity, unpadded.capacity) == (3, 2)
    assert padded.slots[mask].tolist() == unpadded.slots.tolist() == [[1], [-1], [0]]
    torch.testing.assert_close(padded.balance_loss, unpadded.balance_loss)
    torch.testing.assert_close(padded.z_loss, unpadded.z_loss)
    grads = [
        torch.autograd.grad(r.gates.sum() + r.balance_loss + r.z_loss, logits)[0]
        for r in (padded, unpadded)
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_real_token_gives_zero_losses(route, tokens):
    routing = route(torch.randn(tokens, 4), 2, mask=torch.zeros(tokens, dtype=torch.bool))
    assert routing.balance_loss == routing.z_loss == routing.load.sum() == 0


@pytest.mark.parametrize("top_k", [1, 8])
def test_the_balance_loss_is_one_at_uniform_routing(route, top_k):
    routing = route(torch.zeros(64, 16), top_k)
    assert routing.capacity == 4 * top_k
    assert routing.balance_loss.item() == pytest.approx(1)
    assert routing.z_loss.item() == pytest.approx(math.log(16) ** 2)


def test_a_top_1_router_can_learn(route):
    logits = torch.tensor([[1.0, 0.0]], requires_grad=True)
    gates = route(logits).gates
    gates.sum().backward()
    assert gates.item() == pytest.approx(0.7311, abs=1e-4)
    assert logits.grad[0].tolist() == pytest.approx([0.1966, -0.1966], abs=1e-4)


@pytest.mark.parametrize("row", [[NAN, 0], [0, NAN], [INF, 0], [-INF, -INF]])
def test_a_token_with_unusable_logits_takes_no_slot_and_gives_nan(route, row):
    logits = torch.tensor([[2, 0], [1, 0], row, [0, 1]], dtype=torch.float32, requires_grad=True)
    routing = route(logits)
    assert slots(routing) == [0, 1, -1, 0]
    assert routing.load.tolist() == [2, 1]
    assert routing.gates.isnan().flatten().tolist() == [False, False, True, False]
    assert routing.balance_loss.isnan() and routing.z_loss.isnan()
    routing.balance_loss.backward()
    assert logits.grad.isnan().any(1).tolist() == [False, False, True, False]


def test_a_token_with_nan_logits_still_has_distinct_experts(route):
    assert route([[NAN] * 3], 2).experts.tolist() == [[0, 1]]


def test_a_choice_with_a_logit_of_minus_infinity_gets_no_slot_and_adds_no_load(route):
    routing = route([[-INF, 1, -INF]], 2)
    assert routing.experts.tolist() == [[1, 0]]
    assert (slots(routing), routing.load.tolist()) == ([0, -1], [0, 1, 0])
    assert routing.gates.tolist() == [[1, 0]]


@pytest.mark.parametrize("later", [[0, 1], [2, 0]])
def test_position_priority_is_causal(route, later):
    assert slots(route([[1, 0], later], priority="position"))[0] == 0


def test_half_precision_logits_are_routed_in_fp32(route):
    logits = torch.randn(5, 9).bfloat16().T
    assert torch.equal(route(logits, 2).scores, route(logits.float().contiguous(), 2).scores)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (torch.ones(2, 3, 4), {}, r"logits must have shape \[tokens, experts\], got \(2, 3, 4\)"),
        (torch.ones(2, 4).long(), {}, "logits must be float32.*got torch.int64"),
        ([[1.0]], {}, "logits must be a tensor, got list"),
        (torch.ones(2, 1025), {}, "num_experts must be between 1 and 1024, got 1025"),
        (torch.ones(2, 64), {"top_k": 33}, "top_k must be between 1 and 32, got 33"),
        (torch.ones(2, 4), {"top_k": 5}, r"top_k must be at most num_experts \(4\), got 5"),
        (torch.ones(2, 4), {"capacity_factor": 0}, "capacity_factor must be positive.*got 0"),
        (torch.ones(2, 4), {"priority": "probs"}, "'score', 'position', got 'probs'"),
        (torch.ones(2, 4), {"backend": "cuda"}, "'auto', 'triton', 'torch', got 'cuda'"),
        (torch.ones(2, 4), {"mask": torch.ones(2)}, "mask must be bool.*additive"),
        (torch.ones(2, 4).double(), {"backend": "triton"}, "float64.*backend='torch'"),
        (torch.ones(1, 4).expand(2**30, 4), {"top_k": 2}, "tokens x top_k must be at most"),
    ],
)
def test_the_error_for_bad_input_names_it(logits, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        capmoe.route(logits, **{"top_k": 1, "capacity_factor": 1.0, **options})
