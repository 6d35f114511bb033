"""Triton's real driver and C launcher, over a stub libcuda and CPU tensors.

The stub enforces the documented limits of launches and TMA descriptors, and computes nothing.
So it shows that launches are well formed, and what they cost the host.
"""

import ctypes
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import triton
from triton.backends.nvidia import driver

from capmoe.bench.dry_run import SHARED_BYTES
from capmoe.core.files import replacing

COMPILER = os.environ.get("CC", "gcc")
SOURCE = Path(__file__).with_name("cuda.c")


def install(arch: int) -> Callable[[str], int]:
    """Use the stub from now on. The returned function counts "launches" or "descriptors"."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: interpreted kernels are not launched")
    headers = Path(driver.__file__).with_name("include")
    # Triton links its launchers against the library, so it stays in Triton's cache.
    path = Path(triton.knobs.cache.dir, "capmoe-stand-in", "libcuda.so.1")
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{path.name}"]
    with replacing(path) as draft:
        subprocess.run([COMPILER, *flags, SOURCE, "-o", draft], check=True)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    ctypes.c_int.in_dll(library, "shared_limit").value = SHARED_BYTES[arch]
    active = driver.CudaDriver()
    active.takes_cpu_tensors = True
    active.get_current_device = lambda: 0
    active.get_current_stream = lambda device=0: 0
    active.get_device_capability = lambda device: divmod(arch, 10)
    triton.runtime.driver.set_active(active)
    return lambda name: ctypes.c_int.in_dll(library, name).value
