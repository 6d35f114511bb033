"""A layout says which experts share a pool, and changes no expert's number."""

import copy
import pickle

import pytest
import torch

import capmoe
from tests.ops.test_assign_slots import check_choices, draw
from tests.support.compare import assert_same_bits

LAYOUT = (5, 0, 3, 6, 1, 7, 2, 4)


def placed_and_renumbered(**options):
    """A layer with a layout, and one whose experts really are in that order."""
    options |= {"capacity_factor": 1.0, "eval_capacity_factor": "same", "pools": 4}
    placed, renumbered = (capmoe.MoE(8, 8, 8, **options) for _ in range(2))
    renumbered.load_state_dict({k: t[list(LAYOUT)] for k, t in placed.state_dict().items()})
    placed.layout = LAYOUT
    return placed, renumbered


@pytest.mark.filterwarnings("ignore:.*fair router")
@pytest.mark.parametrize("training", [True, False], ids=["training", "decoding"])
def test_it_drops_what_renumbering_the_experts_would(target, training):
    layers = placed_and_renumbered(reroute=1, backend=target.backend)
    x = torch.randn(100 if training else 30, 8) + 1  # the offset skews the loads
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(*(layer.train(training)(x) for layer in layers))
    placed, renumbered = (layer.stats for layer in layers)
    assert placed.dropped == renumbered.dropped
    assert placed.rerouted == renumbered.rerouted > 0
    assert placed.busiest_pool == renumbered.busiest_pool
    assert torch.equal(placed.load[list(LAYOUT)], renumbered.load)


@pytest.mark.parametrize("tokens", [30, 100])
def test_choices_made_elsewhere_follow_it(target, tokens):
    check_choices(target.backend, *draw(tokens, 8, 3, "plain"), 8, 0.6, pools=4, layout=LAYOUT)


def test_dropless_outputs_keep_their_bits():
    layer, x = capmoe.MoE(8, 8, 8, 2, None, pools=4), torch.randn(50, 8)
    expected, keys = layer(x), list(layer.state_dict())
    layer.layout = torch.tensor(LAYOUT)
    assert_same_bits([layer(x)], [expected])
    assert layer.layout == LAYOUT and list(layer.state_dict()) == keys


def test_it_survives_copies_pickles_and_the_meta_device():
    (layer, _), x = placed_and_renumbered(), torch.randn(50, 8)
    from_meta = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    from_meta.load_state_dict(layer.state_dict())
    for other in (from_meta, pickle.loads(pickle.dumps(layer))):
        assert other.layout == LAYOUT
        assert_same_bits([other(x)], [layer(x)])


def test_layers_with_different_layouts_share_one_compiled_graph():
    torch.compiler.reset()
    (layer, _), x = placed_and_renumbered(), torch.randn(50, 8)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        for _ in range(2):
            compiled(x)
        layer.layout = LAYOUT[1:] + LAYOUT[:1]
        with torch.compiler.set_stance("fail_on_recompile"):
            y = compiled(x)
        torch.testing.assert_close(y, layer(x))


def test_route_takes_it_under_compile():
    def slots(logits):
        return capmoe.route(logits, 2, 0.8, pools=4, layout=LAYOUT).slots

    logits = torch.randn(50, 8)
    compiled = torch.compile(slots, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(logits), slots(logits))


@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 0, 1, 2), (1, 2, 3, 4), (0, 1, 2, 3.0), 3])
def test_a_layout_must_list_each_expert_once(layout):
    layer = capmoe.MoE(8, 8, 4)
    with pytest.raises((ValueError, TypeError), match="layout must"):
        layer.layout = layout
    assert layer.layout is None
