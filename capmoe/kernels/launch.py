"""Launching kernels, and launching them again without the Python that prepared them.

An eager decoding step is bound by the host. Its allocations, tiles and Triton's binding of the
arguments come out the same for each step of one size, so they are recorded once.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

ALIGNMENT = 256
_recording = threading.local()


class Launch(NamedTuple):
    compiled: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """As `kernel[grid](*args, **constants)`, in a way that can be recorded."""
    compiled = kernel[grid](*args, **constants)
    if (launches := getattr(_recording, "launches", None)) is not None:
        rest = [constants[name] for name in kernel.arg_names[len(args) :]]
        launches.append(Launch(compiled, (*grid, 1, 1)[:3], (*args, *rest)))


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """The list keeps every argument alive, so no two allocations share an address."""
    _recording.launches = []
    try:
        yield _recording.launches
    finally:
        _recording.launches = None


def can_replay(launch: Launch) -> bool:
    """An interpreter loads no kernel, and a TMA descriptor holds an address of its own."""
    is_loaded = getattr(launch.compiled, "function", None) is not None
    return is_loaded and not any(hasattr(arg, "block_shape") for arg in launch.args)


class _Pointer(NamedTuple):
    base: int  # an index into: the inputs, the result, the kept arena and the scratch arena
    offset: int


class Replay:
    """Recorded launches, for other inputs of the same shapes, dtypes and alignment.

    Nothing else may have written to their tensors. Of those that are neither `inputs` nor the
    `result`, the `kept` ones can be had afterwards, and the rest are scratch.
    """

    def __init__(
        self, launches: list[Launch], inputs: list[Tensor], result: Tensor, kept: Sequence[Tensor]
    ) -> None:
        self._ranges = [(each.data_ptr(), each.nbytes) for each in (*inputs, result)]
        self._arena_bytes, self._allocations = [0, 0], dict[int, _Pointer]()
        self._result = result.shape, result.dtype
        self._kept = [(self._pointer(t, arena=0).offset, t.shape, t.dtype) for t in kept]
        self._launches = [each._replace(args=self._with_pointers(each.args)) for each in launches]

    def _with_pointers(self, arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(self._with_pointers, arg))
        return self._pointer(arg, arena=1) if isinstance(arg, Tensor) else arg

    def _pointer(self, tensor: Tensor, arena: int) -> _Pointer:
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        for base, (start, size) in enumerate(self._ranges):
            if start <= address < start + size:
                return _Pointer(base, address - start)
        if storage.data_ptr() not in self._allocations:
            place = _Pointer(len(self._ranges) + arena, self._arena_bytes[arena])
            self._allocations[storage.data_ptr()] = place
            self._arena_bytes[arena] += -(-storage.nbytes() // ALIGNMENT) * ALIGNMENT
        base, offset = self._allocations[storage.data_ptr()]
        return _Pointer(base, offset + int(tensor.storage_offset()) * tensor.element_size())

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Callable[[], list[Tensor]]]:
        """The result, and a function that gives the kept tensors."""
        result = inputs[0].new_empty(self._result[0], dtype=self._result[1])
        kept = result.new_empty(self._arena_bytes[0], dtype=torch.uint8)
        scratch = kept.new_empty(self._arena_bytes[1])
        bases = [each.data_ptr() for each in (*inputs, result, kept, scratch)]
        driver = triton.runtime.driver.active
        stream = driver.get_current_stream(driver.get_current_device())
        for compiled, grid, args in self._launches:
            compiled[grid](*_addresses(args, bases), stream=stream)
        return result, lambda: [
            kept[at : at + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for at, shape, dtype in self._kept
        ]


def _addresses(args: tuple[Any, ...], bases: list[int]) -> tuple[Any, ...]:
    found = []
    for arg in args:
        kind = type(arg)
        if kind is _Pointer:
            arg = bases[arg[0]] + arg[1]
        elif kind is tuple:
            arg = _addresses(arg, bases)
        found.append(arg)
    return tuple(found)
