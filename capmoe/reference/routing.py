"""Logits to choices and their slots, and the gradient of the logits."""

import torch
from torch import Tensor

from capmoe.core.options import UNSCALED, RouteOptions
from capmoe.core.records import Routed, RoutedGrads, RoutedSaved, RowPlan
from capmoe.reference.scores import Scored, choose, gate_sources, logsumexp, shares, top_k
from capmoe.reference.slots import (
    admitted,
    capacity_for,
    free_slots,
    plan_of,
    queue,
    relative,
    within,
)


def _bids(
    preferences: Tensor, experts: Tensor, waiting: Tensor, has_room: Tensor
) -> tuple[Tensor, Tensor]:
    """The next expert for each waiting assignment, and whether there is one.

    A pool that refused a token is full, so all that the token has tried are full or in its row.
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
        room = free_slots(limit, filled, options)
        has_room = (room > 0).repeat_interleave(options.sharing)
        bids, bidding = _bids(preferences, experts, waiting, has_room)
        offers = scores.gather(1, bids)
        newcomers = queue(bids, bidding, offers, len(filled), options)
        taken = admitted(newcomers, bids, bidding, offers, room, options)
        ranks = within(newcomers, bids, bidding, taken)
        experts, slots = (
            bids.where(ranks >= 0, experts),
            (ranks + filled[bids]).where(ranks >= 0, slots),
        )
        filled = filled + taken
    return experts, slots, filled


def route_forward(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: RouteOptions,
    forced: Tensor | None,
) -> Routed:
    (num_tokens, num_experts), k = logits.shape, options.top_k
    scored = Scored(logits, mask, options)
    num_real = num_tokens if mask is None else int(mask.sum())
    num_counted = num_real if scored.counted is None else int(scored.counted.sum())

    wishes, preferences = choose(scored, bias, options)
    if forced is not None:
        wishes = forced.long().where(forced[:, :1] >= 0, wishes)
    experts, scores, asked = wishes, scored.scores.gather(1, wishes), None
    if scored.usable is not None:
        asked = scored.usable & (scored.logits.gather(1, wishes) > -torch.inf)
    queues = queue(wishes, asked, scores, num_experts, options)
    load, kept, capacity = queues.lengths, None, options.capacity(num_real, num_experts)
    if asked is None and (capacity == num_tokens or int(load.max()) <= capacity):
        # Nothing is dropped, so sorted order is row order.
        slots, plan = (
            queues.ranks,
            RowPlan(queues.starts.int(), queues.order.int(), queues.places.int()),
        )
    else:
        capacity = capacity_for(queues, num_real, options)
        room = free_slots(capacity, torch.zeros_like(load), options)
        filled = admitted(queues, wishes, asked, scores, room, options)
        slots = within(queues, wishes, asked, filled)
        if options.reroute:
            experts, slots, filled = _rerouted(
                wishes, slots, filled, asked, preferences, scored.scores, capacity, options
            )
            scores = scored.scores.gather(1, experts)
        kept, plan = slots >= 0, plan_of(experts, slots, filled, options)

    sources = gate_sources(scored, wishes, experts)
    if options.normalize_gates:
        gates = shares(scored, wishes, sources)
    else:
        gates = scored.scores.gather(1, sources)
    if options.scale_bits != UNSCALED:
        gates *= options.gate_scale
    if options.places_padding and asked is not None:
        load = wishes[asked & scored.counted].bincount(minlength=num_experts)  # type: ignore[operator]
    # Dividing by NaN makes both losses show a token that is broken.
    divisor = max(num_real, 1) if num_counted == num_real else torch.nan
    return Routed(
        scores=scored.blanked(scores),
        gates=scored.blanked(gates if kept is None else gates.where(kept, 0.0)),
        mean_probs=scored.if_counted(scored.probs).sum(0).div_(divisor),
        z_loss=scored.if_counted(logsumexp(scored)).square_().sum().div_(divisor),
        relative_load=relative(load, num_real, k, logits),
        experts=experts,
        wishes=wishes.clone() if options.reroute else wishes.new_empty(0, k),
        slots=slots,
        load=load,
        totals=load.new_tensor([num_real, num_counted, capacity]),
        **plan._asdict(),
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
    if grads.mean_probs is not None:
        probs, d_probs = scored.probs, grads.mean_probs / divisor
        d_strengths += scored.if_counted(probs * (d_probs - (probs * d_probs).sum(1, keepdim=True)))

    d_logits = d_strengths * (-scored.logits).sigmoid() if options.sigmoid else d_strengths
    if grads.z_loss is not None:
        logsumexps = scored.if_counted(logsumexp(scored))
        d_logits += grads.z_loss * 2 / divisor * logsumexps * scored.logits.softmax(1)
    return scored.blanked(d_logits)
