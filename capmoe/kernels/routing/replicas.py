"""The plan for replicas, in one program. `capmoe.reference.replicas` explains the algorithm.

The state is in registers, with a row for each device and a column for each of its experts.
"""

import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import ReplicaPlan
from capmoe.kernels import tiles
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.group import capacity_for
from capmoe.kernels.segments import segment_lengths


@triton.jit
def _largest(values):
    """The largest value, and a mask of the first element that has it."""
    indices, largest = tl.arange(0, values.shape[0]), tl.max(values)
    return largest, indices == tl.min(tl.where(values == largest, indices, values.shape[0]))


@triton.jit
def _pick(values, is_picked):
    return tl.sum(tl.where(is_picked, values, 0))


@triton.jit(do_not_specialize=["sender", "senders", "numerator", "denominator", "min_capacity"])
def replicas_kernel(
    counts_ptr, layout_ptr, out, sender, senders, numerator, denominator, min_capacity,
    E: tl.constexpr, K: tl.constexpr, POOL: tl.constexpr, REPLICAS: tl.constexpr,
    MAX_LENT: tl.constexpr, DROPLESS: tl.constexpr,
):  # fmt: skip
    P: tl.constexpr = E // POOL
    devices = tl.arange(0, triton.next_power_of_2(P))
    members = tl.arange(0, triton.next_power_of_2(POOL))[None, :]
    live = (devices < P)[:, None] & (members < POOL)
    experts = devices[:, None] * POOL + members
    if layout_ptr is not None:
        experts = tl.load(layout_ptr + experts, live, 0)
    left = tl.zeros(experts.shape, tl.int64)
    before, through, capacity = left, left, tl.full((), 0, tl.int64)
    for rank in range(senders):
        loads = segment_lengths(counts_ptr + rank * (E + 2), experts, live)
        left += loads
        before += tl.where(rank < sender, loads, 0)
        through += tl.where(rank <= sender, loads, 0)
        tokens = tl.load(counts_ptr + rank * (E + 2) + E + 1)
        capacity += POOL * capacity_for(tokens, (numerator, denominator, min_capacity), E, K)
    rows, own_loads = tl.sum(left, 1), through - before
    if DROPLESS:
        capacity = tl.sum(rows)
    target = tl.minimum(tl.cdiv(tl.sum(rows), P), capacity)
    tl.store(out.loads + devices, rows, devices < P)

    hosted, sent, num_hosted = tl.zeros_like(rows), tl.zeros_like(rows), tl.zeros_like(devices)
    lent_as = tl.full(experts.shape, -1, tl.int32)  # an expert's index among those that are lent
    slots = tl.arange(0, triton.next_power_of_2(REPLICAS))[None, :]
    copied = tl.full((devices.shape[0], slots.shape[1]), -1, tl.int32)
    sources, ends = copied, tl.zeros(copied.shape, tl.int64)
    is_moving = target > 0
    while is_moving:
        num_lent = tl.max(lent_as, 1)[:, None] + 1
        lendable = tl.where((lent_as >= 0) | (num_lent < MAX_LENT), left, 0)
        surplus, lender = _largest(tl.where(tl.max(lendable, 1) > 0, rows - target, 0))
        room, host = _largest(tl.where((num_hosted < REPLICAS) & (devices < P), target - rows, 0))
        is_moving = (surplus > 0) & (room > 0)
        if is_moving:
            available, member = _largest(tl.max(tl.where(lender[:, None], lendable, 0), 0))
            expert, count = lender[:, None] & member[None, :], tl.minimum(available, room)
            start = _pick(before, expert) * count // available
            end = _pick(through, expert) * count // available
            left -= tl.where(expert, count, 0)
            before -= tl.where(expert, start, 0)
            through -= tl.where(expert, end, 0)
            rows += tl.where(host, count, 0) - tl.where(lender, count, 0)
            hosted += tl.where(host, count, 0)
            sent += tl.where(host, end - start, 0)
            lent_as = tl.where(expert & (lent_as < 0), num_lent, lent_as)

            replica = host[:, None] & (slots == num_hosted[:, None])
            num_hosted += host.to(tl.int32)
            source = _pick(devices[:, None] * MAX_LENT + lent_as, expert)
            copied = tl.where(replica, _pick(experts, expert), copied)
            sources = tl.where(replica, source, sources)
            moved = _pick(own_loads - (through - before), expert)
            ends = tl.where(replica & (end > start), moved, ends)

    replicas, exists = (
        devices[:, None] * REPLICAS + slots,
        (devices < P)[:, None] & (slots < REPLICAS),
    )
    tl.store(out.experts + replicas, copied, exists)
    tl.store(out.sources + replicas, sources, exists)
    tl.store(out.ends + replicas, ends, exists)
    for index in range(MAX_LENT):
        lent = tl.sum(tl.where(lent_as == index, members, 0), 1)
        tl.store(out.lent + devices * MAX_LENT + index, lent, devices < P)
    at_home, kept = tl.maximum(rows - hosted, 1), tl.minimum(rows, capacity) - hosted
    rooms = tl.sum(through, 1) * kept // at_home - tl.sum(before, 1) * kept // at_home
    tl.store(out.quotas + experts, own_loads - (through - before), live)
    tl.store(out.quotas + E + devices, rooms, devices < P)
    tl.store(out.loads + P + devices, rows, devices < P)
    tl.store(out.loads + 2 * P + devices, hosted, devices < P)
    tl.store(out.loads + 3 * P + devices, sent, devices < P)


def plan_replicas(
    counts: Tensor, sender: int, layout: Tensor | None, options: RouteOptions
) -> ReplicaPlan:
    out = ReplicaPlan.empty(counts, options)
    launch(
        replicas_kernel, (1,),
        counts, layout, out, sender, len(counts),
        options.factor_numerator, options.factor_denominator, options.min_capacity,
        E=counts.shape[1] - 2, K=options.top_k, POOL=options.pool_size, REPLICAS=options.replicas,
        MAX_LENT=options.max_lent, DROPLESS=bool(options.dropless), num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
    return out
