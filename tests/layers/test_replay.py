"""`replay`, which routes tokens to the experts that `collect` has recorded."""

import functools

import pytest
import torch

import capmoe
from tests.support import oracle
from tests.support.blocks import EVERY_OPTION, Stack, gradients
from tests.support.compare import assert_near, assert_same_bits, step
from tests.support.marks import pairwise, triton_is_exhaustive

replay_with_drops = functools.partial(capmoe.replay, allow_drops=True)


def recorded_choices(model, x, mask=None):
    with torch.no_grad(), capmoe.collect(model, mask) as seen:
        model(x)
    return seen.choices


@triton_is_exhaustive
@pytest.mark.parametrize("tokens", [10, 50])
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_replay_with_unchanged_weights_repeats_the_recorded_pass_exactly(target, options, tokens):
    layer, x = (
        capmoe.MoE(8, 8, 8, 2, 0.9, backend=target.backend, **options),
        torch.randn(2, tokens, 8),
    )
    choices, expected, stats = recorded_choices(layer, x), step(layer, x)[0], layer.stats
    assert choices[""].shape == (2, tokens, 2)
    with replay_with_drops(layer, choices):
        assert_same_bits(step(layer, x)[0], expected)
    assert_same_bits(vars(layer.stats).values(), vars(stats).values())


@pairwise(tokens=[20, 100], score=["softmax", "sigmoid"])
def test_forced_experts_get_routing_weights_and_gradients_from_the_current_logits(
    target, tokens, score
):
    layer = capmoe.MoE(8, 8, 7, 3, 0.8, score=score, z_weight=0.1, backend=target.backend)
    x, forced = torch.randn(tokens, 8, requires_grad=True), torch.rand(tokens, 7).topk(3).indices
    forced[::5] = -1
    with replay_with_drops(layer, forced[:, None].to(torch.int16)):
        y, routing = layer(x, return_routing=True)
    assert torch.equal(routing.experts, forced.where(forced >= 0, layer.gate(x).topk(3).indices))
    assert torch.equal(layer.stats.load, routing.experts.flatten().bincount(minlength=7))
    aux, d_out = capmoe.aux_loss(layer), torch.randn_like(y)
    grads = torch.autograd.grad((y * d_out).sum() + aux, [x, *layer.parameters()])
    assert_near([y, aux, *grads], oracle.dense_layer(layer, x, None, routing, d_out), 1e-4)
    with torch.no_grad(), capmoe.replay(layer, forced[:, None]):  # the fast path must not apply
        layer.eval()(x)
    assert torch.equal(layer.stats.load, routing.load)


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compiled"])
@pytest.mark.parametrize("mask_is_inside", [False, True])
@pytest.mark.exhaustive_if(how="compiled", mask_is_inside=False)
@pytest.mark.exhaustive_if(how="compiled", either_thread="calling thread")
def test_recomputation_uses_the_forced_experts_after_their_block_has_ended(
    how, mask_is_inside, either_thread
):
    torch.manual_seed(0)
    model, x, mask = Stack(), torch.randn(2, 12, 8, requires_grad=True), torch.rand(2, 12) > 0.3
    others = [recorded_choices(model, torch.randn(2, 12, 8)) for _ in range(2)]

    def loss_of(choices):
        if mask_is_inside:
            with replay_with_drops(model, choices), capmoe.padding_mask(model, mask):
                return model(x).square().sum()
        with capmoe.padding_mask(model, mask), replay_with_drops(model, choices):
            return model(x).square().sum()

    def two_pass_gradients(loss_of):
        return [grad.clone() for grad in gradients(model, loss_of(others[0]) + loss_of(others[1]))]

    expected = two_pass_gradients(loss_of)
    if how == "compiled":
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    else:
        model.reentrant = how == "reentrant"
    assert_near(two_pass_gradients(loss_of), expected, 1e-5)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (torch.tensor([[[1, 1]]]), "give distinct experts"),
        (torch.tensor([[[1, 4]]]), "give distinct experts"),
        (torch.tensor([[[1, -1]]]), "or all -1"),
        (torch.tensor([[[1.0, 2.0]]]), "must be a tensor of integers"),
        (torch.tensor([[[0, 1], [0, 1]]]), r"shape \[..., 1 MoE layers, top_k\]"),
        (torch.tensor([[[0, 1]], [[0, 1]]]), r"must have shape \(1, 2\), got \(2, 2\)"),
        ({"other": torch.tensor([[0, 1]])}, "must name the model's MoE layers"),
    ],
)
def test_the_error_for_bad_choices_says_what_is_wrong(choices, message):
    layer = capmoe.MoE(8, 8, 4)
    with pytest.raises((ValueError, TypeError), match=message), replay_with_drops(layer, choices):
        layer(torch.randn(1, 8))


def test_replay_under_a_capacity_is_refused_without_allow_drops():
    layer, x = capmoe.MoE(8, 8, 4), torch.randn(1, 8) + 0.1 * torch.randn(20, 8)
    choices, expected = recorded_choices(layer.eval(), x), layer(x)
    with capmoe.replay(layer, choices), pytest.raises(ValueError, match="capacity_factor=None"):
        layer.train()(x)
    layer.capacity_factor = None
    with capmoe.replay(layer, choices):
        assert_near([layer(x)], [expected], 1e-6)


def test_nested_blocks_around_compiled_code_leave_nothing_behind(either_thread):
    layer, x = capmoe.MoE(8, 8, 4, 2, None), torch.randn(2, 12, 8)
    choices, expected = recorded_choices(layer, -x), layer(x).detach()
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


@pytest.mark.parametrize("dense_layers", [0, 2])
@pytest.mark.parametrize("as_numpy", [False, True])
def test_an_engines_array_has_dense_layers_zero_padding_and_no_last_token(dense_layers, as_numpy):
    model = torch.nn.Sequential(*(capmoe.MoE(8, 8, 8, 2, None) for _ in range(2)))
    x, mask = torch.randn(2, 9, 8), torch.arange(9) < torch.tensor([[9], [5]])
    forced = torch.rand(2, 8, 2, 8).topk(2).indices
    engine = torch.zeros(2, 8, 2 + dense_layers, 2, dtype=torch.uint8)
    engine[:, :, [1, 3] if dense_layers else [0, 1]] = (forced * mask[:, 1:, None, None]).byte()
    with capmoe.replay(model, engine.numpy() if as_numpy else engine):
        used = torch.stack(list(recorded_choices(model, x, mask).values()), -2)
    assert torch.equal(used[:, :-1][mask[:, 1:]], forced[mask[:, 1:]])
    last = ([0, 1], [8, 4])
    assert torch.equal(used[last][:, 0], model[0].gate(x[last]).topk(2).indices)


@pytest.mark.parametrize("compiled", [False, True])
def test_choices_leave_out_routed_padding_after_backward(compiled):
    layer, x, mask = capmoe.MoE(8, 8, 4, 2, None), torch.randn(2, 6, 8), torch.rand(2, 6) > 0.5
    layer.routes_padding = True  # as in a converted model
    torch.compiler.reset()
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with capmoe.collect(layer, mask) as seen:
        y = run(x)
    y.sum().backward()
    assert torch.equal(seen.choices[""][..., 0] >= 0, mask)
