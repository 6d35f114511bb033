"""The router's matmul, accumulated and kept in fp32 without saving an fp32 copy of x."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from capmoe.ops.hardware import is_supported_gpu
from capmoe.ops.register import register


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def _logit_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _cublas_can_widen(x: Tensor) -> bool:
    """Whether `mm` takes `out_dtype`. It refuses fp16 if that may be accumulated in fp16."""
    narrow_sums = x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return is_supported_gpu(x.device) and not narrow_sums


def _forward(x: Tensor, weight: Tensor) -> Tensor:
    """[T, d] and [E, d] to [T, E]."""
    dtype = _logit_dtype(x)
    with without_autocast(x.device):
        if x.is_cuda and x.dtype == weight.dtype != dtype and _cublas_can_widen(x):
            return torch.mm(x, weight.T, out_dtype=dtype)
        return x.to(dtype) @ weight.to(dtype).T


def _fake(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=_logit_dtype(x))


def _setup(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    dtype = torch.promote_types(x.dtype, weight.dtype)
    grad = grad.to(dtype)
    with without_autocast(x.device):
        d_x = (grad @ weight.to(dtype)).to(x.dtype) if ctx.needs_input_grad[0] else None
        d_weight = (grad.T @ x.to(dtype)).to(weight.dtype) if ctx.needs_input_grad[1] else None
    return d_x, d_weight


router_logits = register("router_logits", _forward, _fake, _setup, _backward)
