"""Each kernel's time beside its floor: the roofline bound from its FLOPs and its bytes."""

import functools

import torch

from capmoe.bench import timing
from capmoe.bench.cases import Contestant
from capmoe.bench.report import Case, print_table
from capmoe.bench.shapes import Settings, Shape, make_layer


@functools.cache
def peak_rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The FLOPs of a large matmul and the bytes of a large copy, each in a millisecond."""
    side, elements = (8192, 2**29) if device.type == "cuda" else (512, 2**24)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    source = torch.randn(elements, device=device, dtype=dtype)
    target = source.clone()
    calls = {"matmul": lambda: left @ right, "copy": lambda: target.copy_(source)}
    calls["matmul"]()
    matmul, copy = timing.interleaved(calls, 3, device).values()
    return 2 * side**3 / matmul["min_ms"], 2 * source.nbytes / copy["min_ms"]


def floors(shape: Shape, itemsize: int, rates: tuple[float, float]) -> dict[str, list[float]]:
    """The floor in ms of each launch in a dropless step, by kernel and in order."""
    tokens, d, h, experts, top_k = shape
    flop_rate, byte_rate = rates
    rows = tokens * top_k
    # This is the expected size of one projection's weights, over the experts that get a token.
    matrix = d * h * experts * (1 - (1 - top_k / experts) ** tokens)

    def floor(products: int, elements: float) -> float:
        """`elements` counts each input as read once, and each output as written once."""
        return max(2 * rows * d * h * products / flop_rate, elements * itemsize / byte_rate)

    saved, logits = 0 if shape.decoding else 2 * rows * h, 4 * tokens * experts / byte_rate
    down, input_grad = (floor(n, n * (rows * h + matrix) + rows * d) for n in (1, 2))
    weight_grads = [floor(n, tokens * d + n * (rows * h + matrix)) for n in (1, 2)]
    return {
        "choose_kernel": [logits],
        "up_kernel": [floor(2, tokens * d + 2 * matrix + rows * h + saved)],
        "project_kernel": [down] if shape.decoding else [down, input_grad],
        "combine_kernel": [floor(0, (rows + tokens) * d)] * (1 if shape.decoding else 2),
        "hidden_grad_kernel": [floor(1, tokens * d + matrix + 5 * rows * h)],
        "weight_grad_kernel": weight_grads,
        "logit_grad_kernel": [2 * logits],
    }


def profile(case: Case, settings: Settings) -> None:
    """Add the kernels and their floors to a case, and print them.

    The profiler slows every later launch of its process, so no timing may follow this.
    """
    shape = Shape(**case["shape"])
    ours = Contestant.of(*make_layer(shape, settings.device, settings.dtype))
    bounds = floors(shape, settings.dtype.itemsize, peak_rates(settings.device, settings.dtype))
    step = ours.infer if shape.decoding else ours.train
    step()
    case["kernels"], case["floors"] = [], []
    rows: dict[str, dict[str, float | None]] = {}
    for name, times in timing.kernel_times(step, settings.device).items():
        # A kernel has no floors if torch ran one of its stages instead.
        has_floors = len(bounds.get(name, ())) == len(times)
        for launch, ms in enumerate(times):
            case["kernels"].append((name, ms))
            case["floors"].append(floor := bounds[name][launch] if has_floors else None)
            rows[f"{len(rows) + 1}. {name[:48]}"] = {"ms": ms, "floor_ms": floor}
    print_table(f"{shape.title}: the kernels of capmoe's {case['pass']}", rows)
