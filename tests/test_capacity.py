"""`expert_capacity`, and the drop rate of a uniformly random router."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capmoe import expert_capacity
from capmoe.layers.inputs import fair_drop_rate
from tests.support import oracle


@pytest.mark.parametrize(
    ("tokens", "experts", "factor", "top_k", "expected"),
    [
        (256, 8, 1.0, 1, 32),
        (256, 8, 0.5, 1, 16),
        (400, 8, 1.1, 1, 55),
        (25, 2, 1.2, 1, 15),
        (2400, 8, 5 / 3, 1, 500),
        (2400, 8, Fraction(5, 3), 1, 500),
        (np.int64(400), np.int32(8), np.float32(1.1), 1, 55),
        (64, 16, 1, 8, 32),
        (4, 2, 2, 2, 4),
        (100, 8, None, 1, 100),
        (100, 1024, 1e300, 1, 100),
        (0, 8, 1.0, 2, 0),
    ],
)
def test_capacity_has_the_expected_value_and_is_an_int(tokens, experts, factor, top_k, expected):
    capacity = expert_capacity(tokens, experts, factor, top_k)
    assert capacity == expected
    assert type(capacity) is int


@given(st.integers(0, 10**7), st.integers(32, 1024), st.integers(1, 32), st.integers(1, 50_000))
def test_capacity_is_exact_for_four_decimals(tokens, experts, top_k, ten_thousandths):
    factor = ten_thousandths / 10_000
    expected = oracle.capacity(tokens, experts, top_k, factor, min_capacity=3)
    assert expert_capacity(tokens, experts, factor, top_k, min_capacity=3) == expected


@pytest.mark.parametrize("factor", [0, -1.0, math.nan, math.inf, 1e-9, "1.25", True])
def test_the_error_for_a_bad_factor_names_it(factor):
    with pytest.raises((ValueError, TypeError), match=f"capacity_factor.*None.*{factor}"):
        expert_capacity(256, 8, factor)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((-1, 8, 1.0), "num_tokens must be at least 0, got -1"),
        ((2.5, 8, 1.0), "num_tokens must be an integer, got 2.5"),
        ((8, 0, 1.0), "num_experts must be between 1 and 1024, got 0"),
        ((8, 4, 1.0, 5), r"top_k must be at most num_experts \(4\), got 5"),
    ],
)
def test_the_error_for_a_bad_size_names_it(args, message):
    with pytest.raises((ValueError, TypeError), match=message):
        expert_capacity(*args)


def test_a_uniformly_random_router_still_drops_tokens():
    assert fair_drop_rate(256, 8, 1, 32) == pytest.approx(0.066, abs=5e-4)
    assert fair_drop_rate(256, 8, 1, 38) == pytest.approx(0.011, abs=5e-4)
    assert fair_drop_rate(2, 2, 1, 1) == pytest.approx(0.25)
