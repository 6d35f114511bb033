"""Each thread's own arithmetic. The approximate instructions are computed exactly."""

import numba
import numpy as np

from tests.support.emulator.instructions.conversions import from_bf16, to_bf16
from tests.support.emulator.instructions.table import elementwise, instruction
from tests.support.emulator.ptx import names
from tests.support.emulator.registers import dtype_of, is_constant

INTEGER = r"[bsu](?:16|32|64)"


@numba.vectorize(["f4(f4, f4, f4)"], cache=True)
def _fma(a, b, c):
    return np.float64(a) * np.float64(b) + np.float64(c)


@numba.vectorize([f"{kind}({kind}, {kind}, b1)" for kind in ("u2", "u4", "u8")], cache=True)
def _select(a, b, condition):
    return a if condition else b


@numba.vectorize(["f4(f4)"], cache=True)
def _flush_subnormal(a):
    return a * 0 if abs(a) < 2.0**-126 else a


def _larger(a, b):
    """Skips NaN, and takes +0 to be above -0."""
    return np.where((a == 0) & (b == 0), a + b, np.fmax(a, b))


def _divide(a, b):
    """Rounds toward zero. Dividing by zero does not trap, and gives garbage."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


INTEGER_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul.lo": np.multiply, "mad.lo": lambda a, b, c: a * b + c,
    "div": _divide, "rem": np.fmod, "neg": np.negative, "abs": np.abs,
    "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
}  # fmt: skip
FLOAT_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fma": _fma,
    "neg": np.negative, "abs": np.abs, "copysign": lambda a, b: np.copysign(b, a),
    "min": lambda a, b: -_larger(-a, -b), "max": _larger,
    "min.NaN": np.minimum, "max.NaN": np.maximum,
    "ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal,
    "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a),
}  # fmt: skip
FLOAT_NAMES = "|".join(FLOAT_FUNCTIONS)
COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
# With a NaN, a float comparison is false, unless its name ends in u.
FLOAT_COMPARISONS = COMPARISONS | {
    "ne": lambda a, b: (a < b) | (a > b), "neu": np.not_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b), "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b), "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b), "nan": lambda a, b: (a != a) | (b != b),
}  # fmt: skip


def _arrays(program, operands, result_kind, *source_kinds):
    sources = zip(operands[1:], source_kinds, strict=True)
    registers = program.registers
    return registers.target(operands[0], result_kind), *(registers.source(*s) for s in sources)


@instruction(rf"({'|'.join(INTEGER_FUNCTIONS)})\.(pred|{INTEGER})")
def integer(program, operands, name, kind):
    arrays = _arrays(program, operands, *[kind] * len(operands))
    return elementwise(INTEGER_FUNCTIONS[name], *arrays)


@instruction(r"(add|min|max)\.([su]16)x2")
def integer_pairs(program, operands, name, kind):
    arrays = _arrays(program, operands, "b32", "b32", "b32")
    return elementwise(INTEGER_FUNCTIONS[name], *(a.view(dtype_of(kind)) for a in arrays))


@instruction(r"(?:mul|mad)\.wide\.([su])(16|32)")
def multiply_wide(program, operands, sign, bits):
    kind, wide = sign + bits, f"{sign}{2 * int(bits)}"
    arrays = _arrays(program, [*operands, "0"][:4], wide, kind, kind, wide)
    return elementwise(lambda a, b, c: a.astype(c.dtype) * b + c, *arrays)


@instruction(r"mul\.hi\.([su])(16|32|64)")
def multiply_high(program, operands, sign, bits):
    wide = object if bits == "64" else dtype_of(f"{sign}64")
    arrays = _arrays(program, operands, *[sign + bits] * 3)
    return elementwise(lambda a, b: a.astype(wide) * b.astype(wide) >> int(bits), *arrays)


@instruction(rf"({FLOAT_NAMES})(?:\.rn|\.approx|\.full)?(\.ftz)?\.f32")
def single_precision(program, operands, name, flushes):
    exact = FLOAT_FUNCTIONS[name]

    def flushing(*values):
        return _flush_subnormal(exact(*map(_flush_subnormal, values)))

    arrays = _arrays(program, operands, *["f32"] * len(operands))
    return elementwise(flushing if flushes else exact, *arrays)


@instruction(r"(add|sub|mul|fma|neg|abs|min|max|min\.NaN|max\.NaN)(?:\.rn)?\.(b?f16)(x2)?")
def half_precision(program, operands, name, kind, paired):
    def function(*values):
        if kind == "bf16":
            return to_bf16(FLOAT_FUNCTIONS[name](*map(from_bf16, values)))
        return FLOAT_FUNCTIONS[name](*(value.astype("f4") for value in values))

    arrays = _arrays(program, operands, *["b32" if paired else "b16"] * len(operands))
    return elementwise(function, *(array.view(dtype_of(kind)) for array in arrays))


@instruction(rf"setp\.({'|'.join(COMPARISONS)})\.({INTEGER})")
@instruction(rf"setp\.({'|'.join(FLOAT_COMPARISONS)})\.(f32|f16|bf16)")
def compare(program, operands, name, kind):
    test = (FLOAT_COMPARISONS if "f" in kind else COMPARISONS)[name]
    function = (lambda a, b: test(from_bf16(a), from_bf16(b))) if kind == "bf16" else test
    return elementwise(function, *_arrays(program, operands, "pred", kind, kind))


@instruction(rf"setp\.({'|'.join(FLOAT_COMPARISONS)})\.(b?f16)x2")
def compare_pairs(program, operands, name, kind):
    """The first predicate is for the lower halves."""
    targets, pairs = names(operands[0]), [program.registers.source(x, "b32") for x in operands[1:]]

    def run():
        a, b = (from_bf16(x.view("u2")) if kind == "bf16" else x.view("f2") for x in pairs)
        halves = FLOAT_COMPARISONS[name](a, b).reshape(-1, 2).T
        for target, half in zip(targets, halves, strict=True):
            program.registers[target][:] = half

    return run


@instruction(r"selp\.[bsuf](16|32|64)")
def select(program, operands, bits):
    return elementwise(_select, *_arrays(program, operands, *[f"b{bits}"] * 3, "pred"))


@instruction(rf"sh([lr])\.({INTEGER})")
def shift(program, operands, direction, kind):
    """NumPy, like PTX, shifts everything out when the count is too large."""
    move = np.left_shift if direction == "l" else np.right_shift
    if is_constant(operands[2]) or kind.endswith("32"):
        return elementwise(move, *_arrays(program, operands, kind, kind, kind))
    arrays = _arrays(program, operands, kind, kind, "u32")
    return elementwise(lambda a, count: move(a, np.minimum(count, 64).astype(a.dtype)), *arrays)


@instruction(r"shf\.([lr])\.(wrap|clamp)\.b32")
def funnel_shift(program, operands, direction, mode):
    def function(low, high, count):
        both = high.astype("u8") << 32 | low
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return both << count >> 32 if direction == "l" else both >> count

    return elementwise(function, *_arrays(program, operands, *["u32"] * 4))


@instruction(r"bfe\.([su])(32|64)")
def extract_bits(program, operands, sign, bits):
    start, length = int(operands[2]), int(operands[3])
    above = max(int(bits) - start - length, 0)
    arrays = _arrays(program, operands[:2], sign + bits, sign + bits)
    return elementwise(lambda a: a << above >> (above + start), *arrays)


@instruction(r"popc\.(b32|b64)")
def count_bits(program, operands, kind):
    return elementwise(np.bitwise_count, *_arrays(program, operands, "u32", kind))


@instruction(r"prmt\.b32")
def permute_bytes(program, operands):
    """Each of four nibbles picks one of the eight bytes; its top bit asks for that byte's sign."""
    shifts, starts = np.arange(0, 16, 4, dtype="u4"), 8 * np.arange(program.threads)[:, None]

    def function(a, b, selectors):
        nibbles = selectors[:, None] >> shifts
        picked = (b.astype("u8") << 32 | a).view("u1").take(starts + (nibbles & 7))
        return np.where(nibbles & 8, (picked >> 7) * 255, picked).view("u4")[:, 0]

    return elementwise(function, *_arrays(program, operands, *["u32"] * 4))
