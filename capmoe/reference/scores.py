"""What a router makes of its logits: scores, and the order in which a token wants its experts."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.options import RouteOptions

# Up to this many keys, sorting each row takes less time than looking for ties.
FEW_KEYS = 1024


class Scored:
    """A call's logits, and what is made of them when it is first asked for."""

    def __init__(self, logits: Tensor, mask: Tensor | None, options: RouteOptions) -> None:
        # These three are [T, 1], or None in the usual call: no padding, and finite logits.
        self.usable: Tensor | None = None  # a token that is routed, with a finite largest logit
        self.broken: Tensor | None = None  # one that is routed without such a logit
        self.counted: Tensor | None = None  # usable, and not padding
        if mask is not None or not math.isfinite(logits.sum()):
            finite = logits.amax(1, keepdim=True).isfinite()
            real = torch.ones_like(finite) if mask is None else mask[:, None]
            routed = torch.ones_like(finite) if options.places_padding else real
            self.usable, self.broken = routed & finite, routed & ~finite
            self.counted = real & finite
            logits = logits.where(self.usable, 0.0)
        self.logits, self.sigmoid = logits, options.sigmoid
        # Log scores, up to a constant for each row, so that ratios survive an underflow.
        self.strengths = F.logsigmoid(logits) if options.sigmoid else logits

    @functools.cached_property
    def probs(self) -> Tensor:
        """The scores over their sum."""
        return self.strengths.softmax(1)

    @functools.cached_property
    def scores(self) -> Tensor:
        return sigmoid(self.logits) if self.sigmoid else self.probs

    def blanked(self, values: Tensor) -> Tensor:
        """Zero for a token that is not routed, and NaN for a broken one."""
        if self.usable is None or self.broken is None:
            return values
        return values.where(self.usable, 0.0).masked_fill(self.broken, torch.nan)

    def if_counted(self, values: Tensor) -> Tensor:
        return values if self.counted is None else values.where(self.counted, 0.0)


def sigmoid(logits: Tensor) -> Tensor:
    """The same bits wherever a logit stands. torch's own rounds a CPU tensor's end differently."""
    small = logits.abs().neg_().exp_()
    return small.where(logits < 0, 1.0).div_(small.add_(1))


def logsumexp(scored: Scored) -> Tensor:
    """Of each token's logits: [T, 1]. A softmax has already taken the exponentials."""
    if scored.sigmoid:
        return scored.logits.logsumexp(1, keepdim=True)
    return scored.logits.amax(1, keepdim=True).sub_(scored.probs.amax(1, keepdim=True).log_())


def shares(scored: Scored, wishes: Tensor, experts: Tensor) -> Tensor:
    """The scores of `experts` over the sum of the scores of `wishes`."""
    wished = scored.strengths.gather(1, wishes)
    peak = wished.amax(1, keepdim=True)
    weights = wished.sub_(peak).exp_()
    total = weights.sum(1, keepdim=True)
    if experts is not wishes:
        weights = scored.strengths.gather(1, experts).sub_(peak).exp_()
    return weights.div_(total)


def gate_sources(scored: Scored, wishes: Tensor, experts: Tensor) -> Tensor:
    """Whose score each gate is made of: the expert's, or that of the wish if it is the weaker.

    A choice bias can send a rerouted assignment to a far stronger expert than it wished for.
    """
    if experts is wishes:
        return experts
    return wishes.where(scored.logits.gather(1, experts) > scored.logits.gather(1, wishes), experts)


def top_k(keys: Tensor, k: int) -> Tensor:
    """The columns of each row's k largest keys, the lower one on a tie."""
    if keys.numel() <= FEW_KEYS:
        return keys.argsort(dim=1, descending=True, stable=True)[:, :k].contiguous()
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
        preferences = _unless_forbidden(scored.scores + bias, scored)
        if scored.usable is not None:
            preferences = preferences.where(scored.usable, 0.0)
    if not options.limits_groups:
        return top_k(preferences, options.top_k), preferences

    merits = _unless_forbidden(scored.probs, scored) if bias is None else preferences
    size = merits.shape[1] // options.num_groups
    groups = top_k(group_merits(merits, options.num_groups), options.top_groups).sort().values
    allowed = (groups[..., None] * size + torch.arange(size, device=groups.device)).flatten(1)
    among = preferences.gather(1, allowed)
    preferences = torch.full_like(preferences, -torch.inf).scatter_(1, allowed, among)
    return allowed.gather(1, top_k(among, options.top_k)), preferences


def group_merits(merits: Tensor, num_groups: int) -> Tensor:
    """[T, E] to [T, groups]: the sum of each group's best two."""
    members = merits.unflatten(1, (num_groups, -1))
    pairs = members.topk(min(2, members.shape[2])).values
    return pairs[..., 0] + pairs[..., 1:].nan_to_num(neginf=0.0).sum(2)


def _unless_forbidden(values: Tensor, scored: Scored) -> Tensor:
    return values.where(scored.logits > -torch.inf, -torch.inf)
