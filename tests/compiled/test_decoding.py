"""A decoding step that is replayed from an earlier one is the same step."""

from unittest import mock

import pytest
import torch

import capmoe
from capmoe.kernels import decoding
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import assert_same_bits

BF16 = torch.bfloat16


def build(**options):
    return capmoe.MoE(40, 24, 8, 2, 0.7, backend="triton", dtype=BF16, **options).eval()


def results(layer, x, replayed):
    """Asking for the routing takes the usual way."""
    with torch.no_grad():
        y = layer(x) if replayed else layer(x, return_routing=True)[0]
        return [y, capmoe.aux_loss(layer), *vars(layer.stats).values()]


@pytest.mark.parametrize(
    "options",
    [{}, EVERY_OPTION | {"bias": True, "eval_capacity_factor": "same"}],
    ids=["plain", "all"],
)
def test_other_tokens_and_other_layers_get_their_own_bits(gpu, options):
    first, second = build(**options), build(**options)
    results(first, torch.randn(5, 40, dtype=BF16), replayed=True)
    for layer in (first, second):
        x = torch.randn(5, 40, dtype=BF16)
        with mock.patch.object(decoding, "route_forward", side_effect=AssertionError):
            found = results(layer, x, replayed=True)
        assert_same_bits(found, results(layer, x, replayed=False))


def test_whatever_changes_the_kernels_is_recorded_anew(gpu):
    layer, memory = build(), torch.randn(6 * 40 + 1, dtype=BF16)
    x = memory[:200].view(5, 40)
    changes = [
        lambda: x,
        lambda: memory[1:201].view(5, 40),  # not aligned
        lambda: memory[:240].view(6, 40),
        lambda: setattr(layer, "gate_scale", 2.0) or x,
        lambda: setattr(layer, "activation", "geglu") or x,
        lambda: setattr(layer, "eval_capacity_factor", 0.5) or x,
    ]
    for change in changes:
        tokens = change()
        for _ in range(2):
            assert_same_bits(results(layer, tokens, True), results(layer, tokens, False))


def test_a_hook_on_the_experts_sees_every_step(gpu):
    layer, seen = build(), []
    layer.experts.register_forward_hook(lambda *_: seen.append(True))
    for _ in range(2):
        results(layer, torch.randn(5, 40, dtype=BF16), replayed=True)
    assert len(seen) == 2
