"""Operands as NumPy arrays, with an element for each thread.

The arrays are views that last as long as the kernel, so an instruction looks its operands up once.
"""

import functools
import re

import numpy as np

from tests.support.emulator.ptx import names

SPECIAL = ["%tid.x", "%laneid", *(f"%{n}ctaid.{axis}" for n in ("", "n") for axis in "xyz")]
GARBAGE = 0xFF  # in every byte: NaN in each float type, -1 in each integer


@functools.cache
def dtype_of(kind):
    """NumPy's type for a PTX type. NumPy has no bf16, so that stays as bits."""
    unusual = {"pred": "?", "bf16": "u2", "bf16x2": "u4", "f16x2": "u4", "tf32": "u4"}
    letter = {"s": "i", "f": "f"}.get(kind[0], "u")
    return np.dtype(unusual.get(kind) or f"{letter}{int(kind[1:]) // 8}")


def is_constant(operand):
    return operand[0] in "-0123456789"


class Registers:
    def __init__(self, register_bits, threads):
        self.threads, self._places, self._views = threads, {}, {}
        counts = dict.fromkeys((1, 8, 16, 32, 64), 0)
        for name, bits in (dict.fromkeys(SPECIAL, 32) | register_bits).items():
            self._places[name] = bits, counts[bits]
            counts[bits] += 1
        self._files = {
            bits: np.empty((count, threads), dtype_of("pred" if bits == 1 else f"b{bits}"))
            for bits, count in counts.items()
        }
        self.words = self._files[32]

    def reset(self, grid):
        for file in self._files.values():
            file.view("u1").fill(1 if file.dtype == bool else GARBAGE)
        self["%tid.x"][:] = np.arange(self.threads)
        self["%laneid"][:] = self["%tid.x"] % 32
        for axis, size in zip("xyz", grid, strict=True):
            self[f"%nctaid.{axis}"].fill(size)

    def __getitem__(self, name):
        """The register's bits."""
        if name not in self._places:
            raise NotImplementedError(f"unknown operand {name}")
        bits, row = self._places[name]
        return self._files[bits][row]

    def rows(self, vector):
        """Where in `words` a vector of 32-bit registers is."""
        return np.array([self._places[name][1] for name in names(vector)])

    def source(self, operand, kind):
        """A constant, or a register seen as `kind`. Of a wider register, that is the low bits."""
        if (operand, kind) not in self._views:
            dtype = dtype_of(kind)
            if operand == "global_smem":  # where shared memory starts
                values = np.zeros(self.threads, dtype)
            elif is_constant(operand):
                values = self._constant(operand, dtype)
            else:
                values = self[operand].view(dtype)[:: self[operand].itemsize // dtype.itemsize]
            self._views[operand, kind] = values
        return self._views[operand, kind]

    def target(self, operand, kind):
        """The register seen as `kind`, or as a wider integer that a value is extended to."""
        dtype = dtype_of(kind)
        if operand == "_":
            return np.empty(self.threads, dtype)
        return self[operand].view(f"{dtype.kind}{self[operand].itemsize}")

    def address(self, operand):
        """A function that gives each thread's [base + offset], in an array that it reuses."""
        name, offset = re.fullmatch(r"\[\s*([^\s+]+)\s*(?:\+\s*(\S+))?\s*\]", operand).groups()
        kind = "s64" if self._places.get(name, (32,))[0] == 64 else "s32"
        base, offset = self.source(name, kind), self.source(offset or "0", kind)
        return functools.partial(np.add, base, offset, np.empty(self.threads, np.int64))

    def _constant(self, text, dtype):
        bits = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
        values = np.full(self.threads, bits % 256**dtype.itemsize, f"u{dtype.itemsize}")
        return values != 0 if dtype.kind == "b" else values.view(dtype)
