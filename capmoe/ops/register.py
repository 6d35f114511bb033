"""Registers an op with torch.library, and gives plain eager calls a way around the dispatcher.

The dispatcher's Python layers cost about as much as an op's own launches. They are needed only
when something is watching: a compiler, a tracer, a profiler, a dispatch mode or a tensor subclass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from capmoe._compat import ops_are_watched

Function = Callable[..., Any]


def _watched(tensors: list[Tensor]) -> bool:
    return (
        any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors)
        or tensors[0].is_meta
        or ops_are_watched()
        or torch.jit.is_tracing()
    )


def register(
    name: str,
    forward: Function,
    fake: Function,
    setup: Function | None = None,
    backward: Function | None = None,
    schema: str | None = None,
) -> Function:
    """Defines torch.ops.capmoe.`name`, and returns a function that means the same."""
    op = torch.library.custom_op(f"capmoe::{name}", forward, mutates_args=(), schema=schema)
    op.register_fake(fake)
    differentiable: Function = op  # without a formula, it says so if it is differentiated
    if setup and backward:
        op.register_autograd(backward, setup_context=setup)

        def forward_and_setup(ctx: Any, *args: Any) -> Any:
            output = forward(*args)
            setup(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward_and_setup), "backward": staticmethod(backward)}
        node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        differentiable = node.apply

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if _watched(tensors):
            return op(*args)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return differentiable(*args)
        return forward(*args)

    return call
