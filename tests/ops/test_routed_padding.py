"""A dropless converted model routes its padding, but leaves it out of counts and losses."""

import pytest
import torch

from capmoe.core.config import route_options
from capmoe.core.records import RouteInputs
from capmoe.ops.routing import route_logits


@pytest.mark.parametrize("tokens", [20, 150])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_routed_padding_gets_rows_but_is_not_counted(target, tokens, score):
    logits, mask = torch.randn(tokens, 6), torch.rand(tokens) > 0.3
    logits[:4, 1] = -torch.inf
    logits.requires_grad_()
    options, d_gates = route_options(6, 2, None, score=score), torch.randn(tokens, 2)
    routed = route_logits(
        logits, RouteInputs(mask), options._replace(routes_padding=1), target.backend
    )
    unmasked, masked = (
        route_logits(logits, RouteInputs(m), options, "torch") for m in (None, mask)
    )

    def results(rows, counts):
        losses = [counts.balance_loss, counts.z_loss]
        grad = torch.autograd.grad((rows.gates * d_gates).sum() + sum(losses), logits)
        return [rows.gates, rows.slots, *rows.plan, counts.load, counts.totals[:2], losses, grad]

    torch.testing.assert_close(results(routed, routed), results(unmasked, masked))
