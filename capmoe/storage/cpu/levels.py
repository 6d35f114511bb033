"""One token times the rows of a K type, where forming each weight would be most of the work.

x is multiplied by the levels, and each run of 32 is scaled once. Levels are centred, or their sums
would cancel. x is first arranged to meet them, in one of two ways.
"""

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from capmoe.storage.cpu.blocks import RUNS, prefetched
from capmoe.storage.cpu.lanes import F32, I8, I32, Value, loop, zeros

RUN_BYTES = 160  # of arranged x, for each run
# Adding this leaves a small number, rounded, in the low bits of a float.
ROUNDER = 1.5 * 2**23


def _arrange_exactly(values: Value, centre: int, own: Value) -> None:
    """A level is masked where it stands in a 32-bit lane, so x is scaled down to match."""
    parts = [values.take(range(byte, 32, 4)) for byte in range(4)]
    for byte, part in enumerate(parts):
        (own + 32 * byte).store(part * 256.0**-byte)
    (own + 128).store(((parts[0] + parts[1]) + (parts[2] + parts[3])) * -float(centre))


def _exact_sums(levels: Value, bits: int, own: Value) -> Value:
    words, sums = levels.seen_as(I32), (own + 128).load(F32, 8)
    for byte in range(4):
        masked = (words & (2**bits - 1) << 8 * byte).floats()
        sums = masked.times_plus((own + 32 * byte).load(F32, 8), sums)
    return sums


def _arrange_rounded(values: Value, centre: int, own: Value) -> Value:
    """As signed bytes, whose unit it returns. Magnitudes order as their bits do, with NaN last."""
    largest = (values.seen_as(I32) & 2**31 - 1).total(Value.at_least).at_least(2**28)
    unit = largest.seen_as(F32) / 127.0
    rounded = (values / unit + ROUNDER).seen_as(I32).low_bytes()
    own.store(rounded)
    (own + 32).store((rounded & 0 | centre).dots_of_four(rounded))
    return unit


def _rounded_sums(levels: Value, bits: int, own: Value) -> Value:
    sums = (levels & 2**bits - 1).dots_of_four(own.load(I8, 32))
    return (sums - (own + 32).load(I32, 8)).floats()


def dot_of_levels(kind: Type, rounds: bool, *arguments: Value) -> None:
    rows, count, columns, x, out, _ = arguments
    (unpack, bits), size = RUNS[kind], GGML_QUANT_SIZES[kind][1]
    centre, num_runs = 2 ** (bits - 1), columns // 32
    arranged, totals, units = ((num_runs * each).scratch() for each in (RUN_BYTES, 4, 4))
    with loop(num_runs, 1, []) as number:
        values, own = (x + number * 128).load(F32, 32), arranged + number * RUN_BYTES
        (totals + number * 4).store(values.total())
        if rounds:
            (units + number * 4).store(_arrange_rounded(values, centre, own))
        else:
            _arrange_exactly(values, centre, own)

    with loop(count, 1, []) as row:
        sums, start = zeros(count, 8, 3), rows + row * (columns // 256 * size)
        with loop(columns // 256, 1, sums) as block:
            levels, steps, offsets = unpack(prefetched(start + block * size, size))
            if offsets is not None:
                rest = steps.times_plus(float(centre), offsets)
                sums[2] = rest.times_plus((totals + block * 32).load(F32, 8), sums[2])
            halved = steps.lanes // 8 - 1  # each half of a run has a step of its own
            if rounds:
                steps *= (
                    (units + block * 32)
                    .load(F32, 8)
                    .take(at >> halved for at in range(steps.lanes))
                )
            step_of = steps.in_memory()
            for run in range(8):
                own = arranged + block * (8 * RUN_BYTES) + RUN_BYTES * run
                found = (_rounded_sums if rounds else _exact_sums)(levels(run), bits, own)
                step = step_of(run << halved)
                if halved:
                    step = step.repeated(4).joined(step_of(2 * run + 1).repeated(4))
                sums[run % 2] = found.times_plus(step, sums[run % 2]).now()
        (out + row * 4).store((sums[0] + sums[1] + sums[2]).total())
