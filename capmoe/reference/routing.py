"""Choices to slots and the row plan, and the gradient of the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.capacity import capacity_of
from capmoe.options import RouteOptions
from capmoe.records import Routed, RoutedGrads, RoutedSaved
from capmoe.reference.scores import Scored, choose, gate_sources, score, shares, top_k


def _queue(
    experts: Tensor, asked: Tensor, scored: Scored, options: RouteOptions
) -> tuple[Tensor, Tensor]:
    """Each assignment's place in its expert's queue, and the queues' lengths."""
    num_experts = scored.scores.shape[1]
    # Assignments that ask for nothing wait in an extra queue, which admits nobody.
    queues = experts.where(asked, num_experts).flatten()
    lengths = queues.bincount(minlength=num_experts + 1)
    # Stable sorts give a tie to the earlier token.
    order = places = torch.arange(len(queues), device=queues.device)
    if not options.by_position:
        order = scored.scores.gather(1, experts).flatten().argsort(descending=True, stable=True)
    order = order[queues[order].argsort(stable=True)]
    starts = lengths.cumsum(0) - lengths
    ranks = torch.empty_like(places).scatter_(0, order, places) - starts[queues]
    return ranks.view_as(experts), lengths[:-1].clone()


def _bids(
    preferences: Tensor, experts: Tensor, waiting: Tensor, has_room: Tensor
) -> tuple[Tensor, Tensor]:
    """The next expert for each waiting assignment, and whether there is one.

    An expert that refused a token is full, so all that the token has tried are full or in its row.
    """
    tokens = waiting.any(1).nonzero().squeeze(1)
    untried = preferences[tokens].where(has_room, -torch.inf)
    untried.scatter_(1, experts[tokens], -torch.inf)
    turns = (waiting[tokens].cumsum(1) - 1).clamp(min=0)
    bids, bidding = experts.clone(), waiting.clone()
    bids[tokens] = top_k(untried, experts.shape[1]).gather(1, turns)
    bidding[tokens] &= untried.gather(1, bids[tokens]) > -torch.inf
    return bids, bidding


def route_forward(
    logits: Tensor, mask: Tensor | None, bias: Tensor | None, options: RouteOptions
) -> Routed:
    (num_tokens, num_experts), k = logits.shape, options.top_k
    scored = score(logits, mask, options)
    usable, broken = scored.usable, scored.broken
    num_real = usable.sum() + broken.sum()
    ratio = (options.factor_numerator, options.factor_denominator)
    limit = capacity_of(num_real, num_experts, k, ratio, options.min_capacity)

    wishes, preferences = choose(scored, bias, options)
    asked = usable & (scored.logits.gather(1, wishes) > -torch.inf)
    ranks, load = _queue(wishes, asked, scored, options)
    experts, slots, filled = wishes, ranks.where(asked & (ranks < limit), -1), load.minimum(limit)
    for _ in range(options.reroute):
        bids, bidding = _bids(preferences, experts, asked & (slots < 0), filled < limit)
        ranks, newcomers = _queue(bids, bidding, scored, options)
        ranks += filled[bids]
        admitted = bidding & (ranks < limit)
        experts, slots = bids.where(admitted, experts), ranks.where(admitted, slots)
        filled = (filled + newcomers).minimum(limit)

    kept, scores = slots >= 0, scored.scores.gather(1, experts)
    sources = gate_sources(scored, wishes, experts)
    if options.normalize_gates:
        gates = shares(scored, wishes, sources)
    else:
        gates = scores if sources is experts else scored.scores.gather(1, sources)
    offsets = F.pad(filled.cumsum(0), (1, 0))
    rows = (offsets[experts] + slots).where(kept, -1)
    # The last place takes those without a row.
    assignment_of_row = rows.new_full((options.max_rows(num_tokens, num_experts) + 1,), -1)
    assignment_of_row[rows.flatten()] = torch.arange(rows.numel(), device=rows.device)

    divisor = num_real.clamp(min=1)
    mean_probs = (scored.probs * usable).sum(0) / divisor
    balance_loss = num_experts / k * (mean_probs * load).sum() / divisor
    z_loss = scored.logits.logsumexp(1, keepdim=True).where(usable, 0.0).square().sum() / divisor
    return Routed(
        scores=scores.where(usable, 0.0).masked_fill(broken, torch.nan),
        gates=(gates * options.gate_scale).where(kept, 0.0).masked_fill(broken, torch.nan),
        balance_loss=balance_loss.masked_fill(broken.any(), torch.nan),
        z_loss=z_loss.masked_fill(broken.any(), torch.nan),
        experts=experts,
        wishes=wishes if options.reroute else wishes.new_empty(0, k),
        slots=slots,
        load=load,
        totals=torch.stack([num_real, usable.sum(), limit]),
        offsets=offsets.int(),
        assignment_of_row=assignment_of_row[:-1].int(),
        row_of_assignment=rows.int(),
    )


def route_backward(grads: RoutedGrads, saved: RoutedSaved, options: RouteOptions) -> Tensor:
    scored, experts = score(saved.logits, saved.mask, options), saved.experts
    probs, divisor = scored.probs, saved.totals[0].clamp(min=1)

    d_strengths = torch.zeros_like(probs)

    def through_scores(d_scores: Tensor, columns: Tensor) -> None:
        pulls = d_scores * scored.scores.gather(1, columns)
        d_strengths.scatter_add_(1, columns, pulls)
        if not options.sigmoid:
            d_strengths.sub_(probs * pulls.sum(1, keepdim=True))

    if grads.gates is not None:
        d_gates = grads.gates.where(saved.row_of_assignment >= 0, 0.0) * options.gate_scale
        wishes = saved.wishes if options.reroute else experts
        sources = gate_sources(scored, wishes, experts)
        if options.normalize_gates:
            pulls = d_gates * shares(scored, wishes, sources)
            pushes = shares(scored, wishes, wishes) * pulls.sum(1, keepdim=True)
            d_strengths.scatter_(1, sources, pulls).scatter_add_(1, wishes, -pushes)
        else:
            through_scores(d_gates, sources)
    if grads.scores is not None:
        through_scores(grads.scores, experts)
    if grads.balance_loss is not None:
        weight = grads.balance_loss * (probs.shape[1] / options.top_k) / divisor
        d_probs = weight * saved.load / divisor
        d_strengths += probs * (d_probs - (probs * d_probs).sum(1, keepdim=True))

    d_logits = d_strengths * (-scored.logits).sigmoid() if options.sigmoid else d_strengths
    if grads.z_loss is not None:
        logsumexp = scored.logits.logsumexp(1, keepdim=True)
        d_logits += grads.z_loss * 2 / divisor * logsumexp * scored.logits.softmax(1)
    return d_logits.where(scored.usable, 0.0).masked_fill(scored.broken, torch.nan)
