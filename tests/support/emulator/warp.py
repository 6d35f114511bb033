"""Memory, barriers, and what a warp does together, up to sm_89."""

import numpy as np

from .decode import OPS, dtype_of, names, op, widen
from .memory import Fault

HINTS = "global shared shared::cta v2 v4 nc ca cg volatile L1::evict_last L1::evict_first"
LANE = np.arange(32)


def _reach(cta, space, addresses, mask, width):
    who = cta.warp
    if mask is not None:
        addresses, who = addresses[mask], who[mask]
    memory = cta.find(addresses, width) if space == "global" else cta.shared
    return memory, memory.rows(addresses, width), who


def _vector(i, operand):
    registers, dtype = names(operand), dtype_of(i.types[0])
    space = "global" if "global" in i.parts else "shared"
    if not any(part.startswith(space) for part in i.parts):
        raise NotImplementedError(i.text)
    return registers, dtype, len(registers) * dtype.itemsize, space


@op("ld")
def load(i):
    if "param" in i.parts:
        put, name, dtype = i.sink(i.args[0]), i.args[1][1:-1], dtype_of(i.types[0])
        return lambda cta, mask: put(
            cta.R, mask, np.frombuffer(cta.params[name], dtype, 1).repeat(len(cta.tid))
        )
    i.allow(HINTS)
    registers, dtype, width, space = _vector(i, i.args[0])
    puts, address = [i.sink(name) for name in registers], i.address(i.args[1])

    def run(cta, mask):
        memory, rows, who = _reach(cta, space, address(cta.R), mask, width)
        values = np.zeros((len(puts), len(cta.tid)), dtype)
        values[:, slice(None) if mask is None else mask] = (
            memory.load(cta, rows, width, who).view(dtype).T
        )
        for put, value in zip(puts, values, strict=False):
            put(cta.R, mask, value)

    return run


@op("st")
def store(i):
    i.allow(HINTS)
    registers, _, width, space = _vector(i, i.args[1])
    gets, address = [i.source(name, i.types[0]) for name in registers], i.address(i.args[0])

    def run(cta, mask):
        memory, rows, who = _reach(cta, space, address(cta.R), mask, width)
        values = np.stack([get(cta.R) for get in gets], 1).view("u1")
        memory.store(cta, rows, width, who, values if mask is None else values[mask])

    return run


@op("atom")
def atomic_add(i):
    """In a random order. It counts as a read, so it races with plain stores only."""
    i.allow("global gpu relaxed add")
    put, address, get = i.sink(i.args[0]), i.address(i.args[1]), i.source(i.args[2], i.types[0])

    def run(cta, mask):
        amounts = get(cta.R)
        memory, rows, who = _reach(cta, "global", address(cta.R), mask, amounts.itemsize)
        memory.load(cta, rows, amounts.itemsize, who)
        cells, old = memory.data.view(amounts.dtype), np.zeros_like(amounts)
        lanes = cta.tid if mask is None else cta.tid[mask]
        for at in cta.rng.permutation(len(rows)):
            old[lanes[at]] = cells[rows[at]]
            cells[rows[at]] += amounts[lanes[at]]
        put(cta.R, mask, old)

    return run


@op("bar", "barrier")
def barrier(i):
    i.allow("sync warp")
    if "warp" in i.parts:
        i.joins = "warp"
        return lambda cta, mask: None
    if i.args != ["0"]:
        raise NotImplementedError(i.text)
    i.joins = "program"

    def run(cta, mask):
        cta.synced = cta.now = cta.now + 64

    return run


def group_op(i, queue):
    """commit_group or wait_group. Work finishes only when it is waited for: as late as may be."""

    def run(cta, mask):
        groups = cta.groups[queue]
        if mask is not None:
            raise NotImplementedError("a group for some of the threads")
        if "commit_group" in i.parts:
            return groups.append([])
        while len(groups) - 1 > int(i.args[0], 0):
            for finish in groups.pop(0):
                finish()

    return run


@op("cp")
def copy_async(i):
    if "bulk" in i.parts:
        return OPS["bulk"](i)
    if i.parts[2].endswith("_group"):
        return group_op(i, "copy")
    i.allow("async ca cg shared global")
    target, origin, width = i.address(i.args[0]), i.address(i.args[1]), int(i.args[2], 0)
    size = i.source(i.args[3 if len(i.args) > 3 else 2], "u32")

    def run(cta, mask):
        sizes = size(cta.R)
        live = sizes > 0 if mask is None else (sizes > 0) & mask
        values = np.zeros((len(sizes), width), "u1")
        if live.any():
            assert (sizes[live] == width).all()
            memory, rows, who = _reach(cta, "global", origin(cta.R), live, width)
            values[live] = memory.load(cta, rows, width, who)
        shared, rows, who = _reach(cta, "shared", target(cta.R), mask, width)
        shared.store(cta, rows, width, who, values if mask is None else values[mask], True)
        stamps = shared.wrote.reshape(-1, width)
        cta.groups["copy"][-1].append(lambda: stamps.__setitem__(rows, cta.now + who))

    return run


def _whole_warps(i, members):
    i.joins, get = "warp", i.source(members, "s32")

    def check(R):
        if (get(R) != -1).any():
            raise NotImplementedError("a member mask for part of a warp")

    return check


@op("shfl")
def shuffle(i):
    mode, check = i.parts[2], _whole_warps(i, i.args[4])
    put, (a, b, c) = i.sink(i.args[0]), (i.source(name, "s32") for name in i.args[1:4])

    def run(cta, mask):
        check(cta.R)
        tid, step, bounds = cta.tid.view("i4"), b(cta.R) & 31, c(cta.R)
        lane, segment = tid & 31, bounds >> 8 & 31
        bound = lane & segment | bounds & 31 & ~segment
        other = {"up": lane - step, "down": lane + step, "bfly": lane ^ step}.get(mode)
        other = lane & segment | step & ~segment if other is None else other
        valid = other >= bound if mode == "up" else other <= bound
        put(cta.R, mask, a(cta.R)[np.where(valid, tid - lane + other, tid)])

    return run


@op("redux")
def reduce(i):
    i.allow("sync add min max and or xor")
    function = {"add": np.add, "min": np.minimum, "max": np.maximum}.get(i.parts[2])
    function, check = function or getattr(np, f"bitwise_{i.parts[2]}"), _whole_warps(i, i.args[2])
    put, get = i.sink(i.args[0]), i.source(i.args[1], i.types[0])

    def run(cta, mask):
        check(cta.R)
        values = get(cta.R).reshape(-1, 32)
        put(cta.R, mask, function.reduce(values, 1, values.dtype).repeat(32))

    return run


@op("ldmatrix", "stmatrix")
def matrices(i):
    """8 x 8 matrices of 16-bit values: lanes 8m to 8m + 7 give the rows of matrix m."""
    i.allow("sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
    i.joins, loads, transposed = "warp", i.parts[0] == "ldmatrix", "trans" in i.parts
    registers, address = names(i.args[not loads]), i.address(i.args[loads])
    count = len(registers)
    access = [i.sink(name) if loads else i.source(name, "b32") for name in registers]
    givers = np.arange(i.kernel.threads) % 32 < 8 * count

    def run(cta, mask):
        if mask is not None and not mask.all():
            raise Fault("a matrix load or store by some of the threads")
        shared, rows, who = _reach(cta, "shared", address(cta.R), givers, 16)
        if loads:
            tiles = shared.load(cta, rows, 16, who).view("u2").reshape(-1, count, 8, 8)
            tiles = tiles.transpose(1, 0, *((3, 2) if transposed else (2, 3)))
            for put, value in zip(access, tiles.copy().view("u4").reshape(count, -1), strict=False):
                put(cta.R, None, value)
        else:
            tiles = np.stack([get(cta.R) for get in access]).view("u2").reshape(count, -1, 8, 8)
            tiles = tiles.transpose(1, 0, *((3, 2) if transposed else (2, 3)))
            shared.store(cta, rows, 16, who, tiles.copy().view("u1").reshape(-1, 16))

    return run


def fragments(R, gets, kind, halves):
    """[warps, 8 * halves, k] from registers that each hold 8 rows, 4 lanes to a row."""
    bits = np.stack([get(R) for get in gets])
    values = widen(bits if kind == "tf32" else bits.view("u2"), kind)
    values = values.reshape(len(gets) // halves, halves, bits.shape[1] // 32, 8, -1)
    return values.transpose(2, 1, 3, 0, 4).reshape(bits.shape[1] // 32, 8 * halves, -1)


def to_registers(product):
    """[warps, 16, n] to [n / 2, threads], as accumulators are held."""
    warps, _, n = product.shape
    return (
        product.reshape(warps, 2, 8, n // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(n // 2, -1)
    )


@op("mma")
def mma(i):
    i.allow("sync aligned m16n8k16 m16n8k8 row col")
    assert i.types[0] == "f32" and i.types[1] in ("bf16", "f16", "tf32"), i.text
    i.joins, kind, puts = "warp", i.types[1], [i.sink(name) for name in names(i.args[0])]
    a, b, c = (
        [i.source(n, t) for n in names(x)]
        for x, t in zip(i.args[1:], ("b32", "b32", "f32"), strict=False)
    )

    def run(cta, mask):
        product = fragments(cta.R, a, kind, 2) @ fragments(cta.R, b, kind, 1).transpose(0, 2, 1)
        for put, value in zip(
            puts, to_registers(product) + [get(cta.R) for get in c], strict=False
        ):
            put(cta.R, mask, value)

    return run
