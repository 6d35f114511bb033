"""An instruction's operands, as functions of the registers. Registers hold unsigned bits."""

import re

import numpy as np

OPS = {}
_TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|b?f16(x2)?|tf32|[su]16x2")


def op(*names):
    return lambda build: OPS.update(dict.fromkeys(names, build)) or build


def dtype_of(kind):
    if kind == "pred":
        return np.dtype(bool)
    if kind in ("bf16", "bf16x2", "f16x2", "tf32"):
        return np.dtype("u2" if kind == "bf16" else "u4")
    return np.dtype({"s": "i", "f": "f"}.get(kind[0], "u") + str(int(kind[1:]) // 8))


def widen(bits, kind):
    """float32 from the bits of a narrower float."""
    if kind == "bf16":
        return (bits.astype("u4") << 16).view("f4")
    return (bits & 0xFFFFE000).view("f4") if kind == "tf32" else bits.view("f2").astype("f4")


def narrow(values, kind):
    """Round to nearest even."""
    if kind == "f16":
        return values.astype("f2").view("u2")
    bits = values.astype("f4").view("u4")
    return np.where(values != values, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")


def names(operand):
    return re.findall(r"[^\s{},]+", operand)


class Instruction:
    run = target = joins = None

    def __init__(self, kernel, opcode, rest, guard, negated, where):
        self.kernel, self.op, self.guard, self.negated = kernel, opcode, guard, negated
        self.where, self.text, self.parts = where, f"{opcode} {rest}", opcode.split(".")
        self.args = re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+", rest)
        self.types = [part for part in self.parts[1:] if _TYPE.fullmatch(part)]

    def allow(self, words):
        """Refuse a modifier that is not modelled, rather than ignore it."""
        if set(self.parts[1:]) - set(self.types) - set(words.split()):
            raise NotImplementedError(self.text)

    def source(self, operand, kind):
        dtype = dtype_of(kind)
        if operand[0] in "-0123456789":
            bits = (
                int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
            )
            value = np.full(
                self.kernel.threads, bits % 2 ** (8 * dtype.itemsize), f"u{dtype.itemsize}"
            )
            value = value != 0 if kind == "pred" else value.view(dtype)
            return lambda R: value
        if not (
            operand in self.kernel.widths
            or operand.rstrip("0123456789") in self.kernel.widths
            or re.fullmatch(r"global_smem|%tid\.x|%laneid|%n?ctaid\.[xyz]", operand)
        ):
            raise NotImplementedError(f"{operand} in {self.text}")
        if kind == "pred" or self.kernel.width(operand) == 8 * dtype.itemsize:
            return lambda R: R[operand].view(dtype)
        return lambda R: R[operand].astype(f"u{dtype.itemsize}").view(dtype)

    def address(self, operand):
        base, offset = re.fullmatch(r"\[\s*([^\s+]+)\s*(?:\+\s*(\S+))?\s*\]", operand).groups()
        bits, offset = self.kernel.width(base), int(offset or "0", 0)
        get, offset = self.source(base, f"u{bits}"), offset % 2**bits
        return lambda R: get(R) + offset

    def sink(self, name):
        if name == "_":
            return lambda R, mask, value: None
        width = self.kernel.width(name)
        dtype = np.dtype(bool if width == 1 else f"u{width // 8}")

        def put(R, mask, value):  # a narrower value is extended as its own type says
            value = value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)
            R[name] = value if mask is None else np.where(mask, value, R[name])

        return put

    def computes(self, function, *kinds):
        put = self.sink(self.args[0])
        gets = [self.source(*pair) for pair in zip(self.args[1:], kinds, strict=True)]
        return lambda cta, mask: put(cta.R, mask, function(*[get(cta.R) for get in gets]))
