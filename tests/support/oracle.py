"""The rules again, as slow and plain as possible, sharing no code with the package."""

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


def choices(row, top_k):
    return sorted(range(len(row)), key=lambda expert: (-row[expert], expert))[:top_k]


def slots_and_load(logits, scores, real, top_k, limit, priority):
    """From lists, and the backend's own scores: rounding may order near-ties either way."""
    queues = [[] for _ in logits[0]]
    for token, row in enumerate(logits):
        if real[token] and is_usable(row):
            for choice, expert in enumerate(choices(row, top_k)):
                if row[expert] > -math.inf:
                    strength = scores[token][choice] if priority == "score" else 0
                    queues[expert].append((-strength, token, choice))
    slots = [[-1] * top_k for _ in logits]
    for queue in queues:
        for slot, (_, token, choice) in enumerate(sorted(queue)[:limit]):
            slots[token][choice] = slot
    return slots, [len(queue) for queue in queues]


def gates_and_losses(logits, real, experts, slots, normalize):
    """Differentiable scores, gates, balance loss and z-loss, for given choices and slots."""
    num_experts, top_k = logits.shape[1], experts.shape[1]
    logits = logits.where(real[:, None], 0.0)
    scores = logits.softmax(1).gather(1, experts) * real[:, None]
    gates = scores / (scores.sum(1, keepdim=True) + ~real[:, None]) if normalize else scores
    asked = real[:, None] & (logits.gather(1, experts) > -math.inf)
    load = experts[asked].bincount(minlength=num_experts).double()
    mean_probs = logits[real].softmax(1).mean(0)
    balance = num_experts * (load / (real.sum() * top_k) * mean_probs).sum()
    return scores, gates * (slots >= 0), balance, logits[real].logsumexp(1).square().mean()


ACTIVATIONS = {
    "swiglu": lambda pre: F.silu(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1],
    "geglu": lambda pre: F.gelu(pre.chunk(2, -1)[0]) * pre.chunk(2, -1)[1],
    "relu": F.relu,
    "gelu": F.gelu,
}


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
    _, gates, balance, z = gates_and_losses(
        x @ router.T, real, routing.experts, routing.slots, normalize
    )
    hidden = ACTIVATIONS[layer.experts.activation](torch.einsum("td,ehd->teh", x, up) + up_bias)
    outputs = torch.einsum("teh,edh->ted", hidden, down) + down_bias
    y = (outputs.take_along_dim(routing.experts[..., None], 1) * gates[..., None]).sum(1)
    aux = layer.balance_weight * balance + layer.z_weight * z
    return [y, aux, *torch.autograd.grad((y * d_out.double()).sum() + aux, leaves)]
