"""The one place that picks a backend."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from capmoe import reference
from capmoe.checks import check_option
from capmoe.options import BACKENDS


def resolve(backend: str, tensor: Tensor) -> str:
    """'triton' or 'torch', by the device alone: what Triton cannot run is an error, not a detour."""
    check_option("backend", backend, BACKENDS)
    if backend == "auto":
        backend = "triton" if tensor.is_cuda else "torch"
    if backend == "triton" and tensor.dtype == torch.float64:
        raise TypeError(
            "the Triton backend takes float32, bfloat16 or float16, got torch.float64: "
            "pass backend='torch'"
        )
    return backend


def stages(backend: str, tensor: Tensor) -> ModuleType:
    """The package that implements the four stage functions."""
    if backend == "torch":
        return reference
    kernels = _import_kernels()
    kernels.check_runs_on(tensor.device)
    return kernels


@functools.cache
def _import_kernels() -> ModuleType:
    try:
        return importlib.import_module("capmoe.kernels")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise RuntimeError(
            "the Triton backend needs the triton package: install it, or pass backend='torch'"
        ) from error
