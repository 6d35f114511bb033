"""The one place that picks a backend."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from capmoe import reference
from capmoe.checks import check_option
from capmoe.ops.logits import without_autocast
from capmoe.options import BACKENDS


def resolve(backend: str, tensor: Tensor) -> str:
    """'triton' or 'torch', by the device alone: what Triton cannot run is an error."""
    check_option("backend", backend, BACKENDS)
    if backend == "auto":
        backend = "triton" if tensor.is_cuda else "torch"
    if backend == "triton" and tensor.dtype == torch.float64:
        raise TypeError(
            "the Triton backend takes float32, bfloat16 or float16, got torch.float64: "
            "pass backend='torch'"
        )
    return backend


def run_stage(backend: str, stage: str, tensor: Tensor, *args: Any) -> Any:
    """Call a stage function, which both backends have, on the tensor's device."""
    if backend == "torch":
        with without_autocast(tensor.device):
            return getattr(reference, stage)(*args)
    kernels = _import_kernels()
    kernels.check_runs_on(tensor.device)
    # Triton launches on the current device, wherever its arguments are.
    with torch.cuda.device_of(tensor):
        return getattr(kernels, stage)(*args)


def dense(*tensors: Any) -> list[Any]:
    """The tensors made contiguous, as the stages expect them; None stays None."""
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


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
