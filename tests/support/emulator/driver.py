"""A Triton driver whose launches are compiled for a GPU and then run here, on CPU tensors."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import struct
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from capmoe.bench.dry_run import MAX_GRID, SHARED_BYTES
from capmoe.kernels import device
from tests.support.cuda_stand_ins import run_launch
from tests.support.emulator.instructions.tma import tensor_map
from tests.support.emulator.kernel import Kernel
from tests.support.emulator.races import Fault

ARCHS = (80, 90)
SCALAR_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "i1": "?", "u1": "?"}
# Triton appends two pointers to scratch memory, which capmoe's kernels do not use.
SCRATCH_POINTERS = [bytes(8)] * 2

_stock_run = JITFunction.run
_parse = functools.lru_cache(48)(Kernel)


@contextlib.contextmanager
def emulate(arch, multiprocessors=3):
    """Run every Triton launch on an emulated GPU. Few multiprocessors make programs loop."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("interpreted kernels have no PTX: unset TRITON_INTERPRET")
    gpu = EmulatedGpu(arch, multiprocessors)

    def run(kernel, *args, grid, warmup, **kwargs):
        compiled = _compile(kernel, args, kwargs)
        if not warmup:
            values = {param.name: param.default for param in kernel.params}
            values |= dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            gpu.launch(compiled, grid(values) if callable(grid) else grid, values)
            return _Loaded(gpu, compiled, {name: values[name] for name in kernel.arg_names})
        return compiled

    with (
        mock.patch.object(triton.runtime.driver, "_active", gpu),
        mock.patch.object(JITFunction, "run", run),
    ):
        device._describe.cache_clear()
        try:
            yield gpu
        finally:
            device._describe.cache_clear()


class _Loaded:
    """A kernel that can be launched again with addresses for its tensors, as a real one can."""

    def __init__(self, gpu, compiled, values):
        self.gpu, self.compiled = gpu, compiled
        self.forms = {name: _form_of(value) for name, value in values.items()}

    def __getitem__(self, grid):
        def run(*args, stream):
            pairs = zip(self.forms.items(), args, strict=True)
            with _disable_current_modes():
                values = {name: _at(form, arg) for (name, form), arg in pairs}
            run_launch(functools.partial(self.gpu.launch, self.compiled, grid), values)

        return run


class _Form(NamedTuple):
    """All of a tensor but its memory."""

    shape: torch.Size
    strides: tuple
    dtype: torch.dtype
    alignment: int


def _form_of(value):
    if isinstance(value, tuple):
        return [_form_of(item) for item in value]
    tensor = value.base if isinstance(value, TensorDescriptor) else value
    if isinstance(tensor, torch.Tensor):
        return _Form(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16)
    return None


def _at(form, value):
    """The argument, with a tensor in place of each address."""
    if isinstance(form, list):
        return tuple(_at(*pair) for pair in zip(form, value, strict=True))
    if form is None:
        return value
    if isinstance(value, TensorDescriptor):
        return dataclasses.replace(value, base=_at(form, value.base.data_ptr()))
    if not form.shape.numel():
        return torch.empty(form.shape, dtype=form.dtype)
    assert value % 16 == form.alignment, "it was compiled for another alignment"
    span = 1 + sum((size - 1) * step for size, step in zip(form.shape, form.strides, strict=True))
    memory = (ctypes.c_char * (span * form.dtype.itemsize)).from_address(value)
    return torch.frombuffer(memory, dtype=form.dtype).as_strided(form.shape, form.strides)


def _compile(kernel, args, kwargs):
    """Skips ptxas. The results have no machine code, so they get a cache folder of their own."""
    cache = triton.knobs.cache
    with cache.scope(), mock.patch.object(CUDABackend, "make_cubin", lambda *args: b"none"):
        cache.dir = os.path.join(cache.dir, "emulated")
        return _stock_run(kernel, *args, grid=None, warmup=True, **kwargs)


class EmulatedGpu:
    """`launches` lists the kernels that have run. `edit(name, ptx)` returns the PTX to run."""

    takes_cpu_tensors = True

    def __init__(self, arch, multiprocessors):
        if arch not in ARCHS:
            raise ValueError(f"arch must be one of {ARCHS}, got {arch!r}")
        self.arch, self.multiprocessors = arch, multiprocessors
        self.launches, self.edit = [], None
        self.utils = self
        self._rng = np.random.default_rng(0)

    def get_device_properties(self, device):
        return {
            "multiprocessor_count": self.multiprocessors,
            "max_shared_mem": SHARED_BYTES[self.arch],
        }

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        """Triton keeps compiled kernels by device, so each architecture is a device of its own."""
        return self.arch

    def get_current_stream(self, device):
        return 0

    def launch(self, compiled, grid, values):
        name, meta, grid = compiled.name, compiled.metadata, (*grid, 1, 1)[:3]
        if meta.shared > SHARED_BYTES[self.arch]:
            raise Fault(f"{name} needs {meta.shared} bytes of shared memory")
        if any(size > most for size, most in zip(grid, MAX_GRID, strict=True)):
            raise Fault(f"{name} has a grid of {grid}")
        self.launches.append(name)
        ptx = compiled.asm["ptx"] if self.edit is None else self.edit(name, compiled.asm["ptx"])
        params, tensors = _pack_arguments(compiled, values)
        _parse(name, ptx, 32 * meta.num_warps, meta.shared).launch(grid, params, tensors, self._rng)


def _pack_arguments(compiled, values):
    """The kernel's parameters as Triton's launcher passes them, and the tensors they point to."""
    params, tensors = [], []
    layouts = iter(compiled.metadata.tensordesc_meta or ())

    def add(kind, value):
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                add(*pair)
        elif kind.startswith("tensordesc"):
            layout = next(layouts, None)
            tensors.append(value.base)
            params.extend(_without_tma(value) if layout is None else [tensor_map(value, layout)])
            params.extend(struct.pack("q", size) for size in (*value.shape, *value.strides))
        elif kind.startswith("*"):
            tensors.append(value)
            params.append(struct.pack("Q", value.data_ptr()))
        elif kind != "constexpr":
            params.append(struct.pack(SCALAR_FORMATS[kind], value))

    for name, kind in compiled.src.signature.items():
        add(kind, values[name])
    return params + SCRATCH_POINTERS, tensors


def _without_tma(descriptor):
    """What Triton passes in place of a tensor map before Hopper."""
    flags = [descriptor.padding == "nan"]
    if hasattr(descriptor, "round_f32_to_tf32"):  # not in Triton 3.6
        flags.append(descriptor.round_f32_to_tf32)
    fields = descriptor.base.data_ptr(), *descriptor.shape, *descriptor.strides, *flags
    return [struct.pack("q", field) for field in fields]
