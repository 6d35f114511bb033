"""`capmoe check`: whether the kernels are right on this GPU, with these versions and tiles.

Each case runs in a forked process. The parent never initialises CUDA, as its forks then could not.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton

from capmoe.bench.agreement import Outcome, Trial, compare, layer_trial, routing_trial
from capmoe.bench.isolation import Failure, run_isolated
from capmoe.bench.report import describe
from capmoe.bench.shapes import SHAPES, Shape
from capmoe.core.provenance import environment
from capmoe.kernels import tiles
from capmoe.kernels.device import current_gpu
from capmoe.kernels.tiles import files
from capmoe.ops.backend import OLDEST_ARCH, is_supported_gpu

# Each worker has a CUDA context, which takes about half a gigabyte.
MAX_WORKERS = 10
BF16, FP16, FP32 = DTYPES = (torch.bfloat16, torch.float16, torch.float32)
EVERY_ROUTER_OPTION = {
    "reroute": 2,
    "score": "sigmoid",
    "gate_scale": 2.5,
    "choice_bias": True,
    "num_groups": 4,
    "top_groups": 3,
}
REPLICAS = {"pools": 3, "replicas": 1, "layout": (4, 0, 3, 5, 1, 2)}


class Case(NamedTuple):
    """A case checks the whole layer, or only routing if its dtype is None."""

    shape: Shape
    dtype: torch.dtype | None
    options: Mapping[str, object] = {}
    reruns: int = 1

    def trial(self, device: torch.device) -> Trial:
        if self.dtype is None:
            return routing_trial(self.shape, device, self.options)
        return layer_trial(self.shape, device, self.dtype, self.options)

    def __str__(self) -> str:
        what = str(self.dtype or "routing").removeprefix("torch.")
        options = [f"{name}={value}" for name, value in self.options.items()]
        return " ".join([f"{what:9}", self.shape.title, *options])


# Compiling takes most of the time, so the layers share routing kernels. No tile divides these
# widths, and the first layer has enough tiles for persistent programs to loop.
DEFAULT_CASES = (
    Case(Shape(20000, 1, 1, 6, 2), None),
    Case(Shape(1000, 1, 1, 12, 3), None, EVERY_ROUTER_OPTION),
    Case(Shape(40, 1, 1, 6, 2), None),
    Case(Shape(1000, 1, 1, 6, 2), None, {"given_choices": True}),
    Case(Shape(20000, 1, 1, 6, 2), None, {"pools": 2}),
    Case(Shape(40, 1, 1, 6, 2), None, {"pools": 2, "reroute": 1}),
    Case(Shape(20000, 384, 192, 6, 2), BF16),
    Case(Shape(1000, 264, 136, 6, 2), FP16, {"activation": "gelu", "bias": True}),
    Case(Shape(1000, 75, 37, 6, 2), BF16, {"activation": "geglu"}),
    Case(Shape(1000, 72, 40, 6, 2), FP32),
    Case(Shape(1000, 72, 40, 6, 2), FP32, REPLICAS),
    Case(Shape(40, 200, 72, 6, 2), BF16),
    Case(Shape(20000, 384, 192, 6, 2), BF16, {"autocast": True}),
    # Triton 3.6 puts no proxy fence before a wgmma. A race would show where the GPU is full.
    Case(SHAPES["fine"], BF16, reruns=20),
)


def find_gpu() -> torch.device:
    if triton.knobs.runtime.interpret:
        raise ValueError("this checks compiled kernels: unset TRITON_INTERPRET")
    if not torch.cuda.is_available():
        raise ValueError("this checks the kernels on a CUDA GPU, and torch finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    if not is_supported_gpu(device):
        raise ValueError(
            f"the kernels need an NVIDIA GPU of sm_{OLDEST_ARCH} or later, got "
            f"{torch.cuda.get_device_name(device)}, on which capmoe uses its torch backend"
        )
    return device


def _heading() -> tuple[str, bool]:
    """The hardware and the versions, and whether the portable tiles differ from those in use."""
    heading = describe(environment(torch.nn.Linear(1, 1, device=find_gpu())))
    if files.wants_portable():
        return f"{heading}\nportable tiles", False
    if files.read(files.user_file()):
        return f"{heading}\ntuned tiles from {files.user_file()}", True
    return heading, current_gpu().arch == tiles.HOPPER_ARCH or bool(files.read(files.SHIPPED_FILE))


def run_case(case: Case, portable: bool = False) -> Outcome:
    """Run one case. This changes global settings, so it needs a process of its own."""
    # The environment can turn TF32 on, whose error is ten times the tolerance for fp32.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    torch.set_float32_matmul_precision("highest")
    warnings.filterwarnings("ignore", "priority='position' is not causal")
    if portable:
        os.environ["CAPMOE_TILES"] = files.PORTABLE
        tiles.matmul_tiles.cache_clear()
    try:
        return compare(case.trial(find_gpu()), case.reruns)
    except torch.OutOfMemoryError as error:
        raise ValueError(f"{case} does not fit in this GPU's memory: give fewer tokens") from error


def _run_cases(cases: Sequence[Case], seconds: float, workers: int, portable: bool) -> list[Case]:
    """Print a line for each case, and return the cases that failed."""
    calls = [partial(run_case, case, portable) for case in cases]
    failed = []
    for case, outcome in zip(cases, run_isolated(calls, seconds, workers, "fork"), strict=True):
        if isinstance(outcome, Failure):
            verdict, details = "FAILS", [outcome.reason]
        else:
            details = outcome.differences
            verdict = f"{'DIFFERS' if details else 'agrees'}, error {outcome.worst_error:.1e}"
        failed += [case] if details else []
        print(f"{verdict:22}  {case}", *details, sep="\n    ", flush=True)
    return failed


def run_check(shapes: Sequence[Shape], seconds: float) -> bool:
    """Print a line for each case and a verdict. Return whether all cases passed."""
    (description,) = run_isolated([_heading], seconds, 1, "fork")
    if isinstance(description, Failure):
        raise ValueError(f"cannot start the GPU: {description.reason}")
    heading, has_other_tiles = description
    cases = [Case(shape, dtype) for shape in shapes for dtype in (None, *DTYPES)] or DEFAULT_CASES
    print(heading, end="\n\n", flush=True)
    # A user's shapes may each need all of the GPU's memory.
    workers = 1 if shapes else min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    if not (failed := _run_cases(cases, seconds, workers, portable=False)):
        print(f"\nPASSED: all {len(cases)} cases agree, and repeat their bits in a CUDA graph too.")
        return True

    remedy = "Use backend='torch' on this GPU."
    if has_other_tiles and all(case.dtype is not None for case in failed):  # routing has no tiles
        print("\nWith the portable tiles:", flush=True)
        layers = [case for case in cases if case.dtype is not None]
        if not _run_cases(layers, seconds, workers, portable=True):
            remedy = f"The portable tiles pass: set CAPMOE_TILES={files.PORTABLE} on this GPU."
    print(f"\nFAILED: {len(failed)} of {len(cases)} cases. {remedy}")
    return False
