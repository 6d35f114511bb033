"""A brute-force version of the routing rules and the layer. It shares no code with capmoe."""

import math
from fractions import Fraction

import torch
import torch.nn.functional as F


def capacity(num_tokens, num_experts, top_k, factor, min_capacity=0):
    if factor is None:
        return num_tokens
    share = math.ceil(Fraction(str(factor)) * num_tokens * top_k / num_experts)
    return min(num_tokens, max(min_capacity, share))


def is_usable(row):
    return not any(math.isnan(v) or v == math.inf for v in row) and max(row) > -math.inf


def ranking(row, score="softmax", bias=None, num_groups=1, top_groups=1, **_):
    """The experts that a token may use, in order of selection score."""
    if score == "sigmoid":
        scores = [math.exp(min(v, 0)) / (1 + math.exp(-abs(v))) for v in row]
    else:
        weights = [math.exp(v - max(row)) for v in row]
        total = sum(weights)
        scores = [weight / total for weight in weights]
    for expert, logit in enumerate(row):
        if logit == -math.inf:
            scores[expert] = -math.inf
        elif bias is not None:
            scores[expert] += bias[expert]
    size = len(row) // num_groups

    def group_score(group):
        members = scores[group * size : (group + 1) * size]
        possible = sorted(value for value in members if value > -math.inf)
        return sum(possible[-2:]) if possible else -math.inf

    groups = sorted(range(num_groups), key=lambda group: (-group_score(group), group))[:top_groups]
    values = row if bias is None else scores
    allowed = [expert for expert in range(len(row)) if expert // size in groups]
    return sorted(allowed, key=lambda expert: (-values[expert], expert))


def has_room(filled, expert, limit, pools, layout):
    size, order = len(filled) // (pools or len(filled)), list(layout or range(len(filled)))
    first = order.index(expert) // size * size
    return sum(filled[member] for member in order[first : first + size]) < size * limit


def assign(logits, rankings, priority_of, top_k, limit, reroute, pools=None, layout=None):
    """Returns the experts, slots and load. Padding and unusable tokens have no ranking."""
    experts = [ranked[:top_k] if ranked else list(range(top_k)) for ranked in rankings]
    tried, slots = [set(row) for row in experts], [[-1] * top_k for _ in logits]
    filled, load = [0] * len(logits[0]), [0] * len(logits[0])
    waiting = [
        (token, choice)
        for token, ranked in enumerate(rankings)
        for choice, expert in enumerate(experts[token])
        if ranked and logits[token][expert] > -math.inf
    ]
    requests = [(token, choice, experts[token][choice]) for token, choice in waiting]
    for _, _, expert in requests:
        load[expert] += 1
    for rounds_left in range(reroute, -1, -1):
        for token, choice, expert in sorted(
            requests, key=lambda r: (-priority_of(r[0], r[2]), r[0])
        ):
            if has_room(filled, expert, limit, pools, layout):
                experts[token][choice], slots[token][choice] = expert, filled[expert]
                filled[expert] += 1
        requests = []
        for token, choice in waiting if rounds_left else ():
            for expert in rankings[token] if slots[token][choice] < 0 else ():
                possible = logits[token][expert] > -math.inf
                if (
                    possible
                    and expert not in tried[token]
                    and has_room(filled, expert, limit, pools, layout)
                ):
                    tried[token].add(expert)
                    requests.append((token, choice, expert))
                    break
    return experts, slots, load


def assign_choices(
    experts, weights, real, num_experts, factor, priority="score", pools=None, layout=None
):
    """The slots, the load, and which tokens have a NaN or +inf weight, as in `assign_slots`."""
    top_k = len(experts[0])
    limit = math.inf if factor is None else capacity(sum(real), num_experts, top_k, factor)
    slots, load, unusable, requests = [[-1] * top_k for _ in experts], [0] * num_experts, [], []
    for token, (ids, row) in enumerate(zip(experts, weights, strict=True)):
        valid = [c for c in range(top_k) if real[token] and 0 <= ids[c] < num_experts]
        unusable.append(any(math.isnan(row[c]) or row[c] == math.inf for c in valid))
        for choice in () if unusable[-1] else valid:
            if row[choice] > -math.inf:
                requests.append((-row[choice] if priority == "score" else 0, token, choice))
    filled = [0] * num_experts
    for _, token, choice in sorted(requests):
        expert = experts[token][choice]
        if has_room(filled, expert, limit, pools, layout):
            slots[token][choice] = filled[expert]
            filled[expert] += 1
        load[expert] += 1
    return slots, load, unusable


def gates_and_losses(
    logits, real, experts, slots, normalize, topk_experts=None, score="softmax", gate_scale=1.0
):
    """Differentiable scores, routing weights, balance loss and z-loss, for fixed slots.

    `topk_experts` are the experts before rerouting, if they differ from `experts`.
    """
    num_experts, top_k = logits.shape[1], experts.shape[1]
    topk_experts = experts if topk_experts is None else topk_experts
    logits = logits.where(real[:, None], 0.0)
    all_scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    scores = all_scores.gather(1, experts) * real[:, None]
    topk_scores = all_scores.gather(1, topk_experts)
    gates = topk_scores.where(scores > topk_scores, scores)
    gates = gates / topk_scores.sum(1, keepdim=True) if normalize else gates
    requested = real[:, None] & (logits.gather(1, topk_experts) > -math.inf)
    load = topk_experts[requested].bincount(minlength=num_experts).double()
    mean_probs = (all_scores / all_scores.sum(1, keepdim=True))[real].mean(0)
    balance = num_experts * (load / (real.sum() * top_k) * mean_probs).sum()
    z_loss = logits[real].logsumexp(1).square().mean()
    return scores, gate_scale * gates * (slots >= 0), balance, z_loss


def _gelu_tanh(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "swiglu": lambda pre: F.silu(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1],
    "geglu": lambda pre: F.gelu(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1],
    "geglu_tanh": lambda pre: _gelu_tanh(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1],
    "reglu2": lambda pre: F.relu(pre.chunk(2, -1)[0]) ** 2 * pre.chunk(2, -1)[1],
    "relu": F.relu,
    "relu2": lambda pre: F.relu(pre) ** 2,
    "gelu_tanh": _gelu_tanh,
    "gelu": F.gelu,
}


def _clamped(limit, alpha, shift):
    def function(pre):
        gate, up = pre.chunk(2, -1)
        gate, up = gate.where(gate <= limit, limit), up.where(up.abs() <= limit, limit * up.sign())
        return gate * torch.sigmoid(alpha * gate) * (up + shift)

    return function


# The limit is low, so that small random layers reach it.
ACTIVATIONS["clamped_swiglu(0.5, 1.702, 1.0)"] = _clamped(0.5, 1.702, 1.0)


def dense_layer(layer, x, mask, routing, d_out):
    """Output, auxiliary loss and gradients, by fp64 autograd with every expert on every token."""
    x, router, *weights = leaves = [
        tensor.detach().double().requires_grad_() for tensor in (x, *layer.parameters())
    ]
    if len(weights) == 2:
        weights = [weights[0], 0 * weights[0][..., 0], weights[1], 0 * weights[1][..., 0]]
    up, up_bias, down, down_bias = weights
    real = torch.ones(len(x), dtype=torch.bool, device=x.device) if mask is None else mask
    x = x.where(real[:, None], 0.0)
    normalize = layer.top_k > 1 if layer.normalize_gates is None else layer.normalize_gates
    logits = x @ router.T
    topk_experts = logits.topk(layer.top_k).indices if layer.reroute else None
    _, gates, balance, z = gates_and_losses(
        logits,
        real,
        routing.experts,
        routing.slots,
        normalize,
        topk_experts,
        layer.score,
        layer.gate_scale,
    )
    hidden = ACTIVATIONS[layer.experts.activation](torch.einsum("td,ehd->teh", x, up) + up_bias)
    outputs = torch.einsum("teh,edh->ted", hidden, down) + down_bias
    y = (outputs.take_along_dim(routing.experts[..., None], 1) * gates[..., None]).sum(1)
    aux = layer.balance_weight * balance + layer.z_weight * z
    return [y, aux, *torch.autograd.grad((y * d_out.double()).sum() + aux, leaves)]
