"""From logits to scores, and to each token's top-k experts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.options import UNSCALED, RouteOptions

# Up to this many keys, sorting each row takes less time than looking for ties.
FEW_KEYS = 1024


class Scored:
    """A call's logits and scores, each [T, E], and which of its tokens can be routed."""

    def __init__(self, logits: Tensor, mask: Tensor | None, options: RouteOptions) -> None:
        # These masks are [T, 1]. They are None in the usual call: no padding, and finite logits.
        self.is_routed: Tensor | None = None
        self.is_nan: Tensor | None = None  # the token would be routed, but for its logits
        self.is_counted: Tensor | None = None  # the token is routed, and is not padding
        if mask is not None or not math.isfinite(logits.sum()):
            is_finite = logits.amax(1, keepdim=True).isfinite()
            is_real = torch.ones_like(is_finite) if mask is None else mask[:, None]
            is_wanted = torch.ones_like(is_finite) if options.routes_padding else is_real
            self.is_routed, self.is_nan = is_wanted & is_finite, is_wanted & ~is_finite
            self.is_counted = is_real & is_finite
            logits = logits.where(self.is_routed, 0.0)
        self.logits = logits
        # These are the scores' logarithms, up to a constant for each token. Ratios of scores are
        # taken from them, so that they survive an underflow.
        self.log_scores = F.logsigmoid(logits) if options.sigmoid else logits
        self.probs = self.log_scores.softmax(1)  # the scores, divided by their sum
        self.scores = sigmoid(logits) if options.sigmoid else self.probs

    def blanked(self, values: Tensor) -> Tensor:
        """`values`, with zero for padding, and NaN for a token without finite logits."""
        if self.is_routed is None or self.is_nan is None:
            return values
        return values.where(self.is_routed, 0.0).masked_fill(self.is_nan, torch.nan)

    def normalized(self, experts: Tensor, topk_experts: Tensor) -> Tensor:
        """The scores of `experts`, divided by the sum of the scores of `topk_experts`."""
        chosen = self.log_scores.gather(1, topk_experts)
        largest = chosen.amax(1, keepdim=True)
        weights = chosen.sub_(largest).exp_()
        total = weights.sum(1, keepdim=True)
        if experts is not topk_experts:
            weights = self.log_scores.gather(1, experts).sub_(largest).exp_()
        return weights.div_(total)

    def weights(self, experts: Tensor, topk_experts: Tensor, options: RouteOptions) -> Tensor:
        """The routing weights [T, k] that the scores of `experts` give."""
        if options.normalize_gates:
            weights = self.normalized(experts, topk_experts)
        else:
            weights = self.scores.gather(1, experts)
        return weights if options.scale_bits == UNSCALED else weights.mul_(options.gate_scale)

    def logsumexp(self) -> Tensor:
        """[T, 1]. A softmax has already taken the exponentials, so they are not taken again."""
        if self.scores is not self.probs:
            return self.logits.logsumexp(1, keepdim=True)
        return self.logits.amax(1, keepdim=True).sub_(self.probs.amax(1, keepdim=True).log_())


def sigmoid(logits: Tensor) -> Tensor:
    """torch's sigmoid rounds the end of a CPU tensor differently. This one is the same anywhere."""
    small = logits.abs().neg_().exp_()
    return small.where(logits < 0, 1.0).div_(small.add_(1))


def top_k(keys: Tensor, k: int) -> Tensor:
    """The columns of each row's k largest keys. A tie goes to the lower column."""
    if keys.numel() <= FEW_KEYS:
        return keys.argsort(dim=1, descending=True, stable=True)[:, :k].contiguous()
    best, columns = keys.topk(min(k + 1, keys.shape[1]))
    # torch's topk breaks ties arbitrarily, and sorting every row is slower than fixing those.
    tied = (best[:, 1:] == best[:, :-1]).any(1).nonzero().squeeze(1)
    columns = columns[:, :k].clone(memory_format=torch.contiguous_format)
    if len(tied):
        columns[tied] = keys[tied].argsort(dim=1, descending=True, stable=True)[:, :k]
    return columns


def choose(scored: Scored, bias: Tensor | None, options: RouteOptions) -> tuple[Tensor, Tensor]:
    """Each token's top-k experts [T, k], and the selection scores [T, E] that ranked them.

    An expert that a token may not use has a selection score of -inf.
    """
    selection = scored.logits
    if bias is not None:
        selection = (scored.scores + bias).where(scored.logits > -torch.inf, -torch.inf)
        if scored.is_routed is not None:
            selection = selection.where(scored.is_routed, 0.0)
    if not options.limits_groups:
        return top_k(selection, options.top_k), selection

    rated = (
        scored.probs.where(scored.logits > -torch.inf, -torch.inf) if bias is None else selection
    )
    size = rated.shape[1] // options.num_groups
    groups = top_k(group_scores(rated, options.num_groups), options.top_groups).sort().values
    allowed = (groups[..., None] * size + torch.arange(size, device=groups.device)).flatten(1)
    of_allowed = selection.gather(1, allowed)
    selection = torch.full_like(selection, -torch.inf).scatter_(1, allowed, of_allowed)
    return allowed.gather(1, top_k(of_allowed, options.top_k)), selection


def group_scores(scores: Tensor, num_groups: int) -> Tensor:
    """[T, E] to [T, groups]: the sum of each group's best two scores."""
    members = scores.unflatten(1, (num_groups, -1))
    pairs = members.topk(min(2, members.shape[2])).values
    return pairs[..., 0] + pairs[..., 1:].nan_to_num(neginf=0.0).sum(2)
