"""From a tile of logits to scores, and to each token's top-k experts.

Log-scores are the logarithms of the scores, up to a constant for each row. Ratios of scores are
taken from them, so that they survive where the scores themselves underflow.
"""

import triton
import triton.language as tl

# Selection keys are integers, which have room below -inf and take one instruction to reduce.
EXCLUDED = tl.constexpr(-(2**31))
FORBIDDEN = tl.constexpr(-(2**31) + 2**23 - 1)  # the key of -inf


@triton.jit
def load_logits(logits_ptr, tokens, real, E: tl.constexpr):
    """Return a tile of logits, each row's largest, and whether that is finite.

    A row that is padding, or has no finite largest logit, is unusable and is zeroed.
    """
    experts = tl.arange(0, triton.next_power_of_2(E))[None, :]
    offsets = tokens.to(tl.int64)[:, None] * E + experts
    logits = tl.load(logits_ptr + offsets, real[:, None] & (experts < E), -float("inf"))
    # The GPU's max skips NaN, so NaN becomes +inf first.
    peak = tl.max(tl.where(logits == logits, logits, float("inf")), 1)
    usable = tl.abs(peak) < float("inf")
    blank = tl.where(experts < E, 0.0, -float("inf"))
    return tl.where(usable[:, None], logits, blank), tl.where(usable, peak, 0.0)[:, None], usable


@triton.jit
def real_tokens(mask_ptr, tokens, T):
    real = tokens < T
    if mask_ptr is not None:
        real &= tl.load(mask_ptr + tokens, real, 0) != 0
    return real


@triton.jit
def sigmoid(logits):
    small = tl.exp(-tl.abs(logits))
    return tl.where(logits < 0, small, 1.0) / (1 + small)


@triton.jit
def log_score(logits, SIGMOID: tl.constexpr):
    if SIGMOID:
        logits = tl.minimum(logits, 0.0) - tl.log(1 + tl.exp(-tl.abs(logits)))
    return logits


@triton.jit
def softmax(values, peak):
    """Each row's softmax, and its sum of exp(values - peak)."""
    weights = tl.exp(values - peak)
    total = tl.sum(weights, 1)[:, None]
    return weights * (1 / total), total


@triton.jit
def normalized_scores(logits, peak, SIGMOID: tl.constexpr):
    """Each row's scores over their sum, and the softmax's total."""
    probs, total = softmax(logits, peak)
    if SIGMOID:
        probs, _ = softmax(log_score(logits, True), log_score(peak, True))
    return probs, total


@triton.jit
def score(logits, peak, total, SIGMOID: tl.constexpr):
    return sigmoid(logits) if SIGMOID else tl.exp(logits - peak) / total


@triton.jit
def normalized(logits, topk_logits, SIGMOID: tl.constexpr):
    """The scores of `logits`, divided by the sum of the scores of `topk_logits`."""
    log_scores = log_score(topk_logits, SIGMOID)
    peak = tl.max(log_scores, 1)[:, None]
    total = tl.sum(tl.exp(log_scores - peak), 1)[:, None]
    return tl.exp(log_score(logits, SIGMOID) - peak) / total


@triton.jit
def ordered(values):
    """Map floats to integers that sort in the same order."""
    bits = tl.where(values == 0.0, 0, values.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def first_largest(keys):
    """Each row's largest key, and the lowest column that has it."""
    columns = tl.arange(0, keys.shape[1])[None, :]
    key = tl.max(keys, 1)[:, None]
    return key, tl.min(tl.where(keys == key, columns, keys.shape[1]), 1)[:, None]


@triton.jit
def _in_best_groups(group_inputs, E: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Which experts are in the groups whose two best scores have the largest sums."""
    experts = tl.arange(0, group_inputs.shape[1])[None, :]
    groups = experts // (E // GROUPS)
    keys = tl.full(group_inputs.shape, EXCLUDED, tl.int32)
    for group in range(GROUPS):
        members = tl.where(groups == group, group_inputs, -float("inf"))
        best, expert = first_largest(members)
        second = tl.max(tl.where(experts == expert, -float("inf"), members), 1)[:, None]
        total = best + tl.where(second > -float("inf"), second, 0.0)
        keys = tl.where(groups == group, ordered(total), keys)
    for _ in range(TOP_GROUPS):
        keys = tl.where(groups == first_largest(keys)[1] // (E // GROUPS), EXCLUDED, keys)
    return keys == EXCLUDED


@triton.jit
def selection_keys(
    logits, probs, usable, bias_ptr,
    E: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
):  # fmt: skip
    """An integer key for each expert. A token chooses the experts with the largest keys."""
    experts = tl.arange(0, logits.shape[1])[None, :]
    allowed, possible = experts < E, logits > -float("inf")
    if bias_ptr is None:
        values, group_inputs = logits, tl.where(possible, probs, -float("inf"))
    else:
        biased = (sigmoid(logits) if SIGMOID else probs) + tl.load(bias_ptr + experts, allowed, 0.0)
        values = tl.where(possible, tl.where(usable[:, None], biased, 0.0), -float("inf"))
        group_inputs = values
    if TOP_GROUPS < GROUPS:
        allowed = allowed & _in_best_groups(group_inputs, E, GROUPS, TOP_GROUPS)
    return tl.where(allowed, ordered(values), EXCLUDED)


@triton.jit
def top_k(keys, K: tl.constexpr):
    """The experts of each row's K largest keys, lowest first on a tie, and a mask of them."""
    experts = tl.arange(0, keys.shape[1])[None, :]
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    chosen = tl.zeros((keys.shape[0], choices.shape[1]), tl.int32)
    left = keys
    for choice in range(K):
        _, expert = first_largest(left)
        left = tl.where(experts == expert, EXCLUDED, left)
        chosen = tl.where(choices == choice, expert, chosen)
    return chosen, left != keys


@triton.jit
def pick_logits(logits_ptr, tokens, experts, usable, E: tl.constexpr, K: tl.constexpr):
    """The logits of each token's K `experts`, as `load_logits` gives them. They are in cache."""
    choices = tl.arange(0, experts.shape[1])[None, :]
    offsets = tokens.to(tl.int64)[:, None] * E + experts
    logits = tl.load(logits_ptr + offsets, usable[:, None] & (choices < K), 0.0)
    return tl.where(choices < K, logits, -float("inf"))
