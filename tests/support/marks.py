import pytest


def exhaustive(*values, **options):
    """A case that `make test` leaves to `make test-full`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)
