"""The router's matmul. It gives fp32 logits, and saves no fp32 copy of x."""

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe._compat import constant_when_compiled
from capmoe.ops.backend import as_dtype, is_supported_gpu, without_autocast
from capmoe.ops.register import Context, Gradients, register


@constant_when_compiled
def _takes_out_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    # cuBLAS refuses fp16 operands if it is allowed to accumulate them in fp16.
    narrow_sums = dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return dtype.itemsize == 2 and is_supported_gpu(device) and not narrow_sums


def _cublas_can_widen(left: Tensor, right: Tensor) -> bool:
    """Whether `mm` can take these 16-bit CUDA operands straight to an fp32 result."""
    return left.dtype == right.dtype and _takes_out_dtype(left.device, left.dtype)


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and _cublas_can_widen(x, weight):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    dtype = torch.promote_types(x.dtype, torch.float32)
    return F.linear(as_dtype(x, dtype), as_dtype(weight, dtype))


def _logits_fake(x: Tensor, weight: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


# From x [T, d] and the weight [E, d] to the logits [T, E], without a gradient.
router_logits = register("router_logits", _logits, _logits_fake)


class RouterMatmul(torch.autograd.Function):
    """`router_logits` with a gradient. With an `autocast` dtype, backward runs in that dtype.

    With `for_experts`, it also returns the tokens that the experts should take. Backward then
    receives the experts' gradient of x, and its matmul accumulates into that. This saves a separate
    add of two [T, d] tensors. Under autocast, the router and the experts also share one copy of x.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor, autocast: torch.dtype | None, for_experts: bool
    ) -> tuple[Tensor, ...]:
        tokens = as_dtype(x, autocast or x.dtype)
        ctx.dtype = autocast or torch.promote_types(x.dtype, weight.dtype)
        ctx.save_for_backward(tokens, weight)
        ctx.set_materialize_grads(False)
        logits = router_logits(x, weight)
        return (logits, tokens.view_as(tokens)) if for_experts else (logits,)

    @staticmethod
    def backward(
        ctx: Context, d_logits: Tensor | None, d_tokens: Tensor | None = None
    ) -> Gradients:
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
                widens = (
                    weight.is_cuda
                    and weight.dtype == torch.float32
                    and _cublas_can_widen(*operands)
                )
                d_weight = (
                    torch.mm(*operands, out_dtype=weight.dtype) if widens else torch.mm(*operands)
                )
        return d_x, d_weight, None, None
