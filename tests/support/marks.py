"""Marks that choose which cases `make test` runs, and which it leaves to `make test-full`."""

import itertools

import pytest

triton_is_exhaustive = pytest.mark.exhaustive_if(target="triton")
calling_thread_is_exhaustive = pytest.mark.exhaustive_if(either_thread="calling thread")


def exhaustive(*values, **options):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def exhaustive_on_triton(*values, **options):
    """A case that `make test` runs on the torch backend only."""
    return pytest.param(*values, marks=triton_is_exhaustive, **options)


def pairwise(**axes):
    """Parametrize a test with every combination of the axes' values.

    `make test` runs just enough combinations to cover each pair of values. With two axes that would
    be all of them, so it then covers each value.
    """

    def covered_by(case):
        return set(itertools.combinations(enumerate(case), min(2, len(axes) - 1)))

    cases = list(itertools.product(*(range(len(values)) for values in axes.values())))
    uncovered, chosen = set().union(*map(covered_by, cases)), []
    while uncovered:
        chosen.append(max(cases, key=lambda case: len(covered_by(case) & uncovered)))
        uncovered -= covered_by(chosen[-1])
    combinations = zip(cases, itertools.product(*axes.values()), strict=True)
    params = [values if case in chosen else exhaustive(*values) for case, values in combinations]
    return pytest.mark.parametrize(tuple(axes), params, ids=str)
