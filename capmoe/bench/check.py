"""`capmoe check`: whether the kernels are right on this GPU, with these versions and tiles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton

from capmoe.bench.agreement import Outcome, compare_layer, compare_routing
from capmoe.bench.shapes import Shape
from capmoe.kernels.tiles import files
from capmoe.ops.hardware import OLDEST_ARCH, is_supported_gpu
from capmoe.sweep.provenance import environment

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

    def __str__(self) -> str:
        tokens, d, h, experts, top_k = self.shape
        if self.dtype is None:
            text = f"routing   T={tokens} E={experts} k={top_k}"
        else:
            text = f"{str(self.dtype).removeprefix('torch.'):9} T={tokens} d={d} h={h}"
            text += f" E={experts} k={top_k}"
        if self.options is EVERY_ROUTER_OPTION:
            return f"{text} every option"
        return " ".join([text, *(f"{name}={value}" for name, value in self.options.items())])


# Compiling is most of the time, so the layers share their routing kernels. No tile divides these
# widths, and the first layer has enough tiles for persistent programs to loop.
DEFAULT_CASES = (
    Case(Shape(20000, 1, 1, 6, 2), None),
    Case(Shape(1000, 1, 1, 12, 3), None, EVERY_ROUTER_OPTION),
    Case(Shape(40, 1, 1, 6, 2), None),
    Case(Shape(20000, 384, 192, 6, 2), BF16),
    Case(Shape(1000, 264, 136, 6, 2), FP16, {"activation": "gelu", "bias": True}),
    Case(Shape(1000, 75, 37, 6, 2), BF16, {"activation": "geglu"}),
    Case(Shape(1000, 72, 40, 6, 2), FP32),
    Case(Shape(40, 200, 72, 6, 2), BF16),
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


def _heading(device: torch.device) -> str:
    where = environment(torch.nn.Linear(1, 1, device=device))
    hardware = where["cpu"]
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        hardware = f"{where['gpu']} (sm_{major}{minor}), CUDA {where['cuda']}"
    versions = ", ".join(
        f"{name} {where[name]}" for name in ("capmoe", "torch", "triton", "python")
    )
    tiles = f"tuned tiles from {files.user_file()}" if files.read(files.user_file()) else ""
    return "\n".join(filter(None, (hardware, versions, tiles)))


def _cases_of(shapes: Sequence[Shape]) -> Iterator[Case]:
    for shape in shapes:
        yield from (Case(shape, dtype) for dtype in (None, *DTYPES))


def _run(case: Case, device: torch.device) -> Outcome:
    try:
        if case.dtype is None:
            return compare_routing(case.shape, device, case.options)
        return compare_layer(case.shape, device, case.dtype, case.options)
    except torch.OutOfMemoryError as error:
        raise ValueError(f"{case} does not fit in this GPU's memory: give fewer tokens") from error
    except (RuntimeError, triton.TritonError) as error:
        return Outcome(torch.nan, [f"{type(error).__name__}: {error}"])


def run_check(shapes: Sequence[Shape]) -> bool:
    """Prints a line for each case and a verdict, and returns whether all agreed."""
    device, cases = find_gpu(), list(_cases_of(shapes)) or DEFAULT_CASES
    print(_heading(device), end="\n\n", flush=True)
    width, failed = max(len(str(case)) for case in cases), 0
    for case in cases:
        error, differences = _run(case, device)
        failed += bool(differences)
        line = f"{case!s:{width}}  {'DIFFERS' if differences else 'agrees'}, error {error:.1e}"
        print(line, *differences, sep="\n    ", flush=True)
    if failed:
        print(f"\nFAILED: {failed} of {len(cases)} cases differ. Use backend='torch' on this GPU.")
    else:
        print(f"\nPASSED: all {len(cases)} cases agree, and repeat their bits in a CUDA graph too.")
    return not failed
