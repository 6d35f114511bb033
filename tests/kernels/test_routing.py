"""What only the routing kernels have: programs that loop, chunks and merge passes."""

import pytest
import torch

import capmoe
from capmoe.kernels import tiles
from tests.ops.test_route_properties import check_routing, make_logits
from tests.support.blocks import EVERY_OPTION
from tests.support.strict_interpreter import LAUNCHES


@pytest.mark.parametrize("kind", ["plain", "ties", "collapsed"])
@pytest.mark.parametrize("tokens", [32, 33, 128, 129, 700])
def test_every_number_of_merge_passes(kernels, monkeypatch, tokens, kind):
    monkeypatch.setattr(tiles, "SORT_CHUNKS", (32,))
    monkeypatch.setattr(tiles, "FEW_TOKENS", (16,))
    monkeypatch.setattr(tiles, "MERGE_WAYS", 4)
    monkeypatch.setattr(tiles, "ROUTING_PROGRAMS", 2)
    monkeypatch.setattr(tiles, "GROUP_BLOCK", 128)
    check_routing(kernels, make_logits(kind, tokens, 5, tokens), 2, 1.5)


def test_rerouting_over_several_programs_and_merge_passes(kernels, monkeypatch):
    monkeypatch.setattr(tiles, "SORT_CHUNKS", (32,))
    monkeypatch.setattr(tiles, "ROUTING_PROGRAMS", 2)
    monkeypatch.setattr(tiles, "GROUP_BLOCK", 128)
    check_routing(kernels, make_logits("collapsed", 700, 5, 0), 2, 1.0, reroute=3)


@pytest.mark.parametrize("kind", ["skewed", "ties", "collapsed"])
def test_pools_over_several_merge_passes_and_rounds_of_probes(kernels, monkeypatch, kind):
    monkeypatch.setattr(tiles, "SORT_CHUNKS", (32,))
    monkeypatch.setattr(tiles, "MERGE_WAYS", 4)
    monkeypatch.setattr(tiles, "limit_probes", lambda _: 4)
    check_routing(kernels, make_logits(kind, 500, 6, 0), 2, 0.9, pools=2)


@pytest.mark.interpreter
def test_pools_take_two_more_launches_and_none_when_dropless():
    def launches(factor, **options):
        LAUNCHES.clear()
        capmoe.route(make_logits("plain", 300, 8, 0), 2, factor, backend="triton", **options)
        return len(LAUNCHES)

    assert launches(1.0, pools=2) == launches(1.0) + 2
    assert launches(1.0, pools=8) == launches(None, pools=2) == launches(1.0)


def test_a_collapsed_router_with_the_real_blocks(kernels):
    check_routing(kernels, make_logits("collapsed", 9000, 2, 0), 1, 1.25)


def routing_launches(logits, top_k):
    LAUNCHES.clear()
    capmoe.route(logits, top_k, 1.25, backend="triton")
    return list(LAUNCHES)


@pytest.mark.interpreter
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_a_decoding_step_takes_four_launches(tokens, options):
    layer = capmoe.MoE(16, 16, 8, 2, bias=True, backend="triton", **options)
    LAUNCHES.clear()
    with torch.no_grad():
        layer(torch.randn(tokens, 16), torch.ones(tokens, dtype=torch.bool))
    assert len(LAUNCHES) == 4


@pytest.mark.exhaustive
@pytest.mark.interpreter
def test_bytes_moved_grow_little_faster_than_the_tokens():
    small, large = (
        sum(
            launch.bytes_loaded + launch.bytes_stored
            for launch in routing_launches(make_logits("collapsed", tokens, 2, 0), 1)
        )
        for tokens in (8192, 81920)
    )
    assert 10 * small <= large <= 25 * small


@pytest.mark.interpreter
def test_the_work_is_that_of_the_kept_rows():
    layer, x = capmoe.MoE(64, 64, 2, 1, backend="triton"), torch.randn(256, 64)
    layer.gate.weight.data = torch.eye(2, 64)
    x[:, :2] = torch.eye(2).repeat(128, 1)
    for factor, kept in ((0.5, 128), (1.0, 256), (2.0, 256)):
        layer.capacity_factor = factor
        LAUNCHES.clear()
        layer(x.requires_grad_()).sum().backward()
        assert sum(launch.dot_flops for launch in LAUNCHES) == 18 * 64 * 64 * kept
