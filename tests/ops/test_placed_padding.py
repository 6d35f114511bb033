"""Routing for a dropless converted model, which computes its padding and counts none of it."""

import pytest
import torch

from capmoe.core.config import route_options
from capmoe.ops.routing import route_logits


@pytest.mark.parametrize("tokens", [20, 150])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_rows_are_as_without_the_mask_and_counts_as_with_it(target, tokens, score):
    logits, mask = torch.randn(tokens, 6), torch.rand(tokens) > 0.3
    logits[:4, 1] = -torch.inf
    logits.requires_grad_()
    options, pull = route_options(6, 2, None, score=score), torch.randn(tokens, 2)
    placed = route_logits(logits, mask, options._replace(routes_padding=1), target.backend)
    unmasked, masked = (route_logits(logits, each, options, "torch") for each in (None, mask))

    def results(rows, counts):
        losses = [counts.balance_loss, counts.z_loss]
        grad = torch.autograd.grad((rows.gates * pull).sum() + sum(losses), logits)
        return [rows.gates, rows.slots, *rows.plan, counts.load, counts.totals[:2], losses, grad]

    torch.testing.assert_close(results(placed, placed), results(unmasked, masked))
