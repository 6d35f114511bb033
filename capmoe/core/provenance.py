"""Where results came from: the versions and the hardware."""

import platform
from importlib import metadata
from pathlib import Path

import torch
from torch import nn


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
