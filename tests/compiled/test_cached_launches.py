"""A step that repeats an earlier step's launches gives the bits that it would have given alone."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from triton.runtime.jit import JITFunction

import capmoe
from capmoe.kernels import launch, tiles
from capmoe.kernels.experts import stage
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import assert_same_bits, step

BF16 = torch.bfloat16


def build(**options):
    return capmoe.MoE(40, 24, 8, 2, 0.7, backend="triton", dtype=BF16, **options).eval()


def only_cached():
    return mock.patch.object(JITFunction, "run", side_effect=AssertionError("not cached"))


def never_cached():
    return mock.patch.object(launch, "_cache_entry", lambda *key: [])


def results(layer, x, cached):
    with torch.no_grad(), contextlib.nullcontext() if cached else never_cached():
        y = layer(x) if cached else layer(x, return_routing=True)[0]
        return [y, capmoe.aux_loss(layer), *vars(layer.stats).values()]


@pytest.mark.parametrize(
    "options",
    [{}, EVERY_OPTION | {"bias": True, "eval_capacity_factor": "same"}],
    ids=["plain", "all"],
)
def test_decoding_other_tokens_in_other_layers(gpu, options):
    first, second = build(**options), build(**options)
    results(first, torch.randn(5, 40, dtype=BF16), cached=True)
    for layer in (first, second):
        x = torch.randn(5, 40, dtype=BF16)
        with only_cached():
            actual = results(layer, x, cached=True)
        assert_same_bits(actual, results(layer, x, cached=False))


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
        results(layer, torch.randn(5, 40, dtype=BF16), cached=True)
    assert len(seen) == 2


@pytest.mark.parametrize("small_bytes", [0, launch.SMALL_BYTES], ids=["separate", "in an arena"])
def test_training_on_other_tokens_in_other_layers(gpu, monkeypatch, small_bytes):
    """These sizes take TMA descriptors on sm_90."""
    monkeypatch.setattr(launch, "SMALL_BYTES", small_bytes)
    options = {"pools": 1, "bias": True, "z_weight": 0.1, "backend": "triton", "dtype": BF16}
    first, second = (capmoe.MoE(64, 32, 2, 1, 0.9, **options) for _ in range(2))
    step(first, torch.randn(150, 64, dtype=BF16))
    x = torch.randn(150, 64, dtype=BF16)
    with never_cached():
        expected = step(copy.deepcopy(second), x)[0]
    with only_cached():
        assert_same_bits(step(second, x)[0], expected)


def test_a_call_with_tied_weights_is_no_model_for_one_without(gpu):
    tied, untied = (
        capmoe.MoE(32, 32, 2, 1, activation="relu", backend="triton", dtype=BF16).eval()
        for _ in range(2)
    )
    tied.experts.down_proj = tied.experts.up_proj
    x = torch.randn(5, 32, dtype=BF16)
    results(tied, x, cached=True)
    assert_same_bits(results(untied, x, cached=True), results(untied, x, cached=False))


@pytest.mark.parametrize("arch", [90])
def test_a_stage_that_gives_a_matmul_to_torch_runs_it_in_every_call(gpu, monkeypatch):
    def with_grouped_mm(problem):
        default = tiles.default_tiles(problem)
        return default._replace(down=default.down._replace(grouped_mm=True))

    monkeypatch.setattr(stage, "matmul_tiles", with_grouped_mm)
    layer = build()
    results(layer, torch.randn(5, 40, dtype=BF16), cached=True)
    x = torch.randn(5, 40, dtype=BF16)
    assert_same_bits(results(layer, x, cached=True), results(layer, x, cached=False))
    assert "project_kernel" not in gpu.launches
