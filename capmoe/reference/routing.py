"""Logits to choices, slots and the row plan."""

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.capacity import capacity_of
from capmoe.options import RouteOptions
from capmoe.records import Routed, RoutedGrads


def _screen(logits: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Logits with unusable rows zeroed, and [T, 1] flags: usable, and real but not usable."""
    finite = logits.amax(1, keepdim=True).isfinite()
    real = torch.ones_like(finite) if mask is None else mask[:, None]
    usable = real & finite
    return logits.where(usable, 0.0), usable, real & ~finite


def _rank(queues: Tensor, scores: Tensor, lengths: Tensor, by_position: int) -> Tensor:
    """Each assignment's place in its queue. Stable sorts give a tie to the earlier token."""
    places = torch.arange(len(queues), device=queues.device)
    order = places if by_position else scores.argsort(descending=True, stable=True)
    order = order[queues[order].argsort(stable=True)]
    starts = lengths.cumsum(0) - lengths
    return torch.empty_like(places).scatter_(0, order, places) - starts[queues]


def route_forward(logits: Tensor, mask: Tensor | None, options: RouteOptions) -> Routed:
    (num_tokens, num_experts), top_k = logits.shape, options.top_k
    logits, usable, broken = _screen(logits, mask)
    probs = logits.softmax(1).where(usable, 0.0)
    best, experts = (part[:, :top_k] for part in logits.sort(dim=1, descending=True, stable=True))
    scores = probs.gather(1, experts)

    # Assignments that ask for nothing wait in an extra queue, which admits nobody.
    asked = usable & (best > -torch.inf)
    queues = experts.where(asked, num_experts).flatten()
    lengths = queues.bincount(minlength=num_experts + 1)
    load = lengths[:-1].clone()
    ranks = _rank(queues, scores.flatten(), lengths, options.by_position).view(num_tokens, top_k)

    num_real = usable.sum() + broken.sum()
    ratio = (options.factor_numerator, options.factor_denominator)
    limit = capacity_of(num_real, num_experts, top_k, ratio, options.min_capacity)
    kept = asked & (ranks < limit)
    gates = scores / scores.sum(1, keepdim=True) if options.normalize_gates else scores

    offsets = F.pad(load.minimum(limit).cumsum(0), (1, 0))
    rows = (offsets[experts] + ranks).where(kept, -1)
    assignment_of_row = rows.new_full((options.max_rows(num_tokens, num_experts),), -1)
    assignment_of_row[rows[kept]] = kept.flatten().nonzero().squeeze(1)

    divisor = num_real.clamp(min=1)
    balance_loss = num_experts / top_k * ((probs.sum(0) / divisor) * load).sum() / divisor
    z_loss = logits.logsumexp(1, keepdim=True).where(usable, 0.0).square().sum() / divisor
    return Routed(
        scores=scores.masked_fill(broken, torch.nan),
        gates=gates.where(kept, 0.0).masked_fill(broken, torch.nan),
        balance_loss=balance_loss.masked_fill(broken.any(), torch.nan),
        z_loss=z_loss.masked_fill(broken.any(), torch.nan),
        experts=experts.clone(memory_format=torch.contiguous_format),
        slots=ranks.where(kept, -1),
        load=load,
        totals=torch.stack([num_real, usable.sum(), limit]),
        offsets=offsets.int(),
        assignment_of_row=assignment_of_row.int(),
        row_of_assignment=rows.int(),
    )


def route_backward(
    grads: RoutedGrads,
    logits: Tensor,
    mask: Tensor | None,
    experts: Tensor,
    row_of_assignment: Tensor,
    load: Tensor,
    totals: Tensor,
    normalize_gates: bool,
) -> Tensor:
    num_experts, top_k = logits.shape[1], experts.shape[1]
    logits, usable, broken = _screen(logits, mask)
    probs = logits.softmax(1)
    scores = probs.gather(1, experts)
    divisor = totals[0].clamp(min=1)

    d_scores = torch.zeros_like(scores)
    if grads.gates is not None:
        d_scores = grads.gates.where(row_of_assignment >= 0, 0.0)
        if normalize_gates:
            total = scores.sum(1, keepdim=True)
            d_scores = (d_scores - (d_scores * scores).sum(1, keepdim=True) / total) / total
    if grads.scores is not None:
        d_scores = d_scores + grads.scores
    d_probs = torch.zeros_like(probs).scatter_(1, experts, d_scores)
    if grads.balance_loss is not None:
        d_probs += grads.balance_loss * (num_experts / top_k) / divisor * load / divisor

    d_probs -= (probs * d_probs).sum(1, keepdim=True)
    if grads.z_loss is not None:
        d_probs += grads.z_loss * 2 / divisor * logits.logsumexp(1, keepdim=True)
    return (probs * d_probs).where(usable, 0.0).masked_fill(broken, torch.nan)
