"""The host's time for an eager decoding step on an H100's path, with no GPU."""

import os
import shutil
from functools import partial

import torch
import triton

from capmoe.bench import stand_in_driver, timing
from capmoe.bench.isolation import Lost, each_alone
from capmoe.bench.layer.cases import EMPTY_LAUNCHES
from capmoe.bench.shapes import Shape
from capmoe.layers.moe import MoE

SECONDS = 300


def _empty(a, b, c, d):  # type: ignore[no-untyped-def]
    pass


def _times(shape: Shape, rounds: int) -> dict[str, timing.Timing]:
    stand_in_driver.install(90)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    layer = MoE(*shape[1:], None, backend="triton", dtype=torch.bfloat16).eval()
    x, empty = torch.zeros(shape[:2], dtype=torch.bfloat16), triton.jit(_empty)

    def four_launches() -> None:
        for _ in range(4):
            empty[(1,)](x, x, x, x)

    calls: dict[str, timing.Call] = {"capmoe": lambda: layer(x), EMPTY_LAUNCHES: four_launches}
    for call in calls.values():
        call()
    return timing.interleaved(calls, rounds, torch.device("cpu"))


def host_times(shape: Shape, rounds: int) -> dict[str, timing.Timing] | Lost:
    """In another process, since the stand-in for the driver cannot be removed."""
    if os.environ.get("TRITON_INTERPRET") or not shutil.which(stand_in_driver.COMPILER):
        return Lost("Triton's launcher needs a C compiler, and TRITON_INTERPRET unset")
    (found,) = each_alone([partial(_times, shape, rounds)], SECONDS, 1, "spawn")
    return found
