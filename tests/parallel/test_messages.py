"""The index arithmetic, with all ranks in one process."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from capmoe.core.config import route_options
from capmoe.ops.routing import route_logits
from capmoe.parallel import messages, packing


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
    routed = route_logits(torch.randn(tokens, num_experts), None, options, "torch")
    rows = options.message_rows(max(tokens, 1), num_experts, local_experts)
    counts = messages.choices_by_rank(messages.kept_experts(routed), ranks, local_experts)
    places = messages.places_of(counts > 0, rows)
    sent = packing.pack(x, places, "torch")
    for rank, message in enumerate(sent.chunk(ranks)):
        wanted = ((routed.experts // local_experts == rank) & (routed.slots >= 0)).any(1)
        assert torch.equal(message[: wanted.sum()], x[wanted])
    summed = packing.unpack(sent, routed.gates, places, "torch")
    torch.testing.assert_close(summed, x * (counts > 0).sum(0)[:, None])
