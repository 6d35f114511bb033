"""What a router makes of its logits: scores, and the order in which a token wants its experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.options import RouteOptions


class Scored(NamedTuple):
    usable: Tensor  # [T, 1]: a real token with a finite largest logit
    broken: Tensor  # [T, 1]: a real token without one
    logits: Tensor  # zero in rows that are not usable
    strengths: Tensor  # log scores, up to a constant for each row: ratios survive an underflow
    probs: Tensor  # the scores over their sum
    scores: Tensor


def sigmoid(logits: Tensor) -> Tensor:
    """The same bits wherever a logit stands. torch's own rounds a CPU tensor's end differently."""
    small = logits.abs().neg_().exp_()
    return small.where(logits < 0, 1.0).div_(small.add_(1))


def score(logits: Tensor, mask: Tensor | None, options: RouteOptions) -> Scored:
    finite = logits.amax(1, keepdim=True).isfinite()
    real = torch.ones_like(finite) if mask is None else mask[:, None]
    usable = real & finite
    if not usable.all():
        logits = logits.where(usable, 0.0)
    strengths = F.logsigmoid(logits) if options.sigmoid else logits
    probs = strengths.softmax(1)
    scores = sigmoid(logits) if options.sigmoid else probs
    return Scored(usable, real & ~finite, logits, strengths, probs, scores)


def shares(scored: Scored, wishes: Tensor, experts: Tensor) -> Tensor:
    """The scores of `experts` over the sum of the scores of `wishes`."""
    wished = scored.strengths.gather(1, wishes)
    peak = wished.amax(1, keepdim=True)
    total = (wished - peak).exp().sum(1, keepdim=True)
    return (scored.strengths.gather(1, experts) - peak).exp() / total


def gate_sources(scored: Scored, wishes: Tensor, experts: Tensor) -> Tensor:
    """Whose score each gate is made of: the expert's, or that of the wish if it is the weaker.

    A choice bias can send a rerouted assignment to a far stronger expert than it wished for.
    """
    if experts is wishes:
        return experts
    return wishes.where(scored.logits.gather(1, experts) > scored.logits.gather(1, wishes), experts)


def top_k(keys: Tensor, k: int) -> Tensor:
    """The columns of each row's k largest keys, the lower one on a tie."""
    best, columns = keys.topk(min(k + 1, keys.shape[1]))
    # topk breaks ties anyhow, and sorting every row is slower.
    tied = (best[:, 1:] == best[:, :-1]).any(1).nonzero().squeeze(1)
    columns = columns[:, :k].clone(memory_format=torch.contiguous_format)
    if len(tied):
        columns[tied] = keys[tied].argsort(dim=1, descending=True, stable=True)[:, :k]
    return columns


def choose(scored: Scored, bias: Tensor | None, options: RouteOptions) -> tuple[Tensor, Tensor]:
    """Each token's wishes [T, k], and its preferences [T, E]: -inf for an expert it may not use."""
    preferences = scored.logits
    if bias is not None:
        preferences = _unless_forbidden(scored.scores + bias, scored).where(scored.usable, 0.0)
    if not options.limits_groups:
        return top_k(preferences, options.top_k), preferences

    merits = _unless_forbidden(scored.probs, scored) if bias is None else preferences
    size = merits.shape[1] // options.num_groups
    pairs = merits.unflatten(1, (options.num_groups, size)).topk(min(2, size)).values
    second = pairs[..., 1:].nan_to_num(neginf=0.0).sum(2)
    groups = top_k(pairs[..., 0] + second, options.top_groups).sort().values
    allowed = (groups[..., None] * size + torch.arange(size, device=groups.device)).flatten(1)
    among = preferences.gather(1, allowed)
    preferences = torch.full_like(preferences, -torch.inf).scatter_(1, allowed, among)
    return allowed.gather(1, top_k(among, options.top_k)), preferences


def _unless_forbidden(values: Tensor, scored: Scored) -> Tensor:
    return values.where(scored.logits > -torch.inf, -torch.inf)
