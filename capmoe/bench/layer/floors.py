"""Each kernel's time beside its floor: the least that its arithmetic or its bytes could take."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from capmoe.bench import timing
from capmoe.bench.layer.cases import Contestant, Row, Settings
from capmoe.bench.shapes import Shape, make_layer


class Work(NamedTuple):
    flops: float
    bytes: float  # with each input read once, and each output written once


@functools.cache
def ceilings(device: torch.device, dtype: torch.dtype) -> Work:
    """What the device does in a millisecond, in a large matmul and in a large copy."""
    side, elements = (8192, 2**29) if device.type == "cuda" else (512, 2**24)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    source = torch.randn(elements, device=device, dtype=dtype)
    target = source.clone()
    calls = {"matmul": lambda: left @ right, "copy": lambda: target.copy_(source)}
    calls["matmul"]()
    times = timing.interleaved(calls, 3, device)
    return Work(2 * side**3 / times["matmul"].min_ms, 2 * source.nbytes / times["copy"].min_ms)


def work_of(shape: Shape, element_bytes: int) -> dict[str, list[Work]]:
    """For each kernel, its launches in a dropless step, in order."""
    tokens, d, h, experts, top_k = shape
    rows = tokens * top_k
    matrix = d * h * experts * (1 - (1 - top_k / experts) ** tokens)  # of the experts in use

    def work(products: int, elements: float) -> Work:
        return Work(2 * rows * d * h * products, elements * element_bytes)

    saved, logits = 0 if shape.decoding else 2 * rows * h, 4 * tokens * experts
    down, input_grad = (work(n, n * (rows * h + matrix) + rows * d) for n in (1, 2))
    weight_grads = [work(n, tokens * d + n * (rows * h + matrix)) for n in (1, 2)]
    return {
        "choose_kernel": [Work(0, logits)],
        "up_kernel": [work(2, tokens * d + 2 * matrix + rows * h + saved)],
        "project_kernel": [down] if shape.decoding else [down, input_grad],
        "combine_kernel": [work(0, (rows + tokens) * d)] * (1 if shape.decoding else 2),
        "hidden_grad_kernel": [work(1, tokens * d + matrix + 5 * rows * h)],
        "weight_grad_kernel": weight_grads,
        "logit_grad_kernel": [Work(0, 2 * logits)],
    }


def floors(names: list[str], works: dict[str, list[Work]], ceiling: Work) -> Iterator[float | None]:
    """In milliseconds. None for a kernel that gave one of its stages to torch."""
    for at, name in enumerate(names):
        if len(works.get(name, ())) == names.count(name):
            flops, size = works[name][names[:at].count(name)]
            yield max(flops / ceiling.flops, size / ceiling.bytes)
        else:
            yield None


def profile(shape: Shape, settings: Settings) -> Row:
    """The profiler slows every later launch of its process, so no timing may follow this."""
    layer, x = make_layer(shape, settings.device, settings.dtype)
    ours = Contestant(layer, x, list(layer.parameters()), torch.randn_like(x))
    step, ceiling = ours.infer if shape.decoding else ours.train, ceilings(x.device, x.dtype)
    step()
    kernels = timing.kernel_times(step, settings.device)
    works = work_of(shape, x.element_size())
    return {"kernels": kernels, "floors": list(floors([n for n, _ in kernels], works, ceiling))}
