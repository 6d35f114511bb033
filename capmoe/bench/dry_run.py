"""Compile Triton launches down to machine code for a GPU that need not be there.

Each launch is compiled with its own argument types, constants and alignment, and then skipped. So
outputs hold garbage, `torch.empty` never touches its pages, and full-size shapes are cheap. This
shows that kernels compile and fit; it says nothing of their results, races or speed.
"""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
MAX_GRID = (2**31 - 1, 65_535, 65_535)
Grid = tuple[int, ...]
Instruction = tuple[int, str]  # the address and the text of a SASS instruction


class Compiled:
    """What the compiler made of one launch. `limit` is the shared memory that the GPU allows."""

    def __init__(self, kernel: CompiledKernel, grid: Grid, limit: int) -> None:
        self.name, self.programs, self.shared_bytes = kernel.name, grid[0], kernel.metadata.shared
        self.cubin, self.ptx, self.ttgir = (kernel.asm[form] for form in ("cubin", "ptx", "ttgir"))
        grid_fits = all(size <= largest for size, largest in zip(grid, MAX_GRID, strict=False))
        self.fits = self.shared_bytes <= limit and grid_fits
        usage = dict(re.findall(r"(REG|STACK):(\d+)", _dump(self.cubin, "--dump-resource-usage")))
        self.registers, self.spilled_bytes = int(usage["REG"]), int(usage["STACK"])
        # A race needs a wgmma that reads an operand from registers, listed after its accumulator.
        reads_registers = re.search(r"wgmma\.mma_async[^;]*\},\s*\{", self.ptx)
        self.racing_writes = racing_writes(self.cubin) if reads_registers else []


class _CompileOnlyDriver:
    """The part of Triton's driver interface that compiling needs."""

    takes_cpu_tensors = True
    utils = SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 132})

    def __init__(self, arch: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_only(arch: int, shared_bytes: int | None = None) -> list[Compiled]:
    """Make this process compile its launches and skip them. Return the list that collects them."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: interpreted kernels are not compiled")
    triton.runtime.driver.set_active(_CompileOnlyDriver(arch))
    limit, original_run = shared_bytes or SHARED_BYTES[arch], JITFunction.run
    launches: list[Compiled] = []

    def run(self: JITFunction, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> None:
        kernel = original_run(self, *args, grid=grid, warmup=True, **kwargs)
        launches.append(Compiled(kernel, grid, limit))

    JITFunction.run = run
    return launches


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name],
            text=True,
            stderr=subprocess.DEVNULL,  # cuobjdump warns about the ELF format
        )


def disassemble(cubin: bytes) -> list[Instruction]:
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", _dump(cubin, "--dump-sass"))
    return [(int(address, 16), text.strip()) for address, text in listing]


def racing_writes(cubin: bytes) -> list[str]:
    """Instructions that write a register which a running wgmma may still read as its left operand.

    ptxas before 13.3 can emit these from correct PTX (triton-lang/triton#9433).
    """
    code = disassemble(cubin)
    races: dict[int, str] = {}
    # Each loop is walked twice, since a wgmma runs on into the next iteration.
    for path in (code, *(2 * loop for loop in _matmul_loops(code))):
        races |= _writes_in_flight(path)
    return list(races.values())


def _matmul_loops(code: list[Instruction]) -> list[list[Instruction]]:
    jumps = [(re.search(r"BRA.*0x([0-9a-f]+)", text), end) for end, text in code]
    spans = [(int(jump[1], 16), end) for jump, end in jumps if jump]
    loops = [[line for line in code if top <= line[0] <= end] for top, end in spans if top < end]
    return [loop for loop in loops if any("HGMMA" in text for _, text in loop)]


def _writes_in_flight(path: list[Instruction]) -> dict[int, str]:
    running: list[set[int]] = []  # the operand registers of each group of wgmmas, oldest first
    group_is_open, races = False, {}
    for address, text in path:
        if wgmma := re.search(r"HGMMA\S* R\d+, (?:R(\d+))?", text):
            if not group_is_open:
                running.append(set())
            if wgmma[1]:
                running[-1].update(range(int(wgmma[1]), int(wgmma[1]) + 4))
            group_is_open = "gsb0" not in text
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\d)", text):
            del running[: max(len(running) - int(wait[1]) - group_is_open, 0)]
        elif any(group & _written_registers(text) for group in running if group):
            races[address] = text
    return races


def _written_registers(text: str) -> set[int]:
    write = re.match(r"(?:@\S+ )?(?!ST|R2UR|BAR|\S*SETP)(\S+) (?:P\w+, )?R(\d+)", text)
    if not write:
        return set()
    opcode, first = write[1], int(write[2])
    quad, pair = re.search(r"\.128|M\w?88\.4", opcode), re.search(r"\.64|WIDE|M\w?88\.2", opcode)
    return set(range(first, first + (4 if quad else 2 if pair else 1)))
