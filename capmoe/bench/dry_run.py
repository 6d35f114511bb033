"""Compile Triton launches down to machine code for a GPU that need not be there.

Each launch is compiled with its own argument types, constants and alignment, and then skipped. So
outputs hold garbage, `torch.empty` never touches its pages, and full-size shapes are cheap. This
shows that kernels compile and fit; it says nothing of their results, races or speed.
"""

import re
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from capmoe.bench import machine_code

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
MAX_GRID = (2**31 - 1, 65_535, 65_535)


@dataclass(frozen=True, kw_only=True)
class Compiled:
    name: str
    fits: bool
    registers: int
    spilled_bytes: int
    shared_bytes: int
    racing_writes: list[str]
    programs: int
    cubin: bytes
    ptx: str
    ttgir: str


class _CompileOnlyDriver:
    """The part of Triton's driver interface that compiling needs."""

    takes_cpu_tensors = True

    def __init__(self, arch: int) -> None:
        self.target = GPUTarget("cuda", arch, 32)
        self.utils = self

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"multiprocessor_count": 132}

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def shared_limit(device: int) -> int:
    """The shared memory that a real GPU allows a program."""
    return triton.runtime.driver.active.utils.get_device_properties(device)["max_shared_mem"]


def compile_only(arch: int, shared_bytes: int | None = None) -> list[Compiled]:
    """Switch this process over for good, and return the list that its launches will go to."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: interpreted kernels are not compiled")
    triton.runtime.driver.set_active(_CompileOnlyDriver(arch))
    limit, stock_run = shared_bytes or SHARED_BYTES[arch], JITFunction.run
    launches: list[Compiled] = []

    def run(self: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        kernel = stock_run(self, *args, grid=grid, warmup=True, **kwargs)
        launches.append(_inspect(kernel, grid, limit))

    JITFunction.run = run
    return launches


def _inspect(kernel: Any, grid: tuple[int, ...], limit: int) -> Compiled:
    cubin, ptx = kernel.asm["cubin"], kernel.asm["ptx"]
    registers, spilled_bytes = machine_code.registers_and_spills(cubin)
    # Only a wgmma with a second list of registers, after its accumulator, can be raced with.
    reads_registers = re.search(r"wgmma\.mma_async[^;]*\},\s*\{", ptx)
    return Compiled(
        name=kernel.name,
        fits=kernel.metadata.shared <= limit
        and all(size <= most for size, most in zip(grid, MAX_GRID, strict=False)),
        registers=registers,
        spilled_bytes=spilled_bytes,
        shared_bytes=kernel.metadata.shared,
        racing_writes=machine_code.racing_writes(cubin) if reads_registers else [],
        programs=grid[0],
        cubin=cubin,
        ptx=ptx,
        ttgir=kernel.asm["ttgir"],
    )
