import gc

import pytest


@pytest.fixture
def frozen_heap():
    """A Trainer runs `gc.collect`, which would otherwise take half of each short run."""
    gc.freeze()
    yield
    gc.unfreeze()
