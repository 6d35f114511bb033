"""Solving for the choice bias that gives every expert the same load.

This is Jianlin Su's quantile balancing, which Kimi K3 and Megatron-Core use in training.
"""

import torch
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.reference.scores import Scored, choose, group_scores, top_k

ROUNDS = 20
CENTERING_ROUNDS = 8


def chosen(scored: Scored, bias: Tensor | None, options: RouteOptions) -> Tensor:
    """[T, E] bool: the experts that each token chooses."""
    experts, _ = choose(scored, bias, options)
    is_chosen = torch.zeros_like(scored.logits, dtype=torch.bool).scatter_(1, experts, True)
    return is_chosen & (scored.logits > -torch.inf)


def even_bias(scored: Scored, start: Tensor, options: RouteOptions) -> Tensor:
    """Iterate from `start`, and return the bias with the most even loads. Its mean is unchanged."""
    num_tokens, num_experts = scored.logits.shape
    if options.top_k == num_experts or num_tokens == 0:
        return start

    def overflow(bias: Tensor) -> int:
        load = chosen(scored, bias, options).sum(0)
        return int((load * num_experts - load.sum()).clamp(min=0).sum())

    share = max(round(num_tokens * options.top_k / num_experts), 1)
    # A group's score is the sum of its two best experts', which both move, so steps are halved.
    step_size = 0.5 if options.limits_groups else 1.0
    best, least, bias = start, overflow(start), start
    for _ in range(ROUNDS):
        excess = _margins(scored, bias, options).kthvalue(num_tokens - share + 1, 0).values
        bias = bias - step_size * excess.nan_to_num(0.0, 0.0, 0.0)
        bias += start.mean() - bias.mean()
        if (amount := overflow(bias)) < least:
            best, least = bias, amount
    if best is not start:
        for _ in range(CENTERING_ROUNDS):
            best = _centered(scored, best, options)
    return best


def _selection_scores(scored: Scored, bias: Tensor, options: RouteOptions) -> tuple[Tensor, Tensor]:
    """The biased scores [T, E], before and after ruling out the groups that were not chosen."""
    scores = (scored.scores + bias).where(scored.logits > -torch.inf, -torch.inf)
    return scores, choose(scored, bias, options)[1] if options.limits_groups else scores


def _centered(scored: Scored, bias: Tensor, options: RouteOptions) -> Tensor:
    """Move each expert's bias to the middle of the range in which no token's choice changes.

    A quantile is some token's own margin, so it leaves that token at a tie between two experts,
    and a machine's rounding would decide between them.
    """
    scores, allowed = _selection_scores(scored, bias, options)
    down, up = _room_to_move(allowed, options.top_k)
    if options.limits_groups:
        groups = _room_to_move(group_scores(scores, options.num_groups), options.top_groups)
        size = len(bias) // options.num_groups
        # Two experts add up to a group's score, so each may use half of the group's room.
        group_down, group_up = (room.repeat_interleave(size) / 2 for room in groups)
        down, up = down.minimum(group_down), up.minimum(group_up)
    shift = ((up - down) / 2).nan_to_num(0.0, 0.0, 0.0)
    return bias + shift - shift.mean()


def _room_to_move(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """How far each column can move down, and up, without changing any row's best `count`.

    Each row's threshold lies halfway between its last choice and the next, so the bounds hold even
    if all columns move at once.
    """
    threshold = scores.topk(count + 1).values[:, -2:].mean(1, keepdim=True)
    is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, top_k(scores, count), True)
    distance = (scores - threshold).abs().nan_to_num(torch.inf, torch.inf)
    down, up = (distance.where(side, torch.inf).amin(0) for side in (is_chosen, ~is_chosen))
    return down, up


def _margins(scored: Scored, bias: Tensor, options: RouteOptions) -> Tensor:
    """[T, E]: how far each expert is above the best one that its token does not choose."""
    scores, allowed = _selection_scores(scored, bias, options)
    margins = scores - allowed.topk(options.top_k + 1).values[:, -1:]
    if options.limits_groups:
        groups = group_scores(scores, options.num_groups)
        groups = groups - groups.topk(options.top_groups + 1).values[:, -1:]
        margins = margins.minimum(groups.repeat_interleave(len(bias) // options.num_groups, 1))
    return margins.nan_to_num(-torch.inf, torch.inf, -torch.inf)
