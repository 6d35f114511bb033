"""Triton's CPU interpreter, with the faults that it hides made loud.

Set TRITON_INTERPRET=1 before Triton is imported and call `install()`. It then

- raises on a load or store outside the tensors that the kernel was given;
- raises when two programs of one launch touch an address and one of them stores to it
  (the interpreter runs programs in order, a GPU does not; atomics are only bounds-checked);
- sorts with NumPy, and skips repeated set-up, which makes it several times faster;
- computes bfloat16 `tl.dot` and casts as a GPU does, and refuses other bfloat16 arithmetic
  (the stock interpreter works on the raw bits and returns garbage): cast to float32 first;
- allows run-time loop bounds on Triton 3.6 with NumPy 2.4 and later;
- appends each launch's work to `LAUNCHES`, to test launch counts and growth without a clock.

It misses races between the threads of one program, and overrunning a view inside its storage. One
load that spans two tensors is reported as out of bounds. Tried on Triton 3.6 and 3.8.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tests.support import interpreter_caches

NOBODY, SEVERAL = 0, -1
LARGEST_TRACKED = 2**30  # a larger storage is only checked for bounds


class KernelFault(AssertionError):
    """A kernel did something that would corrupt memory or race on a GPU."""


@dataclass
class Launch:
    kernel: str
    programs: int = 0
    bytes_loaded: int = 0
    bytes_stored: int = 0
    dot_flops: int = 0
    elementwise_ops: int = 0


class Allocation:
    """One tensor storage, with the program that read and wrote each of its bytes."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.start, self.size = storage.data_ptr(), storage.nbytes()
        self.tracked = self.size <= LARGEST_TRACKED
        self.reader = np.zeros(self.size * self.tracked, np.int32)
        self.writer = np.zeros(self.size * self.tracked, np.int32)

    def touch(self, offsets: np.ndarray, program: int, store: bool) -> bool:
        """Record an access, and say whether it races with another program's."""
        writers, readers = self.writer[offsets], self.reader[offsets]
        other_readers = (readers != NOBODY) & (readers != program)
        if store:
            self.writer[offsets] = program
        else:
            self.reader[offsets] = np.where(other_readers, SEVERAL, program)
        written = ((writers != NOBODY) & (writers != program)).any()
        return bool(written or (store and other_readers.any()))


LAUNCHES: list[Launch] = []
_allocations: list[Allocation] = []


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "base"):  # a host-side tensor descriptor
        yield from _tensors(value.base)


def _check(pointers: Any, mask: Any, store: bool, atomic: bool = False) -> None:
    launch, width = LAUNCHES[-1], max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
    addresses = pointers.data[live].astype(np.int64)
    if store:
        launch.bytes_stored += addresses.size * width
    else:
        launch.bytes_loaded += addresses.size * width
    if not addresses.size:
        return
    access = f"{launch.kernel}, program {launch.programs - 1}: {'store' if store else 'load'}"
    low, high = addresses.min(), addresses.max() + width
    home = next((a for a in _allocations if a.start <= low and high <= a.start + a.size), None)
    if home is None:
        raise KernelFault(f"{access} out of bounds")
    if not atomic and home.tracked and home.touch(addresses - home.start, launch.programs, store):
        raise KernelFault(f"{access} races with another program")


def install() -> None:
    import triton.language as tl
    from triton.runtime import interpreter

    interpreter_caches.install()
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    handle = interpreter.TensorHandle

    def around(owner: Any, name: str) -> Any:
        def patch(wrapper: Any) -> None:
            stock = getattr(owner, name)
            setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))

        return patch

    def widen(value: Any) -> Any:
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    @around(executor, "_init_args_hst")
    def _(stock: Any, self: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = stock(self, args, kwargs)
        storages = (t.untyped_storage() for t in _tensors([*args, *kwargs.values()]))
        _allocations[:] = [Allocation(s) for s in {s.data_ptr(): s for s in storages}.values()]
        LAUNCHES.append(Launch(self.fn.__name__))
        return args, kwargs

    @around(builder, "set_grid_idx")
    def _(stock: Any, *args: Any) -> None:
        LAUNCHES[-1].programs += 1
        stock(*args)

    @around(builder, "create_masked_load")
    def _(stock: Any, self: Any, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        _check(pointers, mask, store=False)
        return stock(self, pointers, mask, *args, **kwargs)

    @around(builder, "create_masked_store")
    def _(stock: Any, self: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        _check(pointers, mask, store=True)
        stock(self, pointers, value, mask, *args)
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        back = interpreter._interpreter.load(pointers.data, live, value.data, value.data.dtype)
        if back.tobytes() != value.data.tobytes():
            raise KernelFault(f"{LAUNCHES[-1].kernel}: one store, two values for an address")

    @around(builder, "create_atomic_rmw")
    def _(stock: Any, self: Any, op: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        _check(pointers, mask, store=True, atomic=True)
        return stock(self, op, pointers, value, mask, *args)

    def refuse_bf16(stock: Any, self: Any, value: Any, *args: Any) -> Any:
        if value.dtype.scalar == tl.bfloat16:
            raise KernelFault(f"{LAUNCHES[-1].kernel}: bfloat16 arithmetic; cast to float32 first")
        return stock(self, value, *args)

    around(builder, "create_fma")(refuse_bf16)
    around(interpreter.ReduceOps, "sum")(refuse_bf16)

    @around(builder, "create_dot")
    def _(stock: Any, self: Any, a: Any, b: Any, *args: Any) -> Any:
        LAUNCHES[-1].dot_flops += 2 * a.data.size * b.data.shape[-1]
        return stock(self, widen(a), widen(b), *args)

    @around(builder, "cast_impl")
    def _(stock: Any, self: Any, value: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return stock(self, widen(value), dtype)
        rounded = torch.from_numpy(widen(value).data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    @around(builder, "binary_op")
    def _(stock: Any, self: Any, left: Any, right: Any, op: Any) -> Any:
        if tl.bfloat16 in (left.dtype.scalar, right.dtype.scalar):
            raise KernelFault(f"{LAUNCHES[-1].kernel}: bfloat16 arithmetic; cast to float32 first")
        LAUNCHES[-1].elementwise_ops += left.data.size
        return stock(self, left, right, op)

    @around(interpreter, "_patch_lang_tensor")
    def _(stock: Any, tensor: Any, scope: Any) -> None:
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.squeeze()))

    builder.get_bf16 = lambda self, value: self.cast_impl(self.get_fp32(value), tl.bfloat16)

    def sort(keys: Any) -> Any:
        assert keys.dtype.is_int(), "tl.sort and NumPy differ beside NaN"
        return tl.tensor(handle(np.sort(keys.handle.data), keys.dtype), keys.type)

    tl.sort = sort

    # Its overflow checks compute an assertion that only debug mode reads.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)

    # Every call of a jit function patches the language again; once a module and launch is enough.
    patched: dict[int, Launch] = {}

    @around(interpreter.InterpretedFunction, "__call__")
    def _(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if patched.get(id(self.fn.__globals__)) is not LAUNCHES[-1]:
            patched[id(self.fn.__globals__)] = LAUNCHES[-1]
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)
