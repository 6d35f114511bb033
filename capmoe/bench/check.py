"""`capmoe check`: whether the kernels are right on this GPU, with these versions and tiles.

Each case runs in a forked process. This one never starts CUDA, which a fork could not use.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

from capmoe.bench.agreement import Outcome, Trial, compare, layer_trial, routing_trial
from capmoe.bench.isolation import Lost, each_alone
from capmoe.bench.shapes import SHAPES, Shape
from capmoe.core.provenance import environment
from capmoe.kernels import tiles
from capmoe.kernels.device import current_gpu
from capmoe.kernels.tiles import files
from capmoe.ops.backend import OLDEST_ARCH, is_supported_gpu

# Each has a CUDA context of its own, of about half a gigabyte.
MOST_AT_ONCE = 10
BF16, FP16, FP32 = DTYPES = (torch.bfloat16, torch.float16, torch.float32)
EVERY_ROUTER_OPTION = {
    "reroute": 2,
    "score": "sigmoid",
    "gate_scale": 2.5,
    "choice_bias": True,
    "num_groups": 4,
    "top_groups": 3,
}


class Case(NamedTuple):
    """Routing alone if it has no dtype, and else the whole layer."""

    shape: Shape
    dtype: torch.dtype | None
    options: Mapping[str, Any] = {}
    reruns: int = 1

    def trial(self, device: torch.device) -> Trial:
        if self.dtype is None:
            return routing_trial(self.shape, device, self.options)
        return layer_trial(self.shape, device, self.dtype, self.options)

    def __str__(self) -> str:
        tokens, d, h, experts, top_k = self.shape
        if self.dtype is None:
            text = f"routing   T={tokens} E={experts} k={top_k}"
        else:
            text = f"{str(self.dtype).removeprefix('torch.'):9} T={tokens} d={d} h={h}"
            text += f" E={experts} k={top_k}"
        if self.reruns > 1:
            text += f" {self.reruns} times"
        if self.options is EVERY_ROUTER_OPTION:
            return f"{text} every option"
        return " ".join([text, *(f"{name}={value}" for name, value in self.options.items())])


# Compiling is most of the time, so the layers share their routing kernels. No tile divides these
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
    device = find_gpu()
    where = environment(torch.nn.Linear(1, 1, device=device))
    hardware = where["cpu"]
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        hardware = f"{where['gpu']} (sm_{major}{minor}), CUDA {where['cuda']}"
    versions = ", ".join(
        f"{name} {where[name]}" for name in ("capmoe", "torch", "triton", "python")
    )
    lines, has_others = [hardware, versions], current_gpu().arch == tiles.HOPPER_ARCH
    if files.wants_portable():
        return "\n".join([*lines, "portable tiles"]), False
    if files.read(files.user_file()):
        return "\n".join([*lines, f"tuned tiles from {files.user_file()}"]), True
    return "\n".join(lines), has_others or bool(files.read(files.SHIPPED_FILE))


def _cases_of(shapes: Sequence[Shape]) -> Iterator[Case]:
    for shape in shapes:
        yield from (Case(shape, dtype) for dtype in (None, *DTYPES))


def run_case(case: Case, portable: bool = False) -> Outcome:
    """This changes the settings of its process."""
    # The environment can turn TF32 on, whose error is ten times the tolerance for fp32.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    torch.set_float32_matmul_precision("highest")
    if portable:
        os.environ["CAPMOE_TILES"] = files.PORTABLE
        tiles.matmul_tiles.cache_clear()
    try:
        return compare(case.trial(find_gpu()), case.reruns)
    except torch.OutOfMemoryError as error:
        raise ValueError(f"{case} does not fit in this GPU's memory: give fewer tokens") from error


def _failures(cases: Sequence[Case], seconds: float, at_once: int, portable: bool) -> list[Case]:
    """Prints a line for each case."""
    calls = [partial(run_case, case, portable) for case in cases]
    width, failed = max(len(str(case)) for case in cases), []
    for case, found in zip(cases, each_alone(calls, seconds, at_once, "fork"), strict=True):
        if isinstance(found, Lost):
            verdict, details = "FAILS", [found.reason]
        else:
            details = found.differences
            verdict = f"{'DIFFERS' if details else 'agrees'}, error {found.worst_error:.1e}"
        failed += [case] if details else []
        print(f"{case!s:{width}}  {verdict}", *details, sep="\n    ", flush=True)
    return failed


def run_check(shapes: Sequence[Shape], seconds: float) -> bool:
    """Prints a line for each case and a verdict, and returns whether all agreed."""
    (found,) = each_alone([_heading], seconds, 1, "fork")
    if isinstance(found, Lost):
        raise ValueError(f"cannot start the GPU: {found.reason}")
    (heading, has_other_tiles), cases = found, list(_cases_of(shapes)) or DEFAULT_CASES
    print(heading, end="\n\n", flush=True)
    # A user's shapes may each need all of the GPU's memory.
    at_once = 1 if shapes else min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)
    if not (failed := _failures(cases, seconds, at_once, portable=False)):
        print(f"\nPASSED: all {len(cases)} cases agree, and repeat their bits in a CUDA graph too.")
        return True

    remedy = "Use backend='torch' on this GPU."
    if has_other_tiles and all(case.dtype is not None for case in failed):  # routing has no tiles
        print("\nWith the portable tiles:", flush=True)
        layers = [case for case in cases if case.dtype is not None]
        if not _failures(layers, seconds, at_once, portable=True):
            remedy = f"The portable tiles pass: set CAPMOE_TILES={files.PORTABLE} on this GPU."
    print(f"\nFAILED: {len(failed)} of {len(cases)} cases. {remedy}")
    return False
