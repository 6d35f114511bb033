"""The layout of the all-to-all's buffers, with all ranks in one process."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from capmoe.core.config import route_options
from capmoe.core.options import Layout
from capmoe.core.records import RouteInputs
from capmoe.ops.routing import route_logits
from capmoe.ops.rows import permute, unpermute
from capmoe.parallel.dispatch import send_buffer_rows


@given(
    tokens=st.integers(0, 9),
    ranks=st.integers(1, 5),
    local_experts=st.integers(1, 3),
    top_k=st.integers(1, 4),
    factor=st.sampled_from([0.3, 1.0, None]),
    pooled=st.booleans(),
)
def test_a_rank_is_sent_each_of_its_tokens_once(
    tokens, ranks, local_experts, top_k, factor, pooled
):
    torch.manual_seed(0)
    num_experts, x = ranks * local_experts, torch.randn(tokens, 5)
    pools = ranks if pooled else None
    options = route_options(num_experts, min(top_k, num_experts), factor, pools=pools)
    routed = route_logits(torch.randn(tokens, num_experts), RouteInputs(), options, "torch")
    rows, _ = options.max_message_sizes(max(tokens, 1), Layout(num_experts, ranks))
    owners = (routed.experts // local_experts).where(routed.slots >= 0, -1)
    is_sent = torch.stack([(owners == rank).any(1) for rank in range(ranks)])
    row_map = send_buffer_rows(is_sent, rows)
    sent = permute(x, row_map, "torch", zero_unused=False)
    for message, is_for_rank in zip(sent.chunk(ranks), is_sent, strict=True):
        assert torch.equal(message[: is_for_rank.sum()], x[is_for_rank])
    summed = unpermute(sent, torch.zeros(tokens, 1, dtype=torch.bool), row_map, "torch")
    torch.testing.assert_close(summed, x * is_sent.sum(0)[:, None])
