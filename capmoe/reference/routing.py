"""Choices to slots and the row plan, and the gradient of the logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.options import UNSCALED, RouteOptions
from capmoe.core.records import Routed, RoutedGrads, RoutedSaved
from capmoe.reference.scores import FEW_KEYS, Scored, choose, gate_sources, logsumexp, shares, top_k

INDEX_BITS = 21


class Queues(NamedTuple):
    """The assignments in one line: by expert, strongest first, and last those that ask nothing."""

    order: Tensor  # [T * k]: the assignment at each place
    places: Tensor  # [T, k]: the place of each assignment
    ranks: Tensor  # [T, k]: its place among its expert's
    lengths: Tensor  # [E]
    starts: Tensor  # [E + 1]


def _stable_order(keys: Tensor) -> Tensor:
    """The argsort of keys of up to 42 bits. NumPy sorts values with SIMD, several times faster."""
    if not keys.is_cpu or not FEW_KEYS < len(keys) <= 2**INDEX_BITS:
        return keys.argsort(stable=True)
    indexed = (keys << INDEX_BITS).add_(torch.arange(len(keys), device="cpu"))
    indexed.numpy().sort()
    return indexed.bitwise_and_(2**INDEX_BITS - 1)


def _queue(
    experts: Tensor, asked: Tensor | None, scores: Tensor, num_experts: int, options: RouteOptions
) -> Queues:
    queues = experts if asked is None else experts.where(asked, num_experts)
    ids = queues.view(-1)
    # Stable sorts give a tie to the earlier token.
    if options.by_position:
        order = ids.argsort(stable=True)
    elif scores.dtype == torch.float32:  # a score is not negative, so it sorts as its bits do
        order = _stable_order((queues << 31).sub_(scores.view(torch.int32)).view(-1))
    else:
        order = scores.view(-1).argsort(descending=True, stable=True)
        order = order[ids[order].argsort(stable=True)]
    places = torch.empty_like(experts)
    places.view(-1).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    lengths = ids.bincount(minlength=num_experts)[:num_experts]
    starts = F.pad(lengths.cumsum(0), (1, 0))
    return Queues(order, places, places - starts.take(queues), lengths, starts)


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


def _rerouted(
    wishes: Tensor,
    slots: Tensor,
    filled: Tensor,
    asked: Tensor | None,
    preferences: Tensor,
    scores: Tensor,
    limit: int,
    options: RouteOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """Experts, slots, and how many slots each expert has filled, after the rounds of rerouting."""
    experts = wishes
    for _ in range(options.reroute):
        waiting = slots < 0 if asked is None else asked & (slots < 0)
        bids, bidding = _bids(preferences, experts, waiting, filled < limit)
        newcomers = _queue(bids, bidding, scores.gather(1, bids), len(filled), options)
        ranks = newcomers.ranks + filled[bids]
        admitted = bidding & (ranks < limit)
        experts, slots = bids.where(admitted, experts), ranks.where(admitted, slots)
        filled = (filled + newcomers.lengths).clamp(max=limit)
    return experts, slots, filled


def _losses(scored: Scored, load: Tensor, num_real: int, k: int) -> tuple[Tensor, Tensor]:
    divisor, probs = max(num_real, 1), scored.if_counted(scored.probs)
    balance_loss = probs.sum(0).mul_(load).sum().mul_(len(load) / k / divisor**2)
    logsumexps = scored.if_counted(logsumexp(scored))
    return balance_loss, logsumexps.square_().sum().div_(divisor)


def route_forward(
    logits: Tensor, mask: Tensor | None, bias: Tensor | None, options: RouteOptions
) -> Routed:
    (num_tokens, num_experts), k = logits.shape, options.top_k
    scored = Scored(logits, mask, options)
    num_real = num_tokens if mask is None else int(mask.sum())
    num_counted = num_real if scored.counted is None else int(scored.counted.sum())
    limit = num_tokens if options.places_padding else options.capacity(num_real, num_experts)

    wishes, preferences = choose(scored, bias, options)
    experts, scores, asked = wishes, scored.scores.gather(1, wishes), None
    if scored.usable is not None:
        asked = scored.usable & (scored.logits.gather(1, wishes) > -torch.inf)
    queues = _queue(wishes, asked, scores, num_experts, options)
    load, kept = queues.lengths, None
    if asked is None and (limit == num_tokens or int(load.max()) <= limit):  # the line is the plan
        slots, offsets, rows, assignments = queues.ranks, queues.starts, queues.places, queues.order
    else:
        fits = queues.ranks < limit
        kept = fits if asked is None else asked & fits
        slots, filled = queues.ranks.where(kept, -1), load.clamp(max=limit)
        if options.reroute:
            experts, slots, filled = _rerouted(
                wishes, slots, filled, asked, preferences, scored.scores, limit, options
            )
            kept, scores = slots >= 0, scored.scores.gather(1, experts)
        offsets = F.pad(filled.cumsum(0), (1, 0))
        rows = offsets.take(experts).add_(slots).where(kept, -1)
        # The last place takes those without a row.
        assignments = rows.new_full((options.max_rows(num_tokens, num_experts) + 1,), -1)
        assignments[rows.flatten()] = torch.arange(rows.numel(), device=rows.device)
        assignments = assignments[:-1]

    sources = gate_sources(scored, wishes, experts)
    if options.normalize_gates:
        gates = shares(scored, wishes, sources)
    else:
        gates = scored.scores.gather(1, sources)
    if options.scale_bits != UNSCALED:
        gates *= options.gate_scale
    if options.places_padding and asked is not None:
        load = wishes[asked & scored.counted].bincount(minlength=num_experts)  # type: ignore[operator]
    balance_loss, z_loss = _losses(scored, load, num_real, k)
    if num_counted < num_real:
        balance_loss.fill_(torch.nan)
        z_loss.fill_(torch.nan)
    return Routed(
        scores=scored.blanked(scores),
        gates=scored.blanked(gates if kept is None else gates.where(kept, 0.0)),
        balance_loss=balance_loss,
        z_loss=z_loss,
        experts=experts,
        wishes=wishes.clone() if options.reroute else wishes.new_empty(0, k),
        slots=slots,
        load=load,
        totals=load.new_tensor([num_real, num_counted, limit]),
        offsets=offsets.int(),
        assignment_of_row=assignments.int(),
        row_of_assignment=rows.int(),
    )


def route_backward(grads: RoutedGrads, saved: RoutedSaved, options: RouteOptions) -> Tensor:
    scored, experts = Scored(saved.logits, saved.mask, options), saved.experts
    divisor, d_strengths = max(int(saved.totals[0]), 1), torch.zeros_like(saved.logits)

    def through_scores(d_scores: Tensor, columns: Tensor) -> None:
        pulls = d_scores * scored.scores.gather(1, columns)
        d_strengths.scatter_add_(1, columns, pulls)
        if not options.sigmoid:
            d_strengths.sub_(scored.probs * pulls.sum(1, keepdim=True))

    if grads.gates is not None:
        d_gates = grads.gates.where(saved.row_of_assignment >= 0, 0.0) * options.gate_scale
        wishes = saved.wishes if options.reroute else experts
        sources = gate_sources(scored, wishes, experts)
        if options.normalize_gates:
            wished = shares(scored, wishes, wishes)
            pulls = d_gates * (wished if sources is wishes else shares(scored, wishes, sources))
            pushes = wished * pulls.sum(1, keepdim=True)
            d_strengths.scatter_(1, sources, pulls).scatter_add_(1, wishes, -pushes)
        else:
            through_scores(d_gates, sources)
    if grads.scores is not None:
        through_scores(grads.scores, experts)
    if grads.balance_loss is not None:
        probs = scored.probs
        weight = grads.balance_loss * (probs.shape[1] / options.top_k) / divisor
        d_probs = weight * saved.load / divisor
        d_strengths += scored.if_counted(probs * (d_probs - (probs * d_probs).sum(1, keepdim=True)))

    d_logits = d_strengths * (-scored.logits).sigmoid() if options.sigmoid else d_strengths
    if grads.z_loss is not None:
        logsumexps = scored.if_counted(logsumexp(scored))
        d_logits += grads.z_loss * 2 / divisor * logsumexps * scored.logits.softmax(1)
    return scored.blanked(d_logits)
