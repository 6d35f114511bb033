"""The plan for replicas: which device computes which of a busy expert's rows in this call.

Each move takes rows of the busiest device's busiest expert, and gives them to the emptiest device
that can host another replica. A move fills its host to the mean if it can, even where that leaves
the lender below the mean, since a later move can fill the lender. That idea is MoonEP's.

A lender's busiest expert has more than 1 / N of the mean, where N is the number of experts on a
device. So N moves fill any host, and with N replicas no device stays above the mean.
"""

import torch
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import ReplicaPlan


def plan_replicas(
    counts: Tensor, sender: int, layout: Tensor | None, options: RouteOptions
) -> ReplicaPlan:
    """`counts` [senders, E + 2] has each sender's row offsets, and then its real tokens."""
    num_experts, size, replicas = counts.shape[1] - 2, options.pool_size, options.replicas
    order = list(range(num_experts)) if layout is None else layout[0].tolist()
    members = [order[first : first + size] for first in range(0, num_experts, size)]
    loads = counts[:, :-1].diff()
    # These count the rows that are still at home: of all senders, of those before this sender, and
    # of those up to and including it.
    left, before, through = (loads[:end].sum(0).tolist() for end in (None, sender, sender + 1))
    rows = [sum(left[expert] for expert in pool) for pool in members]
    capacity = sum(size * options.capacity(n, num_experts) for n in counts[:, -1].tolist())
    capacity = sum(rows) if options.dropless else capacity
    target, devices = min(-(-sum(rows) // len(rows)), capacity), range(len(rows))

    initial, hosted, sent = rows.copy(), [0] * len(rows), [0] * len(rows)
    moved, lent = [0] * num_experts, [list[int]() for _ in devices]
    hosts = [list[tuple[int, int, int]]() for _ in devices]  # each replica's expert, source and end

    def lendable(device: int) -> list[int]:
        is_at_limit = len(lent[device]) == options.max_lent
        return [e for e in members[device] if e in lent[device]] if is_at_limit else members[device]

    while True:
        lenders = [d for d in devices if rows[d] > target and any(left[e] for e in lendable(d))]
        with_room = [d for d in devices if rows[d] < target and len(hosts[d]) < replicas]
        if not (lenders and with_room):
            break
        lender, host = max(lenders, key=rows.__getitem__), min(with_room, key=rows.__getitem__)
        expert = max(lendable(lender), key=left.__getitem__)
        if expert not in lent[lender]:
            lent[lender].append(expert)
        # Each sender gives its proportion of the rows, which keeps the ranks' messages even.
        count = min(left[expert], target - rows[host])
        start, end = (n[expert] * count // left[expert] for n in (before, through))
        for tally, index, change in (
            (left, expert, -count), (before, expert, -start), (through, expert, -end),
            (rows, lender, -count), (rows, host, count), (hosted, host, count),
            (moved, expert, end - start), (sent, host, end - start),
        ):  # fmt: skip
            tally[index] += change
        source = lender * options.max_lent + lent[lender].index(expert)
        hosts[host].append((expert, source, moved[expert] if end > start else 0))

    def room(device: int) -> int:
        """This sender's proportion of the slots that the device has for its own experts."""
        at_home = rows[device] - hosted[device]
        kept = min(at_home, capacity - hosted[device])
        start, end = (sum(n[e] for e in members[device]) for n in (before, through))
        return end * kept // max(at_home, 1) - start * kept // max(at_home, 1)

    table = counts.new_tensor([used + [(-1, -1, 0)] * (replicas - len(used)) for used in hosts])
    experts, sources, ends = (column.contiguous() for column in table.unbind(2))
    indices = [[members[d].index(expert) for expert in lent[d]] for d in devices]
    return ReplicaPlan(
        experts,
        sources,
        ends,
        lent=counts.new_tensor([used + [0] * (options.max_lent - len(used)) for used in indices]),
        quotas=counts.new_tensor([*moved, *map(room, devices)], dtype=torch.int32),
        loads=counts.new_tensor([initial, rows, hosted, sent]),
    )
