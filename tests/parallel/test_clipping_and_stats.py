"""Gradient clipping and statistics over all ranks."""

import math
from dataclasses import fields

import pytest
import torch
import torch.distributed as dist
from torch import nn

import capmoe
from capmoe.parallel import clip_grad_norm_, expert_parallel, sum_stats
from tests.parallel.ranks import on_ranks
from tests.parallel.reference import (
    Net,
    batches,
    for_this_rank,
    mesh_1d,
    mesh_2d,
    moe,
    with_reference,
)


def layer_with_gradient_norms_3_4_and_12():
    layer = expert_parallel(moe(), mesh_1d())
    for parameter in layer.parameters():
        parameter.grad = torch.zeros_like(parameter)
    layer.experts.down_proj.grad.to_local()[0, 0, 0] = for_this_rank([3, 4])
    layer.gate.weight.grad[0, 0] = 12
    return layer


@on_ranks(2)
def test_every_rank_clips_by_the_whole_models_norm():
    layer = layer_with_gradient_norms_3_4_and_12()
    for norm_type, expected in [(2, 13), (1, 19), (math.inf, 12)]:
        norm = clip_grad_norm_(layer.parameters(), math.inf, norm_type)
        assert type(norm) is torch.Tensor and norm == expected
    assert clip_grad_norm_(layer.experts.parameters(), 100, math.inf) == 4
    assert clip_grad_norm_(layer.experts.down_proj, 100) == 5
    assert clip_grad_norm_(layer.parameters(), 6.5) == 13
    assert layer.gate.weight.grad.sum() == pytest.approx(6)
    assert layer.experts.down_proj.grad.to_local().sum() == pytest.approx(for_this_rank([1.5, 2]))


@on_ranks(2)
def test_a_nan_gradient_on_one_rank_is_seen_by_all():
    layer = layer_with_gradient_norms_3_4_and_12()
    layer.experts.down_proj.grad.to_local()[0, 0, 0] = for_this_rank([3, math.nan])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(layer.parameters(), 1.0, error_if_nonfinite=True)
    assert clip_grad_norm_(layer.parameters(), 1.0).isnan()


def test_clipping_works_without_a_process_group():
    weight = nn.Parameter(torch.zeros(2))
    assert clip_grad_norm_([weight], 1.0) == 0
    weight.grad = torch.tensor([3.0, 4.0])
    assert clip_grad_norm_([weight], 1.0) == 5
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])
    with pytest.raises(ValueError, match="max_norm must be above 0, got -1"):
        clip_grad_norm_([weight], -1)
    with pytest.raises(TypeError, match="norm_type must be a number"):
        clip_grad_norm_([weight], 1, None)
    with pytest.raises(TypeError, match=r"must be a capmoe\.Stats, got NoneType"):
        sum_stats(moe().stats)


def stats_over(model, xs):
    return sum((model(x), capmoe.stats(model))[1] for x in xs)


def assert_same_stats(actual, expected):
    for field in fields(actual):
        value, other = getattr(actual, field.name), getattr(expected, field.name)
        assert value.dtype == other.dtype and torch.equal(value, other), field.name


@on_ranks(2, 4)
def test_statistics_add_up_over_ranks():
    model, reference = with_reference(Net(capacity_factor=0.75, reroute=1))
    expert_parallel(model, mesh_1d(), max_tokens=12)
    xs = batches()
    rank_stats = stats_over(model, [for_this_rank(xs)])
    total = sum_stats(rank_stats)
    assert total.dropped > 0 and total.rerouted > 0
    assert_same_stats(total, stats_over(reference, xs))
    assert_same_stats(rank_stats, stats_over(reference, [for_this_rank(xs)]))
    if dist.get_world_size() == 4:
        half = xs[:2] if dist.get_rank() < 2 else xs[2:]
        assert_same_stats(
            sum_stats(rank_stats, group=mesh_2d().get_group("ep")), stats_over(reference, half)
        )


@on_ranks(2)
def test_frontier_at_fixed_factors_equals_one_process():
    model, reference = with_reference(Net())
    expert_parallel(model, mesh_1d(), max_tokens=12)
    held_out = [for_this_rank(batches()) for _ in range(2)]
    actual = capmoe.frontier(model, held_out, factors=[1.0, 1.5, None])
    expected = capmoe.frontier(reference, held_out, factors=[1.0, 1.5, None])
    assert [p.layers for p in actual.points] == [p.layers for p in expected.points]
