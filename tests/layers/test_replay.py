"""`collect`'s choices, and `replay`."""

import functools

import pytest
import torch

import capmoe
from tests.support import oracle
from tests.support.blocks import EVERY_OPTION, Stack, gradients
from tests.support.compare import assert_near, assert_same_bits, step

replay = functools.partial(capmoe.replay, allow_drops=True)


def recorded(model, x, mask=None):
    with torch.no_grad(), capmoe.collect(model, mask) as seen:
        model(x)
    return seen.choices


@pytest.mark.parametrize("tokens", [10, 50])
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_with_unchanged_weights_it_gives_the_recorded_passes_bits(target, options, tokens):
    layer, x = (
        capmoe.MoE(8, 8, 8, 2, 0.9, backend=target.backend, **options),
        torch.randn(2, tokens, 8),
    )
    choices, expected, stats = recorded(layer, x), step(layer, x)[0], layer.stats
    assert choices[""].shape == (2, tokens, 2)
    with replay(layer, choices):
        assert_same_bits(step(layer, x)[0], expected)
    assert_same_bits(vars(layer.stats).values(), vars(stats).values())


@pytest.mark.parametrize("tokens", [20, 100])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_given_experts_get_gates_and_gradients_from_the_present_logits(target, tokens, score):
    layer = capmoe.MoE(8, 8, 7, 3, 0.8, score=score, z_weight=0.1, backend=target.backend)
    x, given = torch.randn(tokens, 8, requires_grad=True), torch.rand(tokens, 7).topk(3).indices
    given[::5] = -1
    with replay(layer, given[:, None].to(torch.int16)):
        y, routing = layer(x, return_routing=True)
    assert torch.equal(routing.experts, given.where(given >= 0, layer.gate(x).topk(3).indices))
    assert torch.equal(layer.stats.load, routing.experts.flatten().bincount(minlength=7))
    aux, d_out = capmoe.aux_loss(layer), torch.randn_like(y)
    grads = torch.autograd.grad((y * d_out).sum() + aux, [x, *layer.parameters()])
    assert_near([y, aux, *grads], oracle.dense_layer(layer, x, None, routing, d_out), 1e-4)
    with torch.no_grad(), capmoe.replay(layer, given[:, None]):  # no shortcut passes it by
        layer.eval()(x)
    assert torch.equal(layer.stats.load, routing.load)


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compiled"])
@pytest.mark.parametrize("mask_is_inside", [False, True])
def test_recomputation_replays_too_after_the_block_has_ended(how, mask_is_inside, either_thread):
    torch.manual_seed(0)
    model, x, mask = Stack(), torch.randn(2, 12, 8, requires_grad=True), torch.rand(2, 12) > 0.3
    others = [recorded(model, torch.randn(2, 12, 8)) for _ in range(2)]

    def loss_of(choices):
        if mask_is_inside:
            with replay(model, choices), capmoe.padding_mask(model, mask):
                return model(x).square().sum()
        with capmoe.padding_mask(model, mask), replay(model, choices):
            return model(x).square().sum()

    def of_two_passes(loss_of):
        return [grad.clone() for grad in gradients(model, loss_of(others[0]) + loss_of(others[1]))]

    expected = of_two_passes(loss_of)
    if how == "compiled":
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    else:
        model.reentrant = how == "reentrant"
    assert_near(of_two_passes(loss_of), expected, 1e-5)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (torch.tensor([[[1, 1]]]), "must be distinct experts"),
        (torch.tensor([[[1, 4]]]), "must be distinct experts"),
        (torch.tensor([[[1, -1]]]), "or all -1"),
        (torch.tensor([[[1.0, 2.0]]]), "must be a tensor of integers"),
        (torch.tensor([[[0, 1], [0, 1]]]), r"shape \[..., 1 MoE layers, top_k\]"),
        (torch.tensor([[[0, 1]], [[0, 1]]]), r"must have shape \(1, 2\), got \(2, 2\)"),
        ({"other": torch.tensor([[0, 1]])}, "must name the model's MoE layers"),
    ],
)
def test_choices_that_do_not_fit(choices, message):
    layer = capmoe.MoE(8, 8, 4)
    with pytest.raises((ValueError, TypeError), match=message), replay(layer, choices):
        layer(torch.randn(1, 8))


def test_a_rollout_is_not_replayed_under_a_capacity_unasked():
    layer, x = capmoe.MoE(8, 8, 4), torch.randn(1, 8) + 0.1 * torch.randn(20, 8)
    choices, expected = recorded(layer.eval(), x), layer(x)
    with capmoe.replay(layer, choices), pytest.raises(ValueError, match="capacity_factor=None"):
        layer.train()(x)
    layer.capacity_factor = None
    with capmoe.replay(layer, choices):
        assert_near([layer(x)], [expected], 1e-6)


def test_nested_blocks_around_compiled_code_leave_nothing_behind(either_thread):
    layer, x = capmoe.MoE(8, 8, 4, 2, None), torch.randn(2, 12, 8)
    choices, expected = recorded(layer, -x), layer(x).detach()
    torch.compiler.reset()
    with capmoe.replay(layer, choices), capmoe.padding_mask(layer, torch.rand(2, 12) > 0.5):
        y = torch.compile(layer, backend="aot_eager")(x)
    y.sum().backward()
    assert_same_bits([layer(x)], [expected])


def test_allow_drops_ends_with_its_block():
    layer, x = capmoe.MoE(8, 8, 4, 2, 0.5), torch.randn(32, 8)
    with capmoe.collect(layer) as step:
        layer(x)
    with capmoe.replay(layer, step.choices):
        with capmoe.replay(layer, step.choices, allow_drops=True):
            layer(x)
        with pytest.raises(ValueError, match="allow_drops=True"):
            layer(x)


@pytest.mark.parametrize("inside", ["replay", "padding_mask"])
def test_a_block_inside_a_checkpoint_keeps_what_the_block_outside_supplies(inside):
    layer, x = capmoe.MoE(8, 8, 4, 2, None), torch.randn(12, 8, requires_grad=True)
    forced, mask = torch.rand(12, 1, 4).topk(2).indices, torch.arange(12) > 2
    blocks = {
        "replay": lambda: capmoe.replay(layer, forced),
        "padding_mask": lambda: capmoe.padding_mask(layer, mask),
    }
    inner = blocks.pop(inside)
    (outer,) = blocks.values()

    def run(x):
        with inner():
            y = layer(x)
        return y.sin()

    def gradient(forward):
        with outer():
            y = forward(x)
        return torch.autograd.grad(y.sum(), x)[0]

    recomputed = gradient(lambda x: torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False))
    assert torch.equal(recomputed, gradient(run))
