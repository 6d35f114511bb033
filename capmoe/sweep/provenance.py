"""Where results came from: the versions, the hardware, and fingerprints of data and code."""

import ast
import hashlib
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def environment(model: nn.Module) -> dict[str, str]:
    found = {
        "capmoe": installed_version("capmoe"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": installed_version("triton"),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "threads": str(torch.get_num_threads()),
    }
    device = next(model.parameters()).device
    found["device"] = device.type
    if device.type == "cuda":
        found.update(gpu=torch.cuda.get_device_name(device), cuda=str(torch.version.cuda))
    return found


def _cpu_name() -> str:
    # On Linux, platform.processor() gives the architecture at best.
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def data_fingerprint(batches: list[Any]) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(batches):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[bytes]:
    """The bytes of what can be read; other objects' reprs may hold an address, so they add none."""
    if isinstance(value, Tensor):
        yield repr((tuple(value.shape), value.dtype)).encode()
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield from _pieces(value.tolist())
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"[%d]" % len(value)
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, str | bytes | int | float):
        yield repr(value).encode()


def code_fingerprint(source: str, function: str) -> str:
    """Of a task function's module. Comments and layout do not count."""
    return hashlib.sha256(f"{function}\n{ast.unparse(ast.parse(source))}".encode()).hexdigest()
