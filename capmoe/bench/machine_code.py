"""What ptxas made of a kernel: its registers, its spills, and one fault that it is known for."""

import re
import subprocess
import tempfile

import triton

Instruction = tuple[int, str]  # its address and its text


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name],
            text=True,
            stderr=subprocess.DEVNULL,  # it warns of its own ELF format
        )


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """A thread's registers, and the bytes that did not fit in them."""
    usage = dict(re.findall(r"(REG|STACK):(\d+)", _dump(cubin, "--dump-resource-usage")))
    return int(usage["REG"]), int(usage["STACK"])


def disassemble(cubin: bytes) -> list[Instruction]:
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", _dump(cubin, "--dump-sass"))
    return [(int(address, 16), text.strip()) for address, text in listing]


def racing_writes(cubin: bytes) -> list[str]:
    """Instructions that write a register which a running wgmma may still read as its left operand.

    ptxas before 13.3 can emit these from correct PTX (triton-lang/triton#9433).
    """
    code = disassemble(cubin)
    found: dict[int, str] = {}
    # Each loop is walked twice, since a wgmma runs on into the next iteration.
    for path in (code, *(2 * loop for loop in _matmul_loops(code))):
        found |= _writes_in_flight(path)
    return list(found.values())


def _matmul_loops(code: list[Instruction]) -> list[list[Instruction]]:
    jumps = [(re.search(r"BRA.*0x([0-9a-f]+)", text), end) for end, text in code]
    spans = [(int(jump[1], 16), end) for jump, end in jumps if jump]
    loops = [[line for line in code if top <= line[0] <= end] for top, end in spans if top < end]
    return [loop for loop in loops if any("HGMMA" in text for _, text in loop)]


def _writes_in_flight(path: list[Instruction]) -> dict[int, str]:
    running: list[set[int]] = []  # the operand registers of each group of wgmmas, oldest first
    group_is_open, found = False, {}
    for address, text in path:
        if wgmma := re.search(r"HGMMA\S* R\d+, (?:R(\d+))?", text):
            if not group_is_open:
                running.append(set())
            if wgmma[1]:
                running[-1].update(range(int(wgmma[1]), int(wgmma[1]) + 4))
            group_is_open = "gsb0" not in text
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\d)", text):
            del running[: max(len(running) - int(wait[1]) - group_is_open, 0)]
        elif any(group & _written(text) for group in running if group):
            found[address] = text
    return found


def _written(text: str) -> set[int]:
    write = re.match(r"(?:@\S+ )?(?!ST|R2UR|BAR|\S*SETP)(\S+) (?:P\w+, )?R(\d+)", text)
    if not write:
        return set()
    opcode, first = write[1], int(write[2])
    quad, pair = re.search(r"\.128|M\w?88\.4", opcode), re.search(r"\.64|WIDE|M\w?88\.2", opcode)
    return set(range(first, first + (4 if quad else 2 if pair else 1)))
