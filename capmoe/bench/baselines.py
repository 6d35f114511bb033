"""The baselines that capmoe is timed against. Each computes with the weights of a given layer.

All share capmoe's router matmul, a cuBLAS call with fp32 output, so that all choose the same
experts. None computes a balance loss, which capmoe always does.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.options import expert_capacity
from capmoe.layers.moe import MoE
from capmoe.ops.backend import autocast_dtype
from capmoe.ops.register import Context, Gradients

Forward = Callable[[Tensor], Tensor]


def top_k_routing(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The top-k expert indices, their scores and their routing weights, each [T, k]."""
    scores, experts = logits.softmax(1).topk(top_k)
    return experts, scores, scores / scores.sum(1, keepdim=True) if top_k > 1 else scores


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _segment_ends(sorted_experts: Tensor, num_experts: int) -> Tensor:
    """Where each expert's rows end. Unlike bincount, this needs no host sync."""
    ids = torch.arange(num_experts, device=sorted_experts.device, dtype=sorted_experts.dtype)
    return torch.searchsorted(sorted_experts, ids, right=True)


def route_unfused(logits: Tensor, top_k: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Experts, slots and gates as `capmoe.route` defines them, from one sort of 64-bit keys."""
    experts, scores, gates = top_k_routing(logits, top_k)
    bits = scores.detach().float().view(torch.int32)
    keys, order = ((experts << 32) + (0x7FFFFFFF - bits)).flatten().sort(stable=True)
    starts = F.pad(_segment_ends(keys >> 32, logits.shape[1]), (1, 0))
    slots = _inverse(order).view_as(experts) - starts[experts]
    return experts, slots.where(slots < capacity, -1), gates.where(slots < capacity, 0.0)


def _move(x: Tensor, to_rows: bool, tokens: Tensor, rows: Tensor, kept: Tensor | None) -> Tensor:
    """Gather each row's token, or else sum each token's rows. Each is the other's transpose."""
    if to_rows:
        return x.index_select(0, tokens)
    picked = x.index_select(0, rows.flatten()).view(*rows.shape, -1)
    return (picked if kept is None else picked * kept[..., None]).sum(1, dtype=x.dtype)


class _Move(torch.autograd.Function):
    """`_move`, with a backward pass that gathers too, where autograd would scatter."""

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, to_rows: bool, tokens: Tensor, rows: Tensor, kept: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(tokens, rows, kept)
        ctx.to_rows = to_rows
        return _move(x, to_rows, tokens, rows, kept)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return _move(grad, not ctx.to_rows, *ctx.saved_tensors), None, None, None, None


def _operands(layer: MoE, x: Tensor) -> list[Tensor]:
    """x and the two weights, cast as autocast would cast those of an `nn.Linear`."""
    dtype = autocast_dtype(x) or x.dtype
    return [tensor.to(dtype) for tensor in (x, *layer.experts.weights[:2])]


def swiglu(pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, dim=-1)
    return F.silu(gate) * up


def bmm_bound(layer: MoE, num_tokens: int) -> tuple[Forward, Tensor]:
    """The experts alone, and an input of perfectly balanced rows. This bounds the layer's time."""
    up, down = layer.experts.weights[:2]
    rows = expert_capacity(num_tokens, layer.num_experts, 1.0, layer.top_k)
    x = up.new_empty(layer.num_experts, rows, layer.d_model).normal_().requires_grad_()
    return lambda x: torch.bmm(swiglu(torch.bmm(x, up.mT)), down.mT), x


def _sorted(layer: MoE, matmul: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Forward:
    def forward(x: Tensor) -> Tensor:
        experts, _, gates = top_k_routing(layer.gate(x), layer.top_k)
        x, up, down = _operands(layer, x)
        sorted_experts, order = experts.flatten().short().sort(stable=True)
        ends = _segment_ends(sorted_experts, layer.num_experts).int()
        maps = (order // layer.top_k, _inverse(order).view_as(experts), None)
        hidden = swiglu(matmul(_Move.apply(x, True, *maps), up, ends))
        # Scaling before the down projection means that its output need not be saved.
        hidden = hidden * gates.flatten().gather(0, order).to(x.dtype)[:, None]
        return _Move.apply(matmul(hidden, down, ends), False, *maps)

    return forward


def grouped_mm(layer: MoE) -> Forward:
    return _sorted(layer, lambda rows, weight, ends: F.grouped_mm(rows, weight.mT, offs=ends))


class _LoopMatmul(torch.autograd.Function):
    """Makes a cuBLAS call for each expert. It writes in place, so nothing is concatenated."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.splits, out = ends.tolist()[:-1], rows.new_empty(len(rows), weight.shape[1])
        parts = (rows.tensor_split(ctx.splits), weight.mT, out.tensor_split(ctx.splits))
        for a, b, c in zip(*parts, strict=True):
            torch.mm(a, b, out=c)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weight = ctx.saved_tensors
        d_rows, d_weight = torch.empty_like(rows), torch.empty_like(weight)
        parts = [tensor.tensor_split(ctx.splits) for tensor in (grad, rows, d_rows)]
        for d_y, x, d_x, w, d_w in zip(*parts, weight, d_weight, strict=True):
            torch.mm(d_y.T, x, out=d_w)
            torch.mm(d_y, w, out=d_x)
        return d_rows, d_weight, None


def mm_loop(layer: MoE) -> Forward:
    return _sorted(layer, _LoopMatmul.apply)


def padded_bmm(layer: MoE, capacity: int) -> Forward:
    """Uses [E, C, d] buffers. An empty slot repeats token 0 with a routing weight of zero."""
    up, down = layer.experts.weights[:2]
    num_experts, top_k = layer.num_experts, layer.top_k

    def forward(x: Tensor) -> Tensor:
        experts, slots, gates = route_unfused(layer.gate(x), top_k, capacity)
        size, kept = num_experts * capacity, slots >= 0
        rows = experts * capacity + slots
        targets = rows.where(kept, size).flatten()  # dropped assignments go to a spare row
        tokens = torch.arange(len(targets), device=x.device) // top_k
        token_of_row = tokens.new_zeros(size + 1).scatter(0, targets, tokens)[:size]
        row_gates = gates.new_zeros(size + 1).scatter(0, targets, gates.flatten())[:size]
        maps = (token_of_row, rows.where(kept, 0), kept)
        buffers = _Move.apply(x, True, *maps).view(num_experts, capacity, -1)
        hidden = swiglu(buffers @ up.mT) * row_gates.to(x.dtype).view(num_experts, capacity, 1)
        return _Move.apply((hidden @ down.mT).flatten(0, 1), False, *maps)

    return forward


def transformers_experts(layer: MoE, implementation: str) -> Forward:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=layer.d_model,
        moe_intermediate_size=layer.d_hidden,
        num_experts=layer.num_experts,
        num_experts_per_tok=layer.top_k,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = layer.experts.weights[:2]

    def forward(x: Tensor) -> Tensor:
        experts, _, gates = top_k_routing(layer.gate(x), layer.top_k)
        return module(x, experts, gates.to(x.dtype))

    return forward


def liger(layer: MoE) -> Forward:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def forward(x: Tensor) -> Tensor:
        experts, _, gates = top_k_routing(layer.gate(x), layer.top_k)
        return LigerFusedMoEFunction.apply(*_operands(layer, x), experts.int(), gates)

    return forward
