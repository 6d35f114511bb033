"""Routing, backward: the logits' gradient, from those of the weights, scores and losses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import RoutedGrads, RoutedSaved
from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv, next_power_of_2
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.scores import (
    load_logits,
    normalized,
    normalized_scores,
    real_tokens,
    sigmoid,
    softmax,
)


@triton.jit(do_not_specialize=["T"])
def logit_grad_kernel(
    d_logits_ptr, d_scores_ptr, d_gates_ptr, d_means_ptr, d_z_ptr,
    logits_ptr, mask_ptr, experts_ptr, topk_ptr, rows_ptr, totals_ptr, T, scale,
    E: tl.constexpr, K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr,
    ROUTES_PADDING: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    experts = tl.arange(0, triton.next_power_of_2(E))[None, :]
    real = real_tokens(mask_ptr, tokens, T)
    routed = tokens < T if ROUTES_PADDING else real
    logits, peak, usable = load_logits(logits_ptr, tokens, routed, E)
    probs, total = normalized_scores(logits, peak, SIGMOID)
    divisor = tl.maximum(tl.load(totals_ptr), 1).to(tl.float32)

    # Spread the gradients of the K choices over their experts' columns.
    is_topk = tl.broadcast_to(~usable[:, None], probs.shape)
    d_gates = tl.zeros_like(probs)
    d_scores = tl.zeros_like(probs)
    for choice in tl.range(K, loop_unroll_factor=4):
        assignments = tokens * K + choice
        expert = tl.load(experts_ptr + assignments, usable, -1).to(tl.int32)
        hit = experts == expert[:, None]
        source = hit
        if topk_ptr is None:
            is_topk |= hit
        else:
            topk_expert = tl.load(topk_ptr + assignments, usable, -1).to(tl.int32)
            is_topk |= experts == topk_expert[:, None]
            # A rerouted weight comes from the lower of the chosen and the reached expert's scores.
            row_ptr = logits_ptr + tokens.to(tl.int64) * E
            is_higher = tl.load(row_ptr + expert, usable, 0.0) > tl.load(
                row_ptr + topk_expert, usable, 0.0
            )
            source = experts == tl.where(is_higher, topk_expert, expert)[:, None]
        if d_gates_ptr is not None:
            kept = tl.load(rows_ptr + assignments, usable, -1) >= 0
            d_gate = tl.where(kept, scale * tl.load(d_gates_ptr + assignments, usable, 0.0), 0.0)
            d_gates = tl.where(source, d_gate[:, None], d_gates)
        if d_scores_ptr is not None:
            d_score = tl.load(d_scores_ptr + assignments, usable, 0.0)
            d_scores = tl.where(hit, d_score[:, None], d_scores)

    if NORMALIZE:
        used = tl.where(is_topk | (d_gates != 0), logits, -float("inf"))
        gates = normalized(used, tl.where(is_topk, logits, -float("inf")), SIGMOID)
        d_weighted = d_gates * gates
        d_log_scores = d_weighted - tl.where(is_topk, gates, 0.0) * tl.sum(d_weighted, 1)[:, None]
    else:
        d_log_scores = tl.zeros_like(probs)
        d_scores += d_gates
    d_probs = tl.zeros_like(probs)
    if SIGMOID:
        d_log_scores += d_scores * sigmoid(logits)
    else:
        d_probs += d_scores
    if d_means_ptr is not None:
        d_means = tl.load(d_means_ptr + experts, experts < E, 0.0) / divisor
        d_probs += tl.where(real[:, None], d_means, 0.0) if ROUTES_PADDING else d_means
    d_log_scores += probs * (d_probs - tl.sum(probs * d_probs, 1)[:, None])

    d_logits = d_log_scores * sigmoid(-logits) if SIGMOID else d_log_scores
    if d_z_ptr is not None:
        logsumexp = peak + tl.log(total)
        if ROUTES_PADDING:
            logsumexp = tl.where(real[:, None], logsumexp, 0.0)
        d_logits += tl.load(d_z_ptr) * 2 / divisor * logsumexp * softmax(logits, peak)[0]
    unusable = tl.where(routed, float("nan"), 0.0)[:, None]
    tl.store(
        d_logits_ptr + tokens.to(tl.int64)[:, None] * E + experts,
        tl.where(usable[:, None], d_logits, unusable),
        (tokens < T)[:, None] & (experts < E),
    )


def logit_grad(saved: RoutedSaved, grads: RoutedGrads, options: RouteOptions) -> Tensor:
    num_tokens, num_experts = saved.logits.shape
    d_logits = torch.empty_like(saved.logits)
    # The tile is half of the forward pass's, because more values of its size are live.
    block = tiles.token_block(2 * next_power_of_2(num_experts), 1)
    launch(
        logit_grad_kernel, (cdiv(num_tokens, block),),
        d_logits, *grads, saved.logits, saved.mask, saved.experts,
        saved.topk_experts if options.reroute else None, saved.row_of_assignment,
        saved.totals, num_tokens, options.gate_scale,
        E=num_experts, K=options.top_k, NORMALIZE=bool(options.normalize_gates),
        SIGMOID=bool(options.sigmoid), ROUTES_PADDING=bool(options.routes_padding),
        BLOCK_T=block, num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
    return d_logits
