"""The plan for replicas, against dealing out the assignments one by one and against a search."""

import itertools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from capmoe.core.config import layout_table, route_options
from capmoe.ops.routing import plan_replicas
from tests.conftest import Target
from tests.support import oracle

# Each is (devices, experts on a device, replicas). A GPU compiles the kernel for each.
SIZES = [(2, 3, 1), (3, 2, 1), (3, 2, 2), (5, 1, 1), (4, 5, 2)]


def draw_loads(seed, senders, num_experts):
    """[senders, E] loads of top-1 routing, from even to collapsed. Some senders are empty."""
    rng = torch.Generator("cpu").manual_seed(seed)
    skew = (torch.randn(num_experts, generator=rng, device="cpu") * (seed % 4)).softmax(0)
    tokens = torch.randint(-5, 40, (senders, 1), generator=rng, device="cpu").clamp(min=0)
    return torch.poisson(skew * tokens, rng).long()


def plans_for(target, loads, devices, replicas, factor, layout=None):
    options = route_options(loads.shape[1], 1, factor, pools=devices, replicas=replicas)
    counts = torch.cat([F.pad(loads.cumsum(1), (1, 0)), loads.sum(1, keepdim=True)], 1)
    counts, table = counts.to(target.device), layout and layout_table(layout, target.device)
    return [plan_replicas(counts, s, table, options, target.backend) for s in range(len(loads))]


def least_busiest(totals, devices, replicas):
    """The best that any choice of replicas allows, by Hall's theorem for each choice."""
    size, best = len(totals) // devices, sum(totals)
    groups = [set(g) for n in range(devices) for g in itertools.combinations(range(devices), n + 1)]
    for copies in itertools.product(
        itertools.combinations(range(len(totals)), replicas), repeat=devices
    ):
        holders = [
            {e // size} | {d for d in range(devices) if e in copies[d]} for e in range(len(totals))
        ]
        confined = [
            sum(n for n, at in zip(totals, holders, strict=True) if at <= g) for g in groups
        ]
        best = min(best, max(-(-n // len(g)) for n, g in zip(confined, groups, strict=True)))
    return best


def check_plan(target, size, seed, factor, senders):
    devices, per_device, replicas = size
    num_experts = devices * per_device
    order = torch.randperm(
        num_experts, generator=torch.Generator("cpu").manual_seed(seed), device="cpu"
    )
    layout = tuple(order.tolist()) if seed % 2 else None
    order, loads = list(layout or range(num_experts)), draw_loads(seed, senders, num_experts)
    plans = plans_for(target, loads, devices, replicas, factor, layout)
    experts, sources, lent = (
        t.tolist() for t in (plans[0].experts, plans[0].sources, plans[0].lent)
    )
    for expert, source in zip(itertools.chain(*experts), itertools.chain(*sources), strict=True):
        lender, index = divmod(source, len(lent[0]))
        assert expert == (order[lender * per_device + lent[lender][index]] if source >= 0 else -1)

    hosted, at_home, kept = Counter(), Counter(), Counter()
    for plan, sender_loads in zip(plans, loads.tolist(), strict=True):
        assert plan.experts.tolist() == experts and plan.lent.tolist() == lent
        ends, quotas, sent, left = plan.ends.tolist(), plan.quotas.tolist(), Counter(), Counter()
        for expert, load in enumerate(sender_loads):
            hosts = sorted(
                (ends[d][b], d)
                for d in range(devices)
                for b in range(replicas)
                if experts[d][b] == expert
            )
            assert quotas[expert] == max([0, *(end for end, _ in hosts)]) <= load
            for slot in range(load):
                host = next((d for end, d in hosts if slot < end), None)
                if host is None:
                    left[order.index(expert) // per_device] += 1
                else:
                    sent[host] += 1
        assert plan.loads[3].tolist() == [sent[d] for d in range(devices)]
        assert all(0 <= quotas[num_experts + d] <= left[d] for d in range(devices))
        hosted, at_home = hosted + sent, at_home + left
        kept += sent + Counter(dict(enumerate(quotas[num_experts:])))

    before, after, in_replicas, _ = plans[0].loads.tolist()
    assert before == loads.sum(0)[order].view(devices, -1).sum(1).tolist()
    assert in_replicas == [hosted[d] for d in range(devices)]
    assert after == [hosted[d] + at_home[d] for d in range(devices)]
    slots = per_device * sum(
        oracle.capacity(n, num_experts, 1, factor) for n in loads.sum(1).tolist()
    )
    assert [kept[d] for d in range(devices)] == [min(rows, slots) for rows in after]
    assert max(after) <= max(before)
    assert sum(max(n - slots, 0) for n in after) <= sum(max(n - slots, 0) for n in before)
    if replicas == per_device and factor != 0.6:
        assert max(after) == -(-sum(after) // devices) <= slots
    return plans


@pytest.mark.parametrize("size", SIZES, ids=str)
@settings(max_examples=12)
@given(
    seed=st.integers(0, 1000),
    factor=st.sampled_from([0.6, 1.0, 1.0, 1.3, None]),
    senders=st.sampled_from([1, 3]),
)
def test_the_plan_is_what_dealing_out_each_assignment_gives(target, size, seed, factor, senders):
    plans = check_plan(target, size, seed, factor, senders)
    if target.backend != "torch":
        expected = check_plan(target._replace(backend="torch"), size, seed, factor, senders)
        torch.testing.assert_close(plans, expected)


@pytest.mark.parametrize(("devices", "per_device", "replicas"), [(2, 3, 1), (2, 3, 2), (3, 2, 1)])
def test_the_plan_is_as_good_as_a_search_on_two_devices_and_mostly_on_three(
    devices, per_device, replicas
):
    gaps, target = [], Target("torch", "cpu")
    for seed in range(40):
        loads = draw_loads(seed, 3, devices * per_device)
        busiest = int(plans_for(target, loads, devices, replicas, None)[0].loads[1].max())
        gaps.append(busiest - least_busiest(loads.sum(0).tolist(), devices, replicas))
    assert min(gaps) == 0 and gaps.count(0) >= (40 if devices == 2 else 32)
