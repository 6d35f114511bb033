"""Registers an op with torch.library, and lets plain eager calls bypass the dispatcher.

The dispatcher's Python layers cost about as much as an op's own launches. They are needed only
for a compiler, a tracer, a profiler, a dispatch mode or a tensor subclass.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, get_args

import torch
from torch import Tensor, nn

from capmoe._compat import ops_are_watched
from capmoe.core.options import RouteOptions
from capmoe.core.records import ExpertNeeds
from capmoe.ops.backend import autocast_dtype, stages, triton_device, without_autocast

Function: TypeAlias = Callable[..., Any]
# Autograd's `ctx`, on which an op keeps whatever attributes its backward pass needs.
Context: TypeAlias = Any
Gradients: TypeAlias = tuple[Tensor | None, ...]

_PLAIN = (Tensor, nn.Parameter)
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    bool: "bool",
    int: "int",
    str: "str",
    torch.dtype: "ScalarType",
    RouteOptions: "SymInt[]",
    ExpertNeeds: "bool[]",
}


class _Signature:
    """An op's schema, from a function's annotations. A record of tensors becomes its fields."""

    def __init__(self, annotations: dict[str, Any]) -> None:
        *parameters, (_, result) = annotations.items()
        self.places: list[tuple[int | slice, type | None]] = []
        inputs: list[str] = []
        for name, kind in parameters:
            first, record = len(inputs), kind if hasattr(kind, "_fields") else None
            fields = {name: kind} if kind in _SCHEMA_TYPES else kind.__annotations__
            inputs += [f"{_SCHEMA_TYPES[field_type]} {n}" for n, field_type in fields.items()]
            place = first if kind in _SCHEMA_TYPES else slice(first, len(inputs))
            self.places.append((place, record))
        self.result = result if hasattr(result, "_fields") else None
        outputs = ", ".join("Tensor" for _ in getattr(result, "_fields", get_args(result)))
        self.schema = f"({', '.join(inputs)}) -> {_SCHEMA_TYPES.get(result, f'({outputs})')}"

    def taking_fields(self, function: Function) -> Function:
        """`function`, adapted to take the op's inputs."""
        return lambda *flat: function(
            *[record(*flat[place]) if record else flat[place] for place, record in self.places]
        )


def stage(reference: Function) -> Function:
    """A function that takes this stage's arguments and then a backend, and runs it there."""
    *parameters, result = reference.__annotations__.items()

    def forward(*args: Any) -> Any:
        return getattr(stages(args[-1]), reference.__name__)(*args[:-1])

    forward.__annotations__ = dict([*parameters, ("backend", str), result])
    return forward


def register(
    name: str,
    forward: Function,
    fake: Function,
    setup: Function | None = None,
    backward: Function | None = None,
) -> Function:
    """Define torch.ops.capmoe.`name`, and return a function that is equivalent to `forward`.

    `forward` gets contiguous tensors, on the current device and with autocast off. `fake` takes the
    same arguments. The op itself takes a record's fields in place of the record, and its first
    input is a tensor. `setup` gets those inputs. `backward` returns the gradients of the first few,
    and the rest get none.

    If the last argument is `backend`, the torch backend gets a separate op, `name`_torch. That
    backend syncs with the host, so its op has a tag that keeps it out of CUDA graphs.
    """
    signature = _Signature(forward.__annotations__)
    has_backend, result = "backend" in forward.__annotations__, signature.result
    forward = signature.taking_fields(forward)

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
        return tuple(output) if result else output

    def all_gradients(ctx: Context, *grads: Tensor | None) -> Gradients:
        first = backward(ctx, *grads) if backward else ()
        return *first, *[None] * (len(ctx.needs_input_grad) - len(first))

    def define(name: str, *tags: torch.Tag) -> Function:
        op = torch.library.custom_op(
            f"capmoe::{name}",
            lambda *args: run(None, *args),
            mutates_args=(),
            schema=signature.schema,
            tags=tags,
        )
        op.register_fake(signature.taking_fields(fake))
        if backward:
            op.register_autograd(all_gradients, setup_context=setup)
        return op

    graph_safe = define(name)
    syncing = define(f"{name}_torch", torch.Tag.cudagraph_unsafe) if has_backend else graph_safe

    def op(*args: Any) -> Any:
        return (syncing if has_backend and args[-1] == "torch" else graph_safe)(*args)

    with_autograd = op  # an op without a backward formula raises an error if it is differentiated
    if backward:
        methods = {"forward": staticmethod(run), "backward": staticmethod(all_gradients)}
        node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        with_autograd = node.apply

    def call(*grouped: Any) -> Any:
        args: list[Any] = []
        for arg in grouped:
            if isinstance(arg, (RouteOptions, ExpertNeeds)):
                args.append(list(arg))
            else:
                args.extend(arg if isinstance(arg, tuple) else (arg,))
        needs_op, needs_gradient = torch.compiler.is_compiling() or ops_are_watched(), False
        for arg in () if needs_op else args:
            if type(arg) in _PLAIN and not arg.is_meta:
                needs_gradient = needs_gradient or arg.requires_grad
            elif isinstance(arg, Tensor):
                needs_op = True
        if needs_op:
            output = op(*args)
        elif needs_gradient and torch.is_grad_enabled():
            output = with_autograd(*args)
        else:
            output = run(None, *args)
        return output if result is None else result(*output)

    return call
