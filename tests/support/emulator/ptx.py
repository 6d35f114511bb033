"""PTX text to a list of instructions."""

import re
from dataclasses import dataclass
from typing import NamedTuple

_STATEMENT = re.compile(
    r"\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*"
    r"|(?P<label>[$\w]+):(?!:)"
    r"|(?:@(?P<negated>!?)(?P<guard>%?\w+)\s+)?(?P<opcode>[.a-z][\w.:]*)\s*(?P<operands>[^;]*);"
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")


@dataclass
class Instruction:
    opcode: str
    operands: list[str]
    guard: str | None  # the predicate register that says which threads run it
    negated: bool
    source_line: str
    target: int | None = None  # where a branch goes

    def __str__(self):
        return f"{self.source_line}: {self.opcode} {', '.join(self.operands)}"[:200]


class Entry(NamedTuple):
    params: list[str]
    register_bits: dict[str, int]
    code: list[Instruction]


def names(operand):
    """What a vector such as {%r1, %r2}, an address or a pair such as %r1|%p1 is made of."""
    return re.findall(r"[^\s{}\[\],|]+", operand)


def parse(ptx):
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(?:[^"]*/)?([^"]*)"', ptx))
    ptx = re.sub(r"//.*", "", ptx)
    header = ptx.index(".entry")
    start = ptx.index("\n{", header)
    entry = Entry(re.findall(r"\w+_param_\d+", ptx[header:start]), {}, [])
    labels, source_line = {}, "?"
    for found in _STATEMENT.finditer(ptx, start, ptx.index("$L__func_end", start)):
        file, line, label, negated, guard, opcode, operands = found.groups()
        if file:
            source_line = f"{files.get(file)}:{line}"
        elif label:
            labels.setdefault(label, []).append(len(entry.code))
        elif opcode == ".reg":
            _declare(entry.register_bits, *operands.split(None, 1))
        elif opcode != ".pragma":
            operands = _OPERAND.findall(operands)
            entry.code.append(Instruction(opcode, operands, guard, bool(negated), source_line))
    for at, instruction in enumerate(entry.code):
        if instruction.opcode in ("bra", "bra.uni"):
            # Inline assembly repeats its labels, each in a small scope of its own.
            places = labels[instruction.operands[0]]
            instruction.target = min(places, key=lambda place: abs(place - at))
        elif instruction.opcode == "ret":
            instruction.target = len(entry.code)
    return entry


def _declare(register_bits, kind, declared):
    bits = 1 if kind == ".pred" else int(kind[2:])
    for name, count in re.findall(r"(%?\w+)(?:<(\d+)>)?", declared):
        for register in [f"{name}{n}" for n in range(int(count))] if count else [name]:
            if register_bits.setdefault(register, bits) != bits:
                raise NotImplementedError(f"two registers of different widths named {register}")
