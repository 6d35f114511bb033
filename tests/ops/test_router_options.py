"""Rerouting, sigmoid scores, the choice bias and groups: small cases with known answers."""

import math

import pytest
import torch

import capmoe

INF = math.inf


@pytest.mark.parametrize(
    ("rounds", "experts", "slots"),
    [(0, [0, 0, 0], [0, -1, -1]), (1, [0, 0, 1], [0, -1, 0]), (2, [0, 2, 1], [0, 0, 0])],
)
def test_each_round_tries_one_more_expert(route, rounds, experts, slots):
    routing = route([[9, 0, -1], [3, 1, 0], [2, 1, 0]], reroute=rounds)
    assert routing.experts.flatten().tolist() == experts
    assert routing.slots.flatten().tolist() == slots
    assert routing.load.tolist() == [3, 0, 0]


def test_rerouting_skips_full_experts_and_evicts_no_token(route):
    routing = route([[9, 0, 0], [5, 4.9, 0], [0, 0.1, 0]], reroute=1)
    assert routing.experts.flatten().tolist() == [0, 2, 1]
    assert routing.slots.flatten().tolist() == [0, 0, 0]


def test_a_rerouted_weight_is_normalised_by_the_original_top_k_scores(route):
    scores = torch.tensor([[0.5, 0.4, 0.06, 0.04], [0.4, 0.3, 0.1, 0.2]])
    routing, plain = route(scores.log(), 2, reroute=1), route(scores.log(), 2)
    assert routing.experts.tolist() == [[0, 1], [3, 2]]
    torch.testing.assert_close(routing.scores[1], torch.tensor([0.2, 0.1]))
    torch.testing.assert_close(routing.gates[1], torch.tensor([0.2, 0.1]) / 0.7)
    assert routing.balance_loss == plain.balance_loss


def test_rerouting_never_uses_a_forbidden_expert_or_another_group(route):
    assert route([[1, -INF], [1, -INF]], reroute=1).slots.tolist() == [[0], [-1]]
    routing = route([[3, 2, 0, 0]] * 4, reroute=3, num_groups=2, top_groups=1)
    assert routing.slots.flatten().tolist() == [0, 0, -1, -1]


def test_rerouting_in_position_order_warns(route):
    with pytest.warns(UserWarning, match="not causal"):
        route([[1, 0]], priority="position", reroute=1)
    with pytest.warns(UserWarning, match="not causal"):
        capmoe.MoE(4, 4, 2, priority="position", reroute=1)


@pytest.mark.parametrize("shift", [-30.0, -200.0, -1e4])
def test_sigmoid_routing_weights_are_accurate_for_very_negative_logits(route, shift):
    logits = (torch.tensor([[0.0, 1, -1, -2]]) + shift).requires_grad_()
    routing = route(logits, 2, None, score="sigmoid", gate_scale=2.5, num_groups=2, top_groups=1)
    share = 1 / (1 + math.exp(-1))
    assert routing.experts.tolist() == [[1, 0]]
    torch.testing.assert_close(routing.gates, 2.5 * torch.tensor([[share, 1 - share]]))
    assert routing.balance_loss.isfinite()
    slope = 2.5 * share * (1 - share)
    (grad,) = torch.autograd.grad(routing.gates[0, 0], logits)
    torch.testing.assert_close(grad, torch.tensor([[-slope, slope, 0, 0]]))


def test_a_saturated_sigmoid_still_chooses_by_logit(route):
    assert route([[30, 50, 40]], 2, score="sigmoid").experts.tolist() == [[1, 2]]


def test_the_sigmoid_balance_loss_is_1_at_uniform_routing(route):
    assert route(torch.zeros(4, 16), 8, score="sigmoid").balance_loss.item() == pytest.approx(1)


def test_the_bias_changes_the_choice_and_not_the_routing_weight(route):
    routing = route([[1, 0]], choice_bias=torch.tensor([0, 0.5]))
    assert routing.experts.item() == 1
    assert routing.gates.item() == routing.scores.item() == pytest.approx(0.2689, abs=1e-4)
    assert route([[0, -INF]], choice_bias=torch.tensor([0, 9.0])).experts.item() == 0


def test_a_bias_for_experts_whose_scores_underflow_gives_finite_weights(route):
    logits = torch.tensor([[500.0, 0, 0]], requires_grad=True)
    routing = route(logits, 2, None, choice_bias=torch.tensor([0, 2.0, 2.0]))
    assert routing.gates.tolist() == [[0.5, 0.5]]
    assert torch.autograd.grad(routing.gates[0, 0], logits)[0].tolist() == [[0, 0.25, -0.25]]


def test_groups_are_ranked_by_their_two_highest_scores(route):
    logits = torch.tensor([[0.4, 0.01, 0.02, 0.3, 0.25, 0.02]]).log()
    assert route(logits, 2, num_groups=2, top_groups=1).experts.tolist() == [[3, 4]]


def test_a_bias_of_the_wrong_shape_is_refused(route):
    with pytest.raises(ValueError, match=r"choice_bias must have shape \(2,\).*got \(3,\)"):
        route([[1, 0]], choice_bias=torch.zeros(3))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("weak", [-15.0, -100.0])
def test_a_rerouted_weight_is_at_most_that_of_the_choice_it_replaces(target, weak, normalize):
    logits = torch.tensor([[-3, -3, weak, weak]] * 4, requires_grad=True)
    options = {"score": "sigmoid", "choice_bias": torch.tensor([0, 0, 0.1, 0.1])}
    options |= {"normalize_gates": normalize, "backend": target.backend}
    rerouted = capmoe.route(logits, 2, 1.0, reroute=1, **options)
    dropless = capmoe.route(logits, 2, None, **options)
    assert rerouted.experts.tolist() == [[2, 3], [2, 3], [0, 1], [0, 1]]
    torch.testing.assert_close(rerouted.gates, dropless.gates, rtol=1e-6, atol=0)
    grads = [torch.autograd.grad(r.gates[:, 0].sum(), logits)[0] for r in (rerouted, dropless)]
    torch.testing.assert_close(*grads, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_identical_tokens_tie_at_every_position(score, dtype):
    torch.manual_seed(0)
    for trial in range(200):
        logits = torch.randn(1, 3 + trial % 5, dtype=dtype).repeat(33 + trial % 7, 1)
        routing = capmoe.route(logits, 2, None, score=score)
        assert (routing.slots == torch.arange(len(logits))[:, None]).all()
        assert (routing.gates == routing.gates[0]).all()
