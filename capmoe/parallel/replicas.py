"""Carrying out a plan for replicas: where each assignment goes, and how weights are borrowed.

Weights move in two all-to-alls whose sizes are fixed, and do not grow with the number of ranks. In
the first, each rank cuts the experts that it lends into one slice for each rank. In the second,
each rank forwards to each host the slices that it needs. So the host never has to learn on its CPU
who lends to it. Autograd sends the gradients back along the same path.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from capmoe._compat import all_to_all, waited_for
from capmoe.core.options import Layout
from capmoe.core.records import ExpertWeights, ReplicaPlan, Routed, RowMap
from capmoe.ops.rows import permute


def destinations(routed: Routed, plan: ReplicaPlan, layout: Layout) -> Tensor:
    """Each assignment's expert or replica. Each rank's replicas are numbered after its experts."""
    experts, slots, replicas = routed.experts, routed.slots, plan.ends.shape[1]
    # An expert's first slots go to its replicas, each of which takes them up to its end. So among
    # the replicas sorted by (expert, end), a slot belongs to the first one after (expert, slot).
    ends, by_end = ((plan.experts << 32) + plan.ends).flatten().sort(stable=True)
    next_end = torch.searchsorted(ends, (experts << 32) + slots, right=True)
    replica = by_end[next_end.clamp(max=len(ends) - 1)]
    away = replica + (replica // replicas + 1) * layout.experts_per_device
    return away.where(slots < plan.quotas[experts], experts + layout.device_of(experts) * replicas)


def borrow(
    weights: ExpertWeights,
    plan: ReplicaPlan,
    dtype: torch.dtype,
    group: tuple[DeviceMesh, int],
    backend: str,
) -> Callable[[], ExpertWeights]:
    """Start to fetch this rank's replicas in `dtype`, and return a function that awaits them."""
    (ranks, replicas), lent = plan.sources.shape, plan.lent[group[0].get_local_rank(group[1])]
    parts = [w.index_select(0, lent).flatten(1).to(dtype) for w in weights if w is not None]
    sizes = [part.shape[1] for part in parts]
    sizes.append(-sum(sizes) % ranks)  # this padding lets the ranks divide an expert
    packed = F.pad(torch.cat(parts, 1), (0, sizes[-1])) if sizes[-1] else torch.cat(parts, 1)
    slices = all_to_all(packed.view(len(lent), ranks, -1).transpose(0, 1).flatten(0, 1), group)
    # The backward pass of `permute` sums an expert's gradients in fp32, in the order of its hosts.
    wanted = permute(waited_for(slices), _slices_for_hosts(plan), backend, zero_unused=False)
    received = all_to_all(wanted, group)

    def wait() -> ExpertWeights:
        whole = waited_for(received).view(ranks, replicas, -1).transpose(0, 1).flatten(1)
        pieces = iter(whole.split(sizes, 1))
        copies = [w if w is None else next(pieces).view(-1, *w.shape[1:]) for w in weights]
        return ExpertWeights(*copies)  # type: ignore[arg-type]

    return wait


def _slices_for_hosts(plan: ReplicaPlan) -> RowMap:
    """Map the lent experts to the replicas, as if each were a token and each host a choice."""
    sources, ranks = plan.sources, len(plan.sources)
    numbers = torch.arange(plan.lent.numel(), device=sources.device)
    is_copy = sources == numbers[:, None, None]  # [lent experts, hosts, replicas]
    return RowMap(
        (sources * ranks + numbers[:ranks, None]).where(sources >= 0, -1).flatten().int(),
        numbers[: sources.numel()].view_as(sources).where(is_copy, -1).amax(2).int(),
    )
