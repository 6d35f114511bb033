"""The router's matmul, accumulated and kept in fp32 without saving an fp32 copy of x."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.ops.hardware import is_supported_gpu
from capmoe.ops.register import register

_AS_IT_IS = contextlib.nullcontext()


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    if autocast_dtype(tensor) is None:
        return _AS_IT_IS
    return torch.autocast(tensor.device.type, enabled=False)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """That of the tensor's device, if autocast is on there."""
    # A device's `type` takes as long to read as a small op takes to run.
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def score_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of the logits, scores and gates of tokens in `dtype`."""
    return dtype if dtype == torch.float64 else torch.float32


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` costs the host a microsecond even when it does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)


def _wide_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor | None:
    """`left @ right` from 16-bit operands straight to fp32, or None where cuBLAS cannot do that."""
    is_narrow = left.dtype == right.dtype and left.dtype.itemsize == 2
    if not (left.is_cuda and is_narrow and dtype == torch.float32):
        return None
    # cuBLAS refuses fp16 operands if it is allowed to accumulate them in fp16.
    narrow_sums = left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if narrow_sums or not is_supported_gpu(left.device):
        return None
    return torch.mm(left, right, out_dtype=dtype)


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    """[T, d] and [E, d] to [T, E]."""
    dtype = score_dtype(x.dtype)
    with without_autocast(x):
        if x.is_cuda and (logits := _wide_product(x, weight.T, dtype)) is not None:
            return logits
        return F.linear(as_dtype(x, dtype), as_dtype(weight, dtype))


def _logits_fake(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=score_dtype(x.dtype))


_logits_op = register("router_logits", _logits, _logits_fake)


class _Router(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, autocast: torch.dtype | None, for_experts: bool
    ) -> tuple[Tensor, ...]:
        tokens = as_dtype(x, autocast or x.dtype)
        ctx.dtype = autocast or torch.promote_types(x.dtype, weight.dtype)
        ctx.save_for_backward(tokens, weight)
        ctx.set_materialize_grads(False)
        logits = _logits_op(x, weight)
        return (logits, tokens.view_as(tokens)) if for_experts else (logits,)

    @staticmethod
    def backward(
        ctx: Any, d_logits: Tensor | None, d_tokens: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        """Autograd casts each gradient to the dtype of its input."""
        if d_logits is None:
            return d_tokens, None, None, None
        (tokens, weight), dtype = ctx.saved_tensors, ctx.dtype
        d_logits, d_x, d_weight = as_dtype(d_logits, dtype), None, None
        with without_autocast(tokens):
            if ctx.needs_input_grad[0] and d_tokens is None:
                d_x = d_logits @ as_dtype(weight, dtype)
            elif ctx.needs_input_grad[0] and d_tokens is not None:
                # A compiled graph may not write to a gradient that it is given.
                addmm = Tensor.addmm if torch.compiler.is_compiling() else Tensor.addmm_
                d_x = addmm(as_dtype(d_tokens, dtype), d_logits, as_dtype(weight, dtype))
            if ctx.needs_input_grad[1]:
                operands = d_logits.T, as_dtype(tokens, dtype)
                if (d_weight := _wide_product(*operands, weight.dtype)) is None:
                    d_weight = torch.mm(*operands)
        return d_x, d_weight, None, None


def router_logits(x: Tensor, weight: Tensor, for_experts: bool) -> tuple[Tensor, Tensor]:
    """The logits [T, E] of x [T, d], and the tokens that the experts should take.

    The logits keep the precision of x and the weight. Under autocast, backward runs in autocast's
    dtype, as that of a 16-bit layer does.

    With `for_experts`, the tokens pass through the router's autograd node, so its backward receives
    the experts' gradient of x. Its matmul accumulates into that gradient, which saves a separate
    add of two [T, d] tensors. Under autocast, the two also share one 16-bit copy of x.
    """
    if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return _logits_op(x, weight), x
    autocast = None if torch.float64 in (x.dtype, weight.dtype) else autocast_dtype(x)
    logits, *tokens = _Router.apply(x, weight, autocast, for_experts and x.requires_grad)
    return logits, tokens[0] if tokens else x
