"""Bytes, and who last read and wrote each. A stamp is time * 64 + warp; 0 is 'nobody'.

Time moves at barriers and fences. Two warps that touch a byte with no barrier between, one of
them writing, are a hazard in whichever order they ran, so one run stands for all warp orders.
"""

import ctypes

import numpy as np

SEVERAL, IN_FLIGHT = 63, 2**31 - 1
POISON = 0xFF  # NaN in every float type, -1 in every integer


class Fault(AssertionError):
    """What a GPU would trap on, hang on, or corrupt memory with."""


class Memory:
    def __init__(self, size, base=None):
        self.shared, self.base, self.size = base is None, base or 0, size
        padded = size + -size % 16
        if self.shared:
            self.data = np.full(padded, POISON, np.uint8)
        else:  # the tensor's own storage; the padding is never indexed
            self.data = np.ctypeslib.as_array((ctypes.c_uint8 * padded).from_address(base))
        self.wrote, self.read = np.zeros((2, padded), np.int32)
        self.held = np.zeros(padded if self.shared else 0, np.int8)  # async reads in flight

    def rows(self, addresses, width):
        offsets = addresses.astype(np.int64) - self.base
        if offsets.min() < 0 or offsets.max() + width > self.size:
            raise Fault(f"bytes {offsets.min()}..{offsets.max() + width} of {self.size}")
        if (addresses & (width - 1)).any():
            raise Fault(f"misaligned {width}-byte access")
        return offsets // width

    def conflicts(self, cta, stamps, who, kind):
        """Report the stamps that are not ordered before now, and return a mask of them."""
        top = stamps.max()
        if top == 0 or (self.shared and top < cta.synced):
            return None
        space = "shared" if self.shared else "global"
        inside = (stamps >= cta.synced) & ((stamps & 63 != who) | (who == SEVERAL))
        across = (stamps > 0) & (stamps < cta.began)
        if across.any():
            cta.hazard(f"{space} {kind} between programs")
        if inside.any():
            cta.hazard(
                f"{space} {kind} " + ("of an async copy" if top == IN_FLIGHT else "between warps")
            )
        return inside | across

    def note_read(self, cta, rows, width, who):
        table = self.read.reshape(-1, width)
        old = table.take(rows, 0)
        new = np.where((old >= cta.synced) & (old & 63 != who), SEVERAL, who) + cta.now
        new = np.where((old > 0) & (old < cta.began), old, new)  # another program's read stays
        table[rows] = new
        lost = (table.take(rows, 0) != new).any(1)  # two warps in this very instruction
        if lost.any():
            table[rows[lost]] = cta.now + SEVERAL

    def load(self, cta, rows, width, who):
        """[len(rows), width] bytes. A racing read gets poison, so it shows in the results too."""
        values = self.data.reshape(-1, width).take(rows, 0)
        racy = self.conflicts(
            cta, self.wrote.reshape(-1, width).take(rows, 0), who, "read after write"
        )
        if racy is not None:
            values[racy] = POISON
        self.note_read(cta, rows, width, who)
        return values

    def store(self, cta, rows, width, who, values, in_flight=False):
        data, wrote = self.data.reshape(-1, width), self.wrote.reshape(-1, width)
        self.conflicts(cta, self.read.reshape(-1, width).take(rows, 0), who, "write after read")
        if self.shared and self.held.reshape(-1, width).take(rows, 0).any():
            cta.hazard("shared write while wgmma or a TMA store still reads it")
        stamps = wrote.take(rows, 0)
        if stamps.any():  # Triton has several threads store one value, which is harmless
            changed = (data.take(rows, 0) != values) | (stamps == IN_FLIGHT)
            self.conflicts(cta, stamps * changed, who, "write after write")
        data[rows] = values
        if (data.take(rows, 0) != values).any():
            cta.hazard("threads store different values to one address")
        wrote[rows] = IN_FLIGHT if in_flight else cta.now + who
