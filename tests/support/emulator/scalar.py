"""Each thread's arithmetic. The approximate functions are computed exactly."""

import numpy as np

from .decode import dtype_of, names, narrow, op, widen


def _divide(a, b):
    return np.where(b == 0, ~(a * 0), (a - np.fmod(a, b)) // b)


def _flush(x):
    return np.where(abs(x) < 2.0**-126, x * 0, x)


def _larger(a, b):  # skips NaN, and +0 is above -0
    return np.where((a == 0) & (b == 0), a + b, np.fmax(a, b))


INTEGER = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": lambda a: np.bitwise_count(a).astype("u4"),
}
FLOAT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda a, b: -_larger(-a, -b),
    "max": _larger,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "fma": lambda a, b, c: (a.astype("f8") * b + c).astype(a.dtype),
    "copysign": lambda a, b: np.copysign(b, a),
}


@op(*INTEGER, *FLOAT, "mad")
def arithmetic(i):
    name, kind, count = i.parts[0], i.types[0], len(i.args) - 1
    if "f" in kind:
        i.allow("rn ftz approx full")
        exact = function = FLOAT[name]
        if kind in ("f16", "bf16"):

            def function(*xs):
                return narrow(exact(*(widen(x, kind) for x in xs)), kind)
        elif kind.endswith("x2"):
            half = kind[:-2]

            def function(*xs):
                return narrow(exact(*(widen(x.view("u2"), half) for x in xs)), half).view("u4")
        elif "ftz" in i.parts:

            def function(*xs):
                return _flush(exact(*map(_flush, xs)))

        return i.computes(function, *[kind] * count)
    i.allow("lo hi wide")
    if kind.endswith("x2"):
        half = dtype_of(kind[:-2])
        return i.computes(
            lambda *xs: INTEGER[name](*(x.view(half) for x in xs)).view("u4"), *["u32"] * count
        )
    if name not in ("mul", "mad"):
        return i.computes(INTEGER[name], *[kind] * count)
    bits, mode, dtype = int(kind[1:]), i.parts[1], dtype_of(kind)
    double = object if bits == 64 else dtype_of(f"{kind[0]}{2 * bits}")
    product = {
        "lo": np.multiply,
        "wide": lambda a, b: a.astype(double) * b,
        "hi": lambda a, b: (a.astype(double) * b.astype(double) >> bits).astype(dtype),
    }[mode]
    if name == "mul":
        return i.computes(product, kind, kind)
    addend = f"{kind[0]}{2 * bits}" if mode == "wide" else kind
    return i.computes(lambda a, b, c: product(a, b) + c, kind, kind, addend)


@op("shl", "shr")
def shift(i):  # NumPy, like PTX, shifts everything out when the count is too large
    move = np.left_shift if i.parts[0] == "shl" else np.right_shift
    return i.computes(lambda a, n: move(a, np.minimum(n, 64).astype(a.dtype)), i.types[0], "u32")


@op("shf")
def funnel(i):
    def function(low, high, n):
        both = high.astype("u8") << 32 | low
        n = n & 31 if "wrap" in i.parts else np.minimum(n, 32)
        return (both << n >> 32 if "l" in i.parts else both >> n).astype("u4")

    return i.computes(function, "u32", "u32", "u32")


@op("bfe")
def extract(i):
    bits, at, length = int(i.types[0][1:]), int(i.args[2]), int(i.args[3])
    length = min(length, bits - at)
    return i.computes(
        lambda a, *_: a << bits - at - length >> bits - length, i.types[0], "u32", "u32"
    )


@op("prmt")
def permute(i):
    i.allow("")

    def function(a, b, selectors):
        nibbles = selectors[:, None] >> np.arange(0, 16, 4, dtype="u4")
        picked = np.take_along_axis(np.stack([a, b], 1).view("u1"), nibbles & 7, 1)
        return np.where(nibbles & 8, (picked >> 7) * 255, picked).view("u4")[:, 0]

    return i.computes(function, "u32", "u32", "u32")


@op("selp")
def select(i):
    return i.computes(lambda a, b, p: np.where(p, a, b), i.types[0], i.types[0], "pred")


@op("setp")
def compare(i):
    test, kind = i.parts[1], i.types[0]
    i.allow(test)
    tests = {
        "eq": np.equal,
        "ne": lambda a, b: (a < b) | (a > b),
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "num": lambda a, b: (a == a) & (b == b),
    }
    opposite = {
        "equ": "ne",
        "neu": "eq",
        "ltu": "ge",
        "leu": "gt",
        "gtu": "le",
        "geu": "lt",
        "nan": "num",
    }
    function = tests.get(test) or (lambda a, b: ~tests[opposite[test]](a, b))
    if kind == "bf16":
        return i.computes(lambda a, b: function(widen(a, kind), widen(b, kind)), kind, kind)
    return i.computes(function, kind, kind)


@op("mov", "cvta")
def move(i):
    kind, targets, sources = i.types[0], names(i.args[0]), names(i.args[1])
    if sources[0] in i.kernel.params:  # a tensor map's "address" is its parameter's number
        i.args[1] = str(i.kernel.params.index(sources[0]))
    if len(targets) == len(sources) == 1:
        return i.computes(lambda a: a, kind)
    gets = [i.source(name, f"b{int(kind[1:]) // len(sources)}") for name in sources]
    puts, piece = [i.sink(name) for name in targets], f"u{int(kind[1:]) // len(targets) // 8}"

    def run(cta, mask):
        pieces = np.stack([get(cta.R) for get in gets], 1).view(piece).T.copy()
        for put, value in zip(puts, pieces, strict=False):
            put(cta.R, mask, value)

    return run


@op("cvt")
def convert(i):
    i.allow("rn rna rzi rni rmi rpi ftz")
    to, origin = i.types
    if to.endswith("x2"):

        def pack(a, b):
            return narrow(a, to[:-2]).astype("u4") << 16 | narrow(b, to[:-2])

        return i.computes(pack, origin, origin)
    whole = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}.get(i.parts[1])

    def function(a):
        a = widen(a, origin) if origin == "bf16" else a
        if to == "tf32":
            return a.view("u4") + 0x1000 & 0xFFFFE000
        if whole and "f" not in to:
            limits = np.iinfo(dtype_of(to))
            a = np.nan_to_num(whole(a).astype("f8")).clip(limits.min, limits.max)
        elif whole:
            a = whole(a)
        return narrow(a, to) if to in ("bf16", "f16") else a.astype(dtype_of(to))

    return i.computes(function, origin)
