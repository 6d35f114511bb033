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


def _cublas_can_widen(x: Tensor) -> bool:
    """Whether `mm` takes `out_dtype`. It refuses fp16 if that may be accumulated in fp16."""
    narrow_sums = x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return is_supported_gpu(x.device) and not narrow_sums


def _forward(x: Tensor, weight: Tensor) -> Tensor:
    """[T, d] and [E, d] to [T, E]."""
    dtype = score_dtype(x.dtype)
    with without_autocast(x):
        if x.is_cuda and x.dtype == weight.dtype != dtype and _cublas_can_widen(x):
            return torch.mm(x, weight.T, out_dtype=dtype)
        return F.linear(as_dtype(x, dtype), as_dtype(weight, dtype))


def _fake(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=score_dtype(x.dtype))


def _setup(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    dtype = torch.promote_types(x.dtype, weight.dtype)
    grad = grad.to(dtype)
    with without_autocast(x):
        d_x = (grad @ weight.to(dtype)).to(x.dtype) if ctx.needs_input_grad[0] else None
        d_weight = (grad.T @ x.to(dtype)).to(weight.dtype) if ctx.needs_input_grad[1] else None
    return d_x, d_weight


router_logits = register("router_logits", _forward, _fake, _setup, _backward)
