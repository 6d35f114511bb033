"""Registers an op with torch.library, and lets plain eager calls bypass the dispatcher.

The dispatcher's Python layers cost about as much as an op's own launches. They are needed only
for a compiler, a tracer, a profiler, a dispatch mode or a tensor subclass.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from capmoe._compat import ops_are_watched
from capmoe.ops.backend import autocast_dtype, triton_device, without_autocast

Function: TypeAlias = Callable[..., Any]
# Autograd's `ctx`, on which an op keeps whatever attributes its backward pass needs.
Context: TypeAlias = Any
Gradients: TypeAlias = tuple[Tensor | None, ...]

_PLAIN = (Tensor, nn.Parameter)


def register(
    name: str,
    forward: Function,
    fake: Function,
    setup: Function | None = None,
    backward: Function | None = None,
    schema: str | None = None,
) -> Function:
    """Define torch.ops.capmoe.`name`, and return a function that is equivalent to it.

    `forward` gets contiguous tensors, on the current device and with autocast off. Its first
    argument is a tensor.

    If its last argument is `backend`, the torch backend gets a separate op, `name`_torch. That
    backend syncs with the host, so its op has a tag that keeps it out of CUDA graphs.
    """
    has_backend = list(inspect.signature(forward).parameters)[-1] == "backend"

    def run(ctx: Context, *args: Any) -> Any:
        inputs = [arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args]
        first = args[0]
        if has_backend and args[-1] == "triton":
            with triton_device(first):
                output = forward(*inputs)
        elif autocast_dtype(first) is None:
            output = forward(*inputs)
        else:
            with without_autocast(first):
                output = forward(*inputs)
        if ctx is not None and setup is not None:
            setup(ctx, args, output)
        return output

    def define(name: str, *tags: torch.Tag) -> Function:
        op = torch.library.custom_op(
            f"capmoe::{name}",
            functools.wraps(forward)(lambda *args: run(None, *args)),
            mutates_args=(),
            schema=schema or torch.library.infer_schema(forward, mutates_args=()),
            tags=tags,
        )
        op.register_fake(fake)
        if setup and backward:
            op.register_autograd(backward, setup_context=setup)
        return op

    graph_safe = define(name)
    syncing = define(f"{name}_torch", torch.Tag.cudagraph_unsafe) if has_backend else graph_safe

    def op(*args: Any) -> Any:
        return (syncing if has_backend and args[-1] == "torch" else graph_safe)(*args)

    with_autograd = op  # an op without a backward formula raises an error if it is differentiated
    if setup and backward:
        methods = {"forward": staticmethod(run), "backward": staticmethod(backward)}
        node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        with_autograd = node.apply

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or ops_are_watched():
            return op(*args)
        needs_gradient = False
        for arg in args:
            if type(arg) in _PLAIN and not arg.is_meta:
                needs_gradient = needs_gradient or arg.requires_grad
            elif isinstance(arg, Tensor):
                return op(*args)
        if needs_gradient and torch.is_grad_enabled():
            return with_autograd(*args)
        return run(None, *args)

    return call
