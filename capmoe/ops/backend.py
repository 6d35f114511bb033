"""Choosing a backend. `capmoe.reference` and `capmoe.kernels` have the same stage functions."""

import functools
import importlib
import warnings
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

import torch
from torch import Tensor

from capmoe._compat import constant_when_compiled
from capmoe.core.checks import check_option
from capmoe.core.options import BACKENDS

OLDEST_ARCH = 80


def resolve(backend: str, tensor: Tensor) -> str:
    """Choose "triton" or "torch" by the device alone. A dtype that Triton lacks is an error."""
    if backend == "auto" and not tensor.is_cuda:
        return "torch"
    check_option("backend", backend, BACKENDS)
    if backend != "torch" and tensor.is_cuda:
        backend = _on_gpu(backend, tensor.device)
    if backend == "triton" and tensor.dtype == torch.float64:
        raise TypeError(
            "the Triton backend takes float32, bfloat16 or float16, got torch.float64: "
            "pass backend='torch'"
        )
    return backend


@functools.cache
def is_supported_gpu(device: torch.device) -> bool:
    """Whether a CUDA device is an NVIDIA GPU from Ampere on. ROCm's devices are "cuda" too."""
    major, minor = torch.cuda.get_device_capability(device)
    return torch.version.hip is None and 10 * major + minor >= OLDEST_ARCH


@constant_when_compiled
def _on_gpu(backend: str, device: torch.device) -> str:
    if is_supported_gpu(device):
        return "triton"
    reason = (
        f"the Triton backend needs an NVIDIA GPU of sm_{OLDEST_ARCH} or later, "
        f"got {torch.cuda.get_device_name(device)}"
    )
    if backend == "triton":
        raise RuntimeError(f"{reason}: pass backend='torch'")
    _warn_once(f"{reason}, so capmoe uses its slower torch backend. backend='torch' silences this")
    return "torch"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)


@functools.cache
def stages(backend: str) -> ModuleType:
    """The backend's stage functions. They take contiguous tensors, and change none of them."""
    try:
        return importlib.import_module(
            "capmoe.kernels" if backend == "triton" else "capmoe.reference"
        )
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise RuntimeError(
            "the Triton backend needs the triton package: install it, or pass backend='torch'"
        ) from error


def triton_device(tensor: Tensor) -> "torch.cuda.device":
    """A context in which Triton launches on the tensor's GPU, and not on the current one."""
    if not tensor.is_cuda:
        stages("triton").check_runs_on(tensor.device)
    return torch.cuda.device(tensor.get_device())


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Autocast's dtype on the tensor's device, or None if autocast is off there."""
    # Reading a device's `type` takes as long as running a small op.
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    if autocast_dtype(tensor) is None:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` costs the host a microsecond even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)
