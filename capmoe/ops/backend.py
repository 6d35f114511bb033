"""The one place that picks a backend."""

import functools
import warnings
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from capmoe import reference
from capmoe._compat import constant_when_compiled
from capmoe.core.checks import check_option
from capmoe.core.options import BACKENDS
from capmoe.ops.hardware import OLDEST_ARCH, is_supported_gpu
from capmoe.ops.logits import without_autocast
from capmoe.ops.stages import Stages, TritonStages

Found = TypeVar("Found")


def resolve(backend: str, tensor: Tensor) -> str:
    """'triton' or 'torch', by the device alone: a dtype that Triton cannot run is an error."""
    check_option("backend", backend, BACKENDS)
    if backend != "torch" and tensor.is_cuda:
        backend = _on_gpu(backend, tensor.device)
    elif backend == "auto":
        backend = "torch"
    if backend == "triton" and tensor.dtype == torch.float64:
        raise TypeError(
            "the Triton backend takes float32, bfloat16 or float16, got torch.float64: "
            "pass backend='torch'"
        )
    return backend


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


class _Ready(Generic[Found]):
    """Gives a backend's stages inside `scope`. A generator would cost several microseconds more."""

    def __init__(self, stages: Found, scope: AbstractContextManager[Any] | None) -> None:
        self.stages, self.scope = stages, scope

    def __enter__(self) -> Found:
        if self.scope is not None:
            self.scope.__enter__()
        return self.stages

    def __exit__(self, *error: Any) -> None:
        if self.scope is not None:
            self.scope.__exit__(*error)


def stages_for(backend: str, tensor: Tensor) -> AbstractContextManager[Stages]:
    """A backend's stages, ready to run on the tensor's device."""
    if backend == "torch":
        return _Ready(reference, without_autocast(tensor))
    return kernels_for(tensor)


def kernels_for(tensor: Tensor) -> AbstractContextManager[TritonStages]:
    kernels = _import_kernels()
    if not tensor.is_cuda:
        kernels.check_runs_on(tensor.device)
        return _Ready(kernels, None)
    # Triton launches on the current device, wherever its arguments are.
    is_current = tensor.get_device() == torch.cuda.current_device()
    return _Ready(kernels, None if is_current else torch.cuda.device_of(tensor))


def contiguous(*tensors: Any) -> list[Any]:
    """The tensors made contiguous, as the stages expect them; None stays None."""
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


@functools.cache
def _import_kernels() -> TritonStages:
    try:
        from capmoe import kernels
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise RuntimeError(
            "the Triton backend needs the triton package: install it, or pass backend='torch'"
        ) from error
    return kernels
