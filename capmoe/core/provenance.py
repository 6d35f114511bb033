"""Where results came from: the versions and the hardware."""

import platform
from importlib import metadata

import torch
from torch import nn


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def environment(model: nn.Module) -> dict[str, str]:
    facts = {
        "capmoe": installed_version("capmoe"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": installed_version("triton"),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()),
        "threads": str(torch.get_num_threads()),
    }
    device = next(model.parameters()).device
    facts["device"] = device.type
    if device.type == "cuda":
        facts.update(gpu=torch.cuda.get_device_name(device), cuda=str(torch.version.cuda))
    return facts
