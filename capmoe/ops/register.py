"""Registers an op with torch.library, and gives plain eager calls a way around the dispatcher.

The dispatcher's Python layers cost about as much as an op's own launches. They are needed only
when something is watching: a compiler, a tracer, a profiler, a dispatch mode or a tensor subclass.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from capmoe._compat import ops_are_watched

Function = Callable[..., Any]


_PLAIN = (Tensor, nn.Parameter)


def register(
    name: str,
    forward: Function,
    fake: Function,
    setup: Function | None = None,
    backward: Function | None = None,
    schema: str | None = None,
) -> Function:
    """Defines torch.ops.capmoe.`name`, and returns a function that means the same.

    If its last argument is `backend`, the torch backend gets an op of its own, `name`_torch. That
    backend syncs with the host, and a tag on its op keeps compilers from capturing it in a CUDA
    graph.
    """

    def define(name: str, *tags: torch.Tag) -> Function:
        op = torch.library.custom_op(
            f"capmoe::{name}", forward, mutates_args=(), schema=schema, tags=tags
        )
        op.register_fake(fake)
        if setup and backward:
            op.register_autograd(backward, setup_context=setup)
        return op

    graph_safe = syncing = define(name)
    if list(inspect.signature(forward).parameters)[-1] == "backend":
        syncing = define(f"{name}_torch", torch.Tag.cudagraph_unsafe)

    def op(*args: Any) -> Any:
        on_torch = isinstance(args[-1], str) and args[-1] == "torch"
        return (syncing if on_torch else graph_safe)(*args)

    differentiable = op  # without a formula, it says so if it is differentiated
    if setup and backward:

        def forward_and_setup(ctx: Any, *args: Any) -> Any:
            output = forward(*args)
            setup(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward_and_setup), "backward": staticmethod(backward)}
        node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        differentiable = node.apply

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
            return differentiable(*args)
        return forward(*args)

    return call
