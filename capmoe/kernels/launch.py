"""Launching kernels, and repeating a stage's launches without the Python that prepared them.

An eager step on a GPU can be bound by the host. A stage's allocations, tiles, TMA descriptors and
compiled kernels are the same in each call with the same shapes, so they are recorded once.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from capmoe.kernels.device import dot_precision

ALIGNMENT = 256
# Temporaries up to this size share one allocation. A larger one is freed after its last use.
SMALL_BYTES = 2**20
_thread = threading.local()

Outputs = Tensor | Sequence[Tensor]
Stage = TypeVar("Stage", bound=Callable[..., Outputs])


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], *args: object, **constants: object
) -> None:
    """Run `kernel[grid](*args, **constants)`, in a way that can be recorded."""
    compiled = kernel[grid](*args, **constants)
    if (recorder := getattr(_thread, "recorder", None)) is not None:
        rest = [constants[name] for name in kernel.arg_names[len(args) :]]
        recorder.add(compiled, (*grid, 1, 1)[:3], (*args, *rest))


def cached_launches(stage: Stage) -> Stage:
    """Make `stage` repeat the launches of an earlier call with the same shapes and settings.

    The stage may only allocate tensors, take views and call `launch`. Its arguments are contiguous
    tensors, hashable settings, or records of those. It returns a tensor, or a sequence of them.
    """
    returns = stage.__annotations__["return"]
    build: Any = operator.itemgetter(0) if returns is Tensor else getattr(returns, "_make", returns)
    return functools.wraps(stage)(lambda *args: build(run_cached(stage, args)[0]))  # type: ignore[return-value]


def never_cache() -> None:
    """A stage calls this if it computes with torch, which a recording would leave out."""
    if (recorder := getattr(_thread, "recorder", None)) is not None:
        recorder.is_repeatable = False


def run_cached(
    stage: Callable[..., Outputs], args: tuple[object, ...], num_eager: int | None = None
) -> tuple[Sequence[Tensor], Callable[[], Sequence[Tensor]]]:
    """Return the stage's first `num_eager` outputs, and a function that gives the others.

    Those others share one allocation, and become tensors only if the function is called.
    """
    if triton.knobs.runtime.interpret or getattr(_thread, "recorder", None) is not None:
        return _split(stage(*args), num_eager)
    flat = [item for arg in args for item in (arg if isinstance(arg, tuple) else (arg,))]
    tensors = [item for item in flat if isinstance(item, Tensor)]
    addresses = [t.data_ptr() for t in tensors]
    # The key has all that the launches depend on, down to which inputs are the same tensor.
    cached = _cache_entry(
        stage, triton.runtime.driver.active, tensors[0].device, dot_precision(tensors[0].dtype),
        *[(item.shape, item.dtype) if isinstance(item, Tensor) else item for item in flat],
        *[(address % 16, addresses.index(address)) for address in addresses],
    )  # fmt: skip
    if cached:
        return cached[0].run(tensors[0], addresses)
    recorder = _thread.recorder = _Recorder(tensors)
    try:
        eager, lazy = _split(stage(*args), num_eager)
    finally:
        _thread.recorder = None
    if recorder.is_repeatable:
        cached.append(_Recording(recorder, eager, lazy()))
    return eager, lazy


def _split(
    outputs: Outputs, num_eager: int | None
) -> tuple[Sequence[Tensor], Callable[[], Sequence[Tensor]]]:
    outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
    lazy = () if num_eager is None else outputs[num_eager:]
    return outputs[:num_eager], lambda: lazy


@functools.lru_cache(maxsize=1024)
def _cache_entry(*key: Hashable) -> list["_Recording"]:
    """A list that is empty until a call with this key has been recorded."""
    return []


class _Pointer(NamedTuple):
    buffer: int  # an index into the stage's inputs, which its own allocations follow
    offset: int  # in bytes


class _Descriptor(NamedTuple):
    base: _Pointer
    fields: dict[str, object]  # the other attributes of a TensorDescriptor


class _Address(int):
    """Triton reads only the address of a descriptor's tensor."""

    data_ptr = int.__int__


class _Recorder:
    """Notes each launch with pointers in place of tensors, so that it keeps no tensor alive."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.ranges = [range(t.data_ptr(), t.data_ptr() + t.nbytes) for t in inputs]
        self.sizes = [t.nbytes for t in inputs]
        self.uses: dict[int, list[int]] = {}  # for each buffer, the launches that take it
        self.launches: list[tuple[Callable[..., None], tuple[object, ...]]] = []
        self.is_repeatable = True
        self._buffers = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()

    def add(
        self, compiled: CompiledKernel, grid: tuple[int, ...], args: tuple[object, ...]
    ) -> None:
        if compiled is None:  # a compile-only run loads no kernel
            self.is_repeatable = False
        else:
            self.launches.append((compiled[grid], tuple(map(self._without_tensors, args))))

    def _without_tensors(self, arg: object) -> object:
        if isinstance(arg, tuple):
            return tuple(map(self._without_tensors, arg))
        if isinstance(arg, TensorDescriptor):
            return _Descriptor(self.pointer(arg.base), vars(arg) | {"base": None})
        return self.pointer(arg) if isinstance(arg, Tensor) else arg

    def pointer(self, tensor: Tensor) -> _Pointer:
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        if inputs := [i for i, addresses in enumerate(self.ranges) if address in addresses]:
            # If two inputs overlap in part, a launch does not show which of them it was given.
            self.is_repeatable &= len({self.ranges[i].start for i in inputs}) == 1
            return _Pointer(inputs[0], address - self.ranges[inputs[0]].start)
        if (buffer := self._buffers.setdefault(storage, len(self.sizes))) == len(self.sizes):
            self.sizes.append(storage.nbytes())
        self.uses.setdefault(buffer, []).append(len(self.launches))
        return _Pointer(buffer, int(tensor.storage_offset()) * tensor.element_size())


class _Recording:
    """A stage's allocations and launches, for other inputs of the same shapes and alignment."""

    def __init__(
        self, recorder: _Recorder, eager: Sequence[Tensor], lazy: Sequence[Tensor]
    ) -> None:
        # Each output counts as used by one more, empty launch at the end.
        self._eager = [recorder.pointer(t).buffer for t in eager]
        self._lazy = [(recorder.pointer(t).buffer, t.shape, t.dtype) for t in lazy]
        forms = {buffer: (t.shape, t.dtype) for buffer, t in zip(self._eager, eager, strict=True)}
        lazy_buffers = {buffer for buffer, *_ in self._lazy}
        self._steps = [_Step([], *launch, []) for launch in (*recorder.launches, (None, ()))]
        # One arena holds the lazy outputs, and the other holds the small temporaries.
        self._arena_bytes, self._in_arenas = [0, 0], dict[int, tuple[int, int]]()
        self._num_buffers = len(recorder.sizes)
        for buffer, (first, *later) in recorder.uses.items():
            size, arena = recorder.sizes[buffer], int(buffer not in lazy_buffers)
            if buffer in forms:
                self._steps[first].allocate.append((buffer, *forms[buffer]))
            elif size <= SMALL_BYTES or buffer in lazy_buffers:
                self._in_arenas[buffer] = arena, self._arena_bytes[arena]
                self._arena_bytes[arena] += -(-size // ALIGNMENT) * ALIGNMENT
            else:
                self._steps[first].allocate.append((buffer, torch.Size([size]), torch.uint8))
                self._steps[later[-1] if later else first].free.append(buffer)

    def run(
        self, like: Tensor, inputs: list[int]
    ) -> tuple[list[Tensor], Callable[[], list[Tensor]]]:
        """`inputs` are addresses on the device of `like`."""
        new, allocated = like.new_empty, {}
        arenas = [new(size, dtype=torch.uint8) if size else like for size in self._arena_bytes]
        bases = [arena.data_ptr() for arena in arenas]
        addresses = inputs + [0] * (self._num_buffers - len(inputs))
        for buffer, (arena, offset) in self._in_arenas.items():
            addresses[buffer] = bases[arena] + offset
        driver = triton.runtime.driver.active
        stream = driver.get_current_stream(driver.get_current_device())
        for allocate, kernel, args, free in self._steps:
            for buffer, shape, dtype in allocate:
                allocated[buffer] = new(shape, dtype=dtype)
                addresses[buffer] = allocated[buffer].data_ptr()
            if kernel is not None:
                kernel(*_with_addresses(args, addresses), stream=stream)
            for buffer in free:
                del allocated[buffer]
        lazy = functools.partial(self._lazy_outputs, arenas[0])
        return [allocated[buffer] for buffer in self._eager], lazy

    def _lazy_outputs(self, arena: Tensor) -> list[Tensor]:
        return [
            arena[self._in_arenas[buffer][1] :][: shape.numel() * dtype.itemsize]
            .view(dtype)
            .view(shape)
            for buffer, shape, dtype in self._lazy
        ]


class _Step(NamedTuple):
    allocate: list[tuple[int, torch.Size, torch.dtype]]
    kernel: Callable[..., None] | None
    args: tuple[object, ...]
    free: list[int]


def _with_addresses(args: tuple[object, ...], addresses: list[int]) -> tuple[object, ...]:
    filled = []
    for arg in args:
        if type(arg) is _Pointer:
            arg = addresses[arg[0]] + arg[1]
        elif type(arg) is tuple:
            arg = _with_addresses(arg, addresses)
        elif type(arg) is _Descriptor:  # the constructor would repeat checks that have passed
            (buffer, offset), fields = arg
            arg = object.__new__(TensorDescriptor)
            arg.__dict__ = fields | {"base": _Address(addresses[buffer] + offset)}
        filled.append(arg)
    return tuple(filled)
