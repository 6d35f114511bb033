"""The GPU that the kernels run on. Triton's driver describes it, so a test can replace that."""

import functools
from typing import NamedTuple

import torch
import triton

HAS_TCGEN05 = range(100, 120)
MISSES_PROXY_FENCE = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


class Gpu(NamedTuple):
    arch: int
    multiprocessors: int


# The interpreter takes Hopper's paths, with so few multiprocessors that persistent programs loop.
INTERPRETED = Gpu(arch=90, multiprocessors=3)


def current_gpu() -> Gpu:
    if triton.knobs.runtime.interpret:
        return INTERPRETED
    return _describe(triton.runtime.driver.active.get_current_device())


@functools.cache
def _describe(index: int) -> Gpu:
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(index)
    return Gpu(driver.get_current_target().arch, properties["multiprocessor_count"])


def check_runs_on(device: torch.device) -> None:
    """Raise for a device that is not CUDA's, unless the interpreter or a stub driver is active."""
    if triton.knobs.runtime.interpret:
        return
    try:
        stands_in = hasattr(triton.runtime.driver.active, "takes_cpu_tensors")
    except RuntimeError:  # Triton found no driver
        stands_in = False
    if not stands_in:
        raise RuntimeError(
            f"backend='triton' needs tensors on a CUDA GPU, got {device}: pass backend='torch', or "
            "set TRITON_INTERPRET=1 before importing Triton to interpret the kernels"
        )


def pipeline_stages(wanted: int) -> int:
    """Return `wanted`, or 1 on a GPU where this Triton's pipelined matmuls are unsafe.

    Before 3.8, Triton can leave out the proxy fence between a `cp.async` and the `tcgen05.mma` that
    reads its data (pytorch/pytorch#181248). A loop of one stage has no `cp.async`.
    """
    return 1 if MISSES_PROXY_FENCE and current_gpu().arch in HAS_TCGEN05 else wanted


def dot_precision(dtype: torch.dtype) -> str:
    """Triton would use TF32 for fp32; follow torch.set_float32_matmul_precision instead."""
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if exact else "tf32"


# Triton's own versions of these two cost microseconds a call on the host.
def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
