"""Loads and stores, each checked against who last read and wrote its bytes.

An access leaves a stamp: the time plus the warp's number, or 0 where there has been none. Time
moves by TICK at a barrier. Two warps that touch a byte with no barrier between, one of them
writing, are a race in whichever order they ran, so one run stands for every order of the warps.

Most of the emulator's time would go here, so numba compiles these loops. They share arguments:

    data, spans, stamps, grain    a `Memory`
    clock                         the times at BEGAN, SYNCED and NOW
    addresses, active, warps      for each thread: where, whether, and as whom
    values                        [threads, bytes]
"""

import numba
from numba import uint64

TICK = 64
# Numbers that no warp has: more than one warp, the TMA unit, and any atomic operation.
SEVERAL, TMA_UNIT, ATOMIC = 63, 62, 61
IN_FLIGHT = 2**31 - 1  # the stamp of an asynchronous copy's bytes until it is waited for
BEGAN, SYNCED, NOW = range(3)  # this program's start, its last barrier, and the present
READ, WRITTEN = range(2)


class Fault(AssertionError):
    """What a GPU would trap on, hang on, or compute wrongly."""


@numba.njit(cache=True)
def _locate(spans, addresses, active, width):
    """What to add to an address for its place in `data`, and for its place in `stamps`."""
    low, high, all_bits = 2**63 - 1, -(2**63), 0
    for thread in range(len(addresses)):
        if active[thread]:
            address = addresses[thread]
            low, high, all_bits = min(low, address), max(high, address), all_bits | address
    if all_bits & (width - 1):
        raise Fault("misaligned access")
    for span in range(len(spans)):
        if spans[span, 0] <= low and high <= spans[span, 1] - width:
            return spans[span, 2], spans[span, 3]
    raise Fault("access out of bounds")


@numba.njit(cache=True)
def _races(stamp, warp, began, synced):
    by_another_program = (stamp > 0) & (stamp < began)
    by_another_warp = (stamp % TICK != warp) | (warp == SEVERAL)
    return by_another_program | ((stamp >= synced) & by_another_warp)


@numba.njit(cache=True)
def load(data, spans, stamps, grain, clock, addresses, active, warps, values):
    """Returns the oldest and the newest stamp of the writes that it read."""
    width, began, synced, now = values.shape[1], clock[BEGAN], clock[SYNCED], clock[NOW]
    to_data, to_stamps = _locate(spans, addresses, active, width)
    oldest, newest = IN_FLIGHT, 0
    for thread in range(len(addresses)):
        if not active[thread]:
            continue
        address, warp = addresses[thread], warps[thread]
        first = (address + to_stamps) >> grain
        for piece in range(max(width >> grain, 1)):
            at = uint64(first + piece)  # unsigned, or numba checks for an index from the end
            written, read = stamps[WRITTEN, at], stamps[READ, at]
            if _races(written, warp, began, synced):
                if written == IN_FLIGHT:
                    raise Fault("read of an asynchronous copy that was not waited for")
                if written < began:
                    raise Fault("race: read after another program's write")
                raise Fault("race: read after another warp's write")
            oldest, newest = min(oldest, written), max(newest, written)
            if not 0 < read < began:  # another program's read races with any later write
                stamps[READ, at] = now + (SEVERAL if _races(read, warp, began, synced) else warp)
        for byte in range(width):
            values[thread, byte] = data[uint64(address + to_data + byte)]
    return oldest, newest


@numba.njit(cache=True)
def store(data, spans, stamps, grain, clock, addresses, active, warps, values):
    width, began, synced, now = values.shape[1], clock[BEGAN], clock[SYNCED], clock[NOW]
    to_data, to_stamps = _locate(spans, addresses, active, width)
    overlaps = False
    for thread in range(len(addresses)):
        if not active[thread]:
            continue
        address, warp, changed = addresses[thread], warps[thread], 0
        for byte in range(width):
            at = uint64(address + to_data + byte)
            changed |= data[at] ^ values[thread, byte]
            data[at] = values[thread, byte]
        first = (address + to_stamps) >> grain
        for piece in range(width >> grain):
            at = uint64(first + piece)
            written, read = stamps[WRITTEN, at], stamps[READ, at]
            if _races(read, warp, began, synced):
                if read < began:
                    raise Fault("race: write after another program's read")
                raise Fault("race: write after another warp's read")
            if written == IN_FLIGHT:
                raise Fault("write over an asynchronous copy that was not waited for")
            # Triton has several threads store one value, which is harmless.
            harmless = written % TICK == ATOMIC if warp == ATOMIC else not changed
            if not harmless and _races(written, warp, began, synced):
                if written < began:
                    raise Fault("race: write after another program's write")
                raise Fault("race: write after another warp's write")
            overlaps |= written >= now
            stamps[WRITTEN, at] = now + warp
    for thread in range(len(addresses) if overlaps else 0):
        for byte in range(width if active[thread] else 0):
            if data[addresses[thread] + to_data + byte] != values[thread, byte]:
                raise Fault("race: one store gives an address two values")


@numba.njit(cache=True)
def peek(data, spans, addresses, active, values):
    to_data, _ = _locate(spans, addresses, active, values.shape[1])
    for thread in range(len(addresses)):
        for byte in range(values.shape[1] if active[thread] else 0):
            values[thread, byte] = data[addresses[thread] + to_data + byte]


@numba.njit(cache=True)
def restamp(stamps, grain, addresses, active, width, time, warps):
    """Set one kind of stamp in shared memory, where an address is its own place."""
    for thread in range(len(addresses)):
        for piece in range(width >> grain if active[thread] else 0):
            stamps[uint64((addresses[thread] >> grain) + piece)] = min(
                time + warps[thread], IN_FLIGHT
            )
