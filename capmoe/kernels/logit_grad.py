"""Routing, backward: the gradients of the gates, the scores and both losses in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.kernels import tiles
from capmoe.kernels.choose import load_logits
from capmoe.kernels.device import cdiv, next_power_of_2
from capmoe.records import RoutedGrads


@triton.jit(do_not_specialize=["T"])
def logit_grad_kernel(
    d_logits_ptr, d_scores_ptr, d_gates_ptr, d_balance_ptr, d_z_ptr,
    logits_ptr, mask_ptr, experts_ptr, rows_ptr, load_ptr, totals_ptr, T,
    E: tl.constexpr, K: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    experts = tl.arange(0, triton.next_power_of_2(E))[None, :]
    logits, peak, real, usable = load_logits(logits_ptr, mask_ptr, tokens, T, E)
    weights = tl.exp(logits - peak[:, None])
    total = tl.sum(weights, 1)
    probs = weights * (1 / total)[:, None]
    divisor = tl.maximum(tl.load(totals_ptr), 1).to(tl.float32)

    # Spread the gradients of the K choices over their experts' columns.
    chosen = tl.zeros(probs.shape, tl.int1)
    d_gates = tl.zeros_like(probs)
    d_probs = tl.zeros_like(probs)
    for choice in tl.range(K, loop_unroll_factor=4):
        assignments = tokens * K + choice
        hit = experts == tl.load(experts_ptr + assignments, usable, -1).to(tl.int32)[:, None]
        chosen |= hit
        if d_gates_ptr is not None:
            kept = tl.load(rows_ptr + assignments, usable, -1) >= 0
            d_gate = tl.where(kept, tl.load(d_gates_ptr + assignments, usable, 0.0), 0.0)
            d_gates = tl.where(hit, d_gate[:, None], d_gates)
        if d_scores_ptr is not None:
            d_score = tl.load(d_scores_ptr + assignments, usable, 0.0)
            d_probs = tl.where(hit, d_score[:, None], d_probs)

    if NORMALIZE:
        scale = 1 / tl.where(usable, tl.sum(tl.where(chosen, probs, 0.0), 1), 1.0)[:, None]
        mean = tl.sum(d_gates * probs, 1)[:, None] * scale
        d_gates = tl.where(chosen, (d_gates - mean) * scale, 0.0)
    d_probs += d_gates
    if d_balance_ptr is not None:
        load = tl.load(load_ptr + experts, experts < E, 0).to(tl.float32)
        d_probs += tl.load(d_balance_ptr) * (E / K) / divisor * load / divisor

    d_probs -= tl.sum(probs * d_probs, 1)[:, None]
    if d_z_ptr is not None:
        d_probs += (tl.load(d_z_ptr) * 2 / divisor * (peak + tl.log(total)))[:, None]
    unusable = tl.where(real, float("nan"), 0.0)[:, None]
    tl.store(
        d_logits_ptr + tokens.to(tl.int64)[:, None] * E + experts,
        tl.where(usable[:, None], probs * d_probs, unusable),
        (tokens < T)[:, None] & (experts < E),
    )


def logit_grad(
    grads: RoutedGrads,
    logits: Tensor,
    mask: Tensor | None,
    experts: Tensor,
    row_of_assignment: Tensor,
    load: Tensor,
    totals: Tensor,
    normalize_gates: bool,
) -> Tensor:
    (num_tokens, num_experts), top_k = logits.shape, experts.shape[1]
    d_logits = torch.empty_like(logits)
    block = tiles.token_block(next_power_of_2(num_experts), 1)
    logit_grad_kernel[(cdiv(num_tokens, block),)](
        d_logits, *grads, logits, mask, experts, row_of_assignment, load, totals, num_tokens,
        E=num_experts, K=top_k, NORMALIZE=normalize_gates, BLOCK_T=block,
        num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
    return d_logits
