"""What sm_90 adds: wgmma, TMA, mbarrier, and the fence between the two proxies."""

import functools
import re
from types import SimpleNamespace

import numpy as np
import triton

from .decode import names, op, widen
from .memory import SEVERAL, Fault
from .warp import fragments, group_op, to_registers

# Triton 3.6 puts no proxy fence between cp.async and wgmma.
FENCES_WGMMA = not triton.__version__.startswith("3.6")
UNIT = np.array([[62]], np.int32)  # the TMA unit, as if it were one more warp


def tensor_map(descriptor, layout):
    """Stands in for cuTensorMapEncodeTiled, with its documented limits. Outermost axis first."""
    base, shape, strides = descriptor.base.data_ptr(), descriptor.shape, descriptor.strides
    swizzle, itemsize, box = layout["swizzle"], layout["elem_size"], layout["block_size"]
    padding = descriptor.padding != "zero"
    span, strides = 16 << swizzle, [itemsize * stride for stride in strides]
    if not (
        base % 16 == 0 and len(box) == len(shape) <= 5 and not padding
        and all(0 < size <= 2**32 for size in shape) and all(0 < size <= 256 for size in box)
        and all(stride % 16 == 0 and stride < 2**40 for stride in strides[:-1])
        and box[-1] * itemsize % 16 == 0 and (not swizzle or box[-1] * itemsize <= span)
    ):  # fmt: skip
        raise Fault(f"invalid tensor map: {shape=} {strides=} {box=} {span=}")
    return SimpleNamespace(
        base=base, span=span, itemsize=itemsize, box=box, shape=shape, strides=strides
    )


def _swizzled(addresses, span):
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4


def _hold(cta, queue, rows, who):
    """An asynchronous read of 16-byte rows of shared memory, which lasts until its wait."""
    shared = cta.shared
    stamps = shared.wrote.reshape(-1, 16).take(rows, 0)
    shared.conflicts(cta, stamps, SEVERAL, "async read after write")
    if stamps.max() >= cta.fenced and (queue == "bulk" or FENCES_WGMMA):
        cta.hazard("async read after write with no fence.proxy.async")
    shared.held.reshape(-1, 16)[rows] += 1

    def finish():
        shared.held.reshape(-1, 16)[rows] -= 1
        shared.note_read(cta, rows, 16, who)

    cta.groups[queue][-1].append(finish)


@op("fence")
def fence(i):
    i.allow("proxy async shared::cta")

    def run(cta, mask):
        cta.fenced = cta.now = cta.now + 64

    return run


@op("elect")
def elect(i):
    i.joins, put = "warp", i.sink(i.args[0].split("|")[1])
    return lambda cta, mask: put(cta.R, mask, cta.tid % 32 == 0)


@op("mbarrier")
def mbarrier(i):
    i.allow("init inval arrive expect_tx try_wait parity shared shared::cta")
    verb, at = i.parts[1], next(n for n, arg in enumerate(i.args) if arg[0] == "[")
    address, number = i.address(i.args[at]), i.source(([*i.args, "1"])[at + 1], "u32")
    put = i.sink(i.args[0]) if verb == "try_wait" else None
    i.joins = "program" if put else None

    def run(cta, mask):
        for lane in [0] if put else cta.tid if mask is None else cta.tid[mask]:
            key, value = int(address(cta.R)[lane]), int(number(cta.R)[lane])
            if verb in ("init", "inval"):  # writes the word, so that reuse of it is checked
                rows = cta.shared.rows(np.array([key]), 8)
                cta.shared.store(cta, rows, 8, cta.warp[[lane]], np.full((1, 8), 0xEE, "u1"))
            if verb == "init":
                cta.mbarriers[key] = SimpleNamespace(
                    count=value, left=value, bytes=0, phase=0, copies=[]
                )
                continue
            state = cta.mbarriers[key]
            if verb == "inval":
                if cta.mbarriers.pop(key).copies:
                    cta.hazard("mbarrier.inval with a TMA load in flight")
                continue
            word = cta.shared.load(
                cta, np.array([key // 8]), 8, SEVERAL if put else cta.warp[[lane]]
            )
            if (word != 0xEE).any():
                raise Fault(
                    "an mbarrier was overwritten, or its init is not ordered before its use"
                )
            if verb == "arrive":
                state.left -= 1
                state.bytes += value * ("expect_tx" in i.parts)
            elif state.phase == value:  # not yet complete: only now do its copies land
                if state.left or state.bytes != 16 * sum(map(len, state.copies)):
                    raise Fault(
                        f"hang: an mbarrier can never complete ({state.left=}, {state.bytes=})"
                    )
                for rows in state.copies:
                    cta.shared.wrote.reshape(-1, 16)[rows] = 0
                state.left, state.bytes, state.phase, state.copies = state.count, 0, 1 - value, []
        if put:
            put(cta.R, mask, cta.tid >= 0)

    return run


@op("bulk")
def tma(i):
    if "tensor" not in i.parts:
        return group_op(i, "bulk")
    i.allow(
        "async bulk tensor 2d 3d 4d 5d global "
        "shared::cta shared::cluster bulk_group mbarrier::complete_tx::bytes"
    )
    loads = len(i.args) == 3
    handle, *coordinates = re.findall(r"[^\s\[\]{},]+", i.args[loads])
    handle, coordinates = i.source(handle, "u64"), [i.source(c, "s32") for c in coordinates[::-1]]
    address, barrier = i.address(i.args[not loads]), loads and i.address(i.args[2])

    def copy(cta, lane):
        tmap = cta.params[i.kernel.params[handle(cta.R)[lane]]]
        start, corner = int(address(cta.R)[lane]), [int(get(cta.R)[lane]) for get in coordinates]
        step = 16 // tmap.itemsize
        if start % 128 or corner[-1] % step or (min(corner) < 0 and not loads):
            raise Fault(f"a TMA copy at {corner}, to or from shared byte {start}")
        if tmap.shape[-1] % step:
            raise NotImplementedError("rows that end within 16 bytes")
        steps = [1] * (len(corner) - 1) + [step]
        axes = np.ix_(
            *(np.arange(c, c + n, s) for c, n, s in zip(corner, tmap.box, steps, strict=False))
        )
        inside = functools.reduce(
            np.logical_and, ((x >= 0) & (x < n) for x, n in zip(axes, tmap.shape, strict=False))
        ).ravel()
        places = (
            tmap.base + sum(x * stride for x, stride in zip(axes, tmap.strides, strict=False))
        ).ravel()[inside]
        rows = cta.shared.rows(_swizzled(start + 16 * np.arange(len(inside)), tmap.span), 16)
        memory = cta.find(places, 16) if len(places) else None
        if loads:
            values = np.zeros((len(rows), 16), "u1")
            if memory:
                values[inside] = memory.load(cta, memory.rows(places, 16), 16, UNIT)
            cta.shared.store(cta, rows, 16, cta.warp[[lane]], values, True)
            cta.mbarriers[int(barrier(cta.R)[lane])].copies.append(rows)
        else:
            _hold(cta, "bulk", rows, cta.warp[[lane]])
            if memory:
                values = cta.shared.data.reshape(-1, 16)[rows[inside]]
                memory.store(cta, memory.rows(places, 16), 16, UNIT, values)

    return lambda cta, mask: [copy(cta, lane) for lane in cta.tid[mask]]


@functools.lru_cache(4096)
def _layout(descriptor, lines, itemsize, transposed):
    """The 16-byte rows that hold a [lines, k] operand, by the PTX manual's canonical layouts."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (16, 128, 64, 32)[descriptor >> 62]
    assert descriptor >> 49 & 7 == 0, "base offset"
    if transposed:
        k, byte = np.ix_(np.arange(32 // itemsize), np.arange(0, lines * itemsize, 16))
        across, down = (stride, leading) if span == 16 else (leading, stride)
        offsets = byte % span + byte // span * across + k % 8 * span + k // 8 * down
    else:
        line, half = np.ix_(np.arange(lines), np.arange(2))
        offsets = line % 8 * span + line // 8 * stride + half * (leading if span == 16 else 16)
    return _swizzled(start + offsets.ravel(), span)


@op("wgmma")
def wgmma(i):
    i.joins = "program"
    if i.parts[1] != "mma_async":
        return (lambda cta, mask: None) if i.parts[1] == "fence" else group_op(i, "wgmma")
    n, kind = int(re.search(r"m64n(\d+)", i.op)[1]), i.types[1]
    assert i.types[0] == "f32" and kind in ("bf16", "f16", "tf32") and i.args[4:6] == ["1", "1"], (
        i.text
    )
    accumulators, in_registers = names(i.args[0]), i.args[1][0] == "{"
    a = [i.source(name, "b32" if in_registers else "b64") for name in names(i.args[1])]
    b, keep = i.source(i.args[2], "b64"), i.source(i.args[3], "pred")
    flip_a, flip_b = (flag == "1" for flag in (["0", "0", *i.args[6:]])[-2:])
    itemsize = 4 if kind == "tf32" else 2

    def operand(cta, descriptors, lines, transposed):
        groups = descriptors.reshape(-1, 128)
        if (groups != groups[:, :1]).any():
            raise Fault("a warpgroup's descriptors differ")
        tiles = {}
        for descriptor in set(groups[:, 0].tolist()):
            rows = cta.shared.rows(_layout(descriptor, lines, itemsize, transposed), 16)
            _hold(cta, "wgmma", rows, SEVERAL)
            tile = widen(cta.shared.data.reshape(-1, 16).take(rows, 0).view(f"u{itemsize}"), kind)
            tiles[descriptor] = tile.reshape(-1, lines).T if transposed else tile.reshape(lines, -1)
        return np.stack([tiles[descriptor] for descriptor in groups[:, 0].tolist()])

    def run(cta, mask):
        R, right = cta.R, operand(cta, b(cta.R), n, flip_b).transpose(0, 2, 1)
        if in_registers:
            left, before = (
                fragments(R, a, kind, 2).reshape(len(right), 64, -1),
                [get(R) for get in a],
            )
            cta.groups["wgmma"][-1].append(
                lambda: (
                    np.array_equal(before, [get(R) for get in a])
                    or cta.hazard("registers changed while wgmma still reads them")
                )
            )
        else:
            left = operand(cta, a[0](R), 64, flip_a)
        old = np.where(keep(R), np.array([R[name] for name in accumulators]).view("f4"), 0)
        new = old + to_registers((left @ right).reshape(-1, 16, n))
        R.update(zip(accumulators, np.ascontiguousarray(new).view("u4"), strict=False))

    return run
