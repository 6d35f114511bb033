"""Every tile that ships or that tuning can choose, at widths that it does not divide.

The interpreter takes each remainder in turn. A GPU or the emulator compiles a kernel for each
width, and so takes one, drawn with a seed.
"""

import random

import pytest
import torch
import torch.nn.functional as F
import triton

from capmoe.bench.dry_run import SHARED_BYTES
from capmoe.bench.shapes import Shape
from capmoe.bench.stages import Stages
from capmoe.bench.tune import candidates
from capmoe.kernels.device import current_gpu
from capmoe.kernels.tiles import default_tiles
from capmoe.kernels.tiles.matmul import Problem
from tests.support.compare import TOLERANCE, assert_near

BF16, F32 = torch.bfloat16, torch.float32
ALIGNED = 8  # the columns in 16 bytes, which TMA needs


def choices():
    """{(dtype, stage, tile): the architectures that can choose it}, and which are defaults.

    Tuning on a GPU is in 16 bits.
    """
    found, defaults = {}, set()
    for arch in SHARED_BYTES:
        for dtype, rows in ((BF16, 1024), (BF16, 64), (BF16, 16), (F32, 1024)):
            problem = Problem(arch, dtype.itemsize, 4096, 4096, 8, "swiglu", False, rows)
            for stage, default in default_tiles(problem)._asdict().items():
                defaults.add((dtype, stage, default))
                for tile in candidates(problem, stage) if dtype == BF16 else [default]:
                    found.setdefault((dtype, stage, tile), set()).add(arch)
    return found, defaults


ARCHS, DEFAULTS = choices()


def describe(dtype, stage, tile):
    fields = ",".join(str(int(field)) for field in tile)
    return f"{stage}-{str(dtype).removeprefix('torch.')}-{fields}"


def widths(stage, tile):
    """(d, h) that end at each piece of the tile's columns, and inside its first and its last."""
    columns = tile.n // 2 if stage == "up" else tile.n
    other = tile.m if stage in ("up_grad", "down_grad") else tile.k
    piece = columns // tile.pieces
    ends = [*range(piece, columns + 1, piece), ALIGNED, columns - ALIGNED - 1]
    for turn, end in enumerate(ends):
        across, along = columns + end, other + (other // 2, other, ALIGNED)[turn % 3]
        yield {
            "up": (along, across),
            "down": (across, along),
            "hidden_grad": (along, across),
            "input_grad": (across, along // 2),
            "up_grad": (across, along // 2),
            "down_grad": (along, across),
        }[stage]


def expected_results(stages, stage):
    used, top_k = int(stages.plan.offsets[-1]), stages.shape.top_k
    assignments = stages.plan.assignment_of_row[:used].long()
    member = torch.eye(stages.shape.num_experts).repeat_interleave(stages.plan.offsets.diff(), 0)
    up, down = (weight.float() for weight in stages.weights[:2])
    x, gates = stages.x[assignments // top_k].float(), stages.gates.flatten()[assignments, None]
    hidden, pre = stages.hidden[:used].float(), stages.pre[:used].float().requires_grad_()

    def swiglu(pre):
        gate, value = pre.chunk(2, 1)
        return F.silu(gate) * value

    def by_own_expert(rows, matrices):
        return (member.T[:, :, None] * (rows @ matrices)).sum(0)

    def outer_sums(left, right):
        return (member.T[:, None, :] * left.T) @ right

    if stage == "hidden_grad":
        product, activations = by_own_expert(x, down), swiglu(pre)
        (d_pre,) = torch.autograd.grad(activations, pre, product * gates)
        return [d_pre, activations * gates, (product * activations).sum(1)]
    if stage == "up":
        return [swiglu(product := by_own_expert(x, up.mT)), product]
    return {
        "down": lambda: [by_own_expert(hidden, down.mT)],
        "input_grad": lambda: [by_own_expert(pre, up)],
        "up_grad": lambda: [outer_sums(pre, x)],
        "down_grad": lambda: [outer_sums(x, hidden)],
    }[stage]()


def cases():
    """Tiles that differ only in what the interpreter ignores are one case there."""
    seen = set()
    for key in sorted(ARCHS, key=lambda key: key not in DEFAULTS):
        dtype, stage, tile = key
        form = (stage, tile._replace(warps=0, stages=0, persistent=min(tile.persistent, 1)))
        if triton.knobs.runtime.interpret and form in seen:
            continue
        seen.add(form)
        quick = key in DEFAULTS and dtype == BF16 and tile.pieces > 1
        yield pytest.param(*key, id=describe(*key), marks=() if quick else pytest.mark.exhaustive)


@pytest.mark.parametrize(("dtype", "stage", "tile"), list(cases()))
def test_a_tile_is_right_at_each_remainder(kernels, dtype, stage, tile):
    sizes = list(widths(stage, tile))
    if not triton.knobs.runtime.interpret:
        if (
            max(arch for arch in SHARED_BYTES if arch <= current_gpu().arch)
            not in ARCHS[dtype, stage, tile]
        ):
            pytest.skip("this tile is for another architecture")
        sizes = [random.Random(describe(dtype, stage, tile)).choice(sizes)]
    for d, h in sizes:
        with torch.device(kernels.device):
            stages = Stages(Shape(90, d, h, 3, 1), torch.device(kernels.device), dtype, True)
            stages = stages.uneven()
            results = stages.results(stage, tile)
            assert_near(results, expected_results(stages, stage), TOLERANCE[dtype])
            if stage in ("up_grad", "down_grad") and dtype == BF16:  # as under autocast
                stages.grad_dtype = F32
                assert_near(stages.results(stage, tile), expected_results(stages, stage), 1e-5)
