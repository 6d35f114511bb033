import pytest
import torch

import capmoe


@pytest.fixture
def route(target):
    """`capmoe.route` on each backend in turn. The logits can be a list."""

    def call(logits, top_k=1, factor=1.0, **options):
        logits = logits if torch.is_tensor(logits) else torch.tensor(logits, dtype=torch.float32)
        return capmoe.route(logits, top_k, factor, backend=target.backend, **options)

    return call
