"""Which GPUs the kernels are for, as torch sees them."""

import functools

import torch

OLDEST_ARCH = 80


@functools.cache
def is_supported_gpu(device: torch.device) -> bool:
    """Whether a CUDA device is an NVIDIA GPU from Ampere on. ROCm's devices are "cuda" too."""
    major, minor = torch.cuda.get_device_capability(device)
    return torch.version.hip is None and 10 * major + minor >= OLDEST_ARCH
