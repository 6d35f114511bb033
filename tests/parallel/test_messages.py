"""The index arithmetic, with all ranks in one process."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from capmoe.core.config import route_options
from capmoe.core.records import RowPlan
from capmoe.ops.routing import route_logits
from capmoe.parallel import messages, packing


@given(
    sizes=st.lists(st.integers(0, 9), min_size=1, max_size=5),
    local_experts=st.integers(1, 3),
    top_k=st.integers(1, 3),
    factor=st.sampled_from([0.3, 1.0, None]),
    width=st.sampled_from([1, 5, 40]),
    spare=st.integers(0, 2),
)
def test_each_expert_is_given_its_tokens_and_nothing_else(
    sizes, local_experts, top_k, factor, width, spare
):
    torch.manual_seed(0)
    ranks, num_experts = len(sizes), len(sizes) * local_experts
    options = route_options(num_experts, min(top_k, num_experts), factor)
    routes = [route_logits(torch.randn(n, num_experts), None, options, "torch") for n in sizes]
    xs = [torch.randn(size, width) for size in sizes]
    most = max(int(routed.offsets[::local_experts].diff().max()) for routed in routes)
    layout = messages.Layout.of(ranks, num_experts, width, max(most + spare, 1))

    sent = []
    for x, routed in zip(xs, routes, strict=True):
        places = messages.outbound_places(routed.plan, layout)
        sent.append(packing.pack(x, messages.make_headers(routed.plan, layout), places, "torch"))
        kept = routed.slots >= 0
        assert torch.equal(sent[-1][places.row_of_assignment[kept]], x[kept.nonzero()[:, 0]])

    for rank in range(ranks):
        received = torch.cat([each.chunk(ranks)[rank] for each in sent])
        counts, num_tokens = messages.read_headers(received, layout)
        assert num_tokens.tolist() == sizes
        offsets, assignment_of_row, row_of_assignment = messages.inbound_plan(counts, layout)
        for local in range(local_experts):
            expected = []
            for x, routed in zip(xs, routes, strict=True):
                here = (routed.experts == rank * local_experts + local) & (routed.slots >= 0)
                expected.append(x[here.nonzero()[:, 0]][routed.slots[here].argsort()])
            rows = assignment_of_row[offsets[local] : offsets[local + 1]]
            assert torch.equal(received[rows], torch.cat(expected))
        used = int(offsets[-1])
        inverse = torch.full((len(received),), -1)
        inverse[assignment_of_row[:used]] = torch.arange(used)
        assert row_of_assignment.flatten().tolist() == inverse.tolist()
        assert (assignment_of_row[used:] == -1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_large_counts_survive_a_narrow_dtype(dtype):
    counts = torch.tensor([[0, 257], [65_793, 2**30 - 1]])
    offsets = torch.nn.functional.pad(counts.flatten().cumsum(0), (1, 0)).int()
    plan = RowPlan(offsets, torch.empty(0), torch.empty(2**30 - 3, 1, device="meta"))
    layout = messages.Layout.of(2, 4, 12, 0)
    read, num_tokens = messages.read_headers(messages.make_headers(plan, layout).to(dtype), layout)
    assert torch.equal(read, counts)
    assert num_tokens.tolist() == [2**30 - 3] * 2
