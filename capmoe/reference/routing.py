"""The routing stages: from logits or given choices to slots, and the gradient of the logits."""

import torch
from torch import Tensor

from capmoe.core.options import Layout, RouteOptions
from capmoe.core.records import Choices, Routed, RoutedGrads, RoutedSaved, RouteInputs, RowPlan
from capmoe.reference.scores import Scored, choose, top_k
from capmoe.reference.slots import admit, fill_slots, plan_of, queue


def route_forward(logits: Tensor, inputs: RouteInputs, options: RouteOptions) -> Routed:
    mask, bias, forced, layout, quotas = inputs
    (num_tokens, num_experts), k = logits.shape, options.top_k
    scored = Scored(logits, mask, options)
    num_real = num_tokens if mask is None else int(mask.sum())
    topk_experts, selection = choose(scored, bias, options)
    if forced is not None:
        topk_experts = forced.long().where(forced[:, :1] >= 0, topk_experts)
    experts = asking = weight_sources = topk_experts
    scores = scored.scores.gather(1, experts)
    if scored.is_routed is not None:
        is_valid = scored.is_routed & (scored.logits.gather(1, experts) > -torch.inf)
        asking = experts.where(is_valid, num_experts)

    queues = queue(asking, scores, num_experts, options)
    load, capacity = queues.lengths, options.capacity(num_real, num_experts)
    fits = quotas is None and (capacity == num_tokens or int(load.max()) <= capacity)
    keeps_all = fits and asking is experts
    if keeps_all:  # then the sorted order is the order of the rows
        slots = queues.ranks
        plan = RowPlan(queues.starts.int(), queues.order.int(), queues.positions.int())
    else:
        slots, filled, capacity = fill_slots(queues, num_real, inputs, options)
        size = options.competing_experts  # if each expert competes alone, no layout matters
        pools = Layout(num_experts, num_experts // size, layout if size > 1 else None)
        for _ in range(options.reroute):
            is_waiting = (slots < 0) & (asking < num_experts)
            room = size * capacity - pools.sum_by_device(filled)
            experts, slots, filled = _reroute(
                experts, slots, filled, is_waiting, selection, scored.scores, pools, room, options
            )
        if options.reroute:
            scores = scored.scores.gather(1, experts)
            weight_sources = _weight_sources(scored, topk_experts, experts)
        plan = plan_of(experts, slots, filled, options)

    gates = scored.weights(weight_sources, topk_experts, options)
    gates = gates if keeps_all else gates.where(slots >= 0, 0.0)

    probs, logsumexps, num_counted = scored.probs, scored.logsumexp(), num_real
    if (is_counted := scored.is_counted) is not None:
        scores, gates = scored.blanked(scores), scored.blanked(gates)
        probs, logsumexps = probs.where(is_counted, 0.0), logsumexps.where(is_counted, 0.0)
        num_counted = int(is_counted.sum())
        if options.routes_padding:
            load = asking[is_counted[:, 0]].flatten().bincount(minlength=num_experts)[:num_experts]
    # If a token has no finite logits, dividing by NaN makes both losses show it.
    divisor = max(num_real, 1) if num_counted == num_real else torch.nan
    return Routed(
        scores=scores,
        gates=gates,
        mean_probs=probs.sum(0).div_(divisor),
        z_loss=logsumexps.square_().sum().div_(divisor),
        relative_load=load.to(logits.dtype).mul_(num_experts / k / max(num_real, 1)),
        experts=experts,
        topk_experts=topk_experts.clone() if options.reroute else experts.new_empty(0, k),
        slots=slots,
        load=load,
        totals=load.new_tensor([num_real, num_counted, capacity]),
        **plan._asdict(),
    )


def _reroute(
    experts: Tensor,
    slots: Tensor,
    filled: Tensor,
    is_waiting: Tensor,
    selection: Tensor,
    scores: Tensor,
    pools: Layout,
    room: Tensor,
    options: RouteOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """One round, in which each assignment without a slot tries its token's next expert with room.

    A pool that has refused a token is full, so no token tries the same expert twice. Returns the
    new `experts`, `slots` and `filled`.
    """
    num_experts = len(filled)
    has_room = room[pools.device_of(torch.arange(num_experts, device=room.device))] > 0

    tokens = is_waiting.any(1).nonzero().squeeze(1)
    untried = selection[tokens].where(has_room, -torch.inf).scatter_(1, experts[tokens], -torch.inf)
    # A token's n-th waiting assignment tries its n-th best untried expert.
    turns = (is_waiting[tokens].cumsum(1) - 1).clamp(min=0)
    candidates, is_trying = experts.clone(), is_waiting.clone()
    candidates[tokens] = top_k(untried, experts.shape[1]).gather(1, turns)
    is_trying[tokens] &= untried.gather(1, candidates[tokens]) > -torch.inf

    scores = scores.gather(1, candidates)
    queues = queue(candidates.where(is_trying, num_experts), scores, num_experts, options)
    ranks, admitted = admit(queues, pools, room, options)
    slots = (ranks + filled[candidates]).where(ranks >= 0, slots)
    return candidates.where(ranks >= 0, experts), slots, filled + admitted


def _weight_sources(scored: Scored, topk_experts: Tensor, experts: Tensor) -> Tensor:
    """The expert that gives each weight: the chosen or the rerouted one, whichever scores lower.

    With a choice bias, rerouting can reach an expert whose score is far above the chosen one's.
    """
    reached_higher = scored.logits.gather(1, experts) > scored.logits.gather(1, topk_experts)
    return topk_experts.where(reached_higher, experts)


def assign_choices(
    choices: Choices, num_experts: int, inputs: RouteInputs, options: RouteOptions
) -> Routed:
    (experts, weights), mask = choices, inputs.mask
    is_real = experts.new_ones(len(experts), dtype=torch.bool) if mask is None else mask
    is_routed = torch.ones_like(is_real) if options.routes_padding else is_real
    in_range = (experts >= 0) & (experts < num_experts) & is_routed[:, None]
    is_nan = (in_range & ~(weights < torch.inf)).any(1, keepdim=True)
    is_valid = in_range & ~is_nan & (weights > -torch.inf)
    num_real, num_counted = int(is_real.sum()), int((is_real & ~is_nan[:, 0]).sum())

    queues = queue(experts.where(is_valid, num_experts), weights, num_experts, options, signed=True)
    slots, filled, capacity = fill_slots(queues, num_real, inputs, options)
    load = experts[is_valid & is_real[:, None]].bincount(minlength=num_experts)
    no_loss = 0.0 if num_counted == num_real else torch.nan
    return Routed(
        scores=weights.where(is_valid, 0.0).masked_fill_(is_nan, torch.nan),
        gates=weights.where(slots >= 0, 0.0).masked_fill_(is_nan, torch.nan),
        mean_probs=weights.new_full((num_experts,), no_loss),
        z_loss=weights.new_full((), no_loss),
        relative_load=load.to(weights.dtype).mul_(num_experts / options.top_k / max(num_real, 1)),
        experts=experts.clone(),
        topk_experts=experts.new_empty(0, options.top_k),
        slots=slots,
        load=load,
        totals=load.new_tensor([num_real, num_counted, capacity]),
        **plan_of(experts, slots, filled, options)._asdict(),
    )


def route_backward(saved: RoutedSaved, grads: RoutedGrads, options: RouteOptions) -> Tensor:
    scored, experts = Scored(saved.logits, saved.mask, options), saved.experts
    divisor, d_log_scores = max(int(saved.totals[0]), 1), torch.zeros_like(saved.logits)

    def through_scores(d_scores: Tensor, columns: Tensor) -> None:
        d_chosen = d_scores * scored.scores.gather(1, columns)
        d_log_scores.scatter_add_(1, columns, d_chosen)
        if not options.sigmoid:
            d_log_scores.sub_(scored.probs * d_chosen.sum(1, keepdim=True))

    def if_counted(values: Tensor) -> Tensor:
        return values if scored.is_counted is None else values.where(scored.is_counted, 0.0)

    if grads.gates is not None:
        d_gates = grads.gates.where(saved.row_of_assignment >= 0, 0.0) * options.gate_scale
        chosen = sources = saved.topk_experts if options.reroute else experts
        if options.reroute:
            sources = _weight_sources(scored, chosen, experts)
        if options.normalize_gates:
            shares = scored.normalized(chosen, chosen)
            weights = scored.normalized(sources, chosen) if options.reroute else shares
            d_numerators = d_gates * weights
            d_denominator = -shares * d_numerators.sum(1, keepdim=True)
            d_log_scores.scatter_(1, sources, d_numerators).scatter_add_(1, chosen, d_denominator)
        else:
            through_scores(d_gates, sources)
    if grads.scores is not None:
        through_scores(grads.scores, experts)
    if grads.mean_probs is not None:
        probs, d_probs = scored.probs, grads.mean_probs / divisor
        d_log_scores += if_counted(probs * (d_probs - (probs * d_probs).sum(1, keepdim=True)))

    d_logits = d_log_scores * (-scored.logits).sigmoid() if options.sigmoid else d_log_scores
    if grads.z_loss is not None:
        logsumexps = if_counted(scored.logsumexp())
        d_logits += grads.z_loss * 2 / divisor * logsumexps * scored.logits.softmax(1)
    return scored.blanked(d_logits)
