"""Each kernel's time beside its floor: the roofline bound from its FLOPs and its bytes."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from rich.console import Group

from capmoe.bench import timing
from capmoe.bench.cases import Contestant
from capmoe.bench.report import Case, cell, new_table
from capmoe.bench.shapes import Settings, Shape, make_layer


class Work(NamedTuple):
    flops: float
    bytes: float  # with each input read once, and each output written once


@functools.cache
def peak_rates(device: torch.device, dtype: torch.dtype) -> Work:
    """The FLOPs of a large matmul and the bytes of a large copy, each in a millisecond."""
    side, elements = (8192, 2**29) if device.type == "cuda" else (512, 2**24)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    source = torch.randn(elements, device=device, dtype=dtype)
    target = source.clone()
    calls = {"matmul": lambda: left @ right, "copy": lambda: target.copy_(source)}
    calls["matmul"]()
    times = timing.interleaved(calls, 3, device)
    return Work(2 * side**3 / times["matmul"].min_ms, 2 * source.nbytes / times["copy"].min_ms)


def work_of(shape: Shape, element_bytes: int) -> dict[str, list[Work]]:
    """The work of each launch in a dropless step, by kernel and in order."""
    tokens, d, h, experts, top_k = shape
    rows = tokens * top_k
    # This is the expected size of one projection's weights, over the experts that get a token.
    matrix = d * h * experts * (1 - (1 - top_k / experts) ** tokens)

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


def floors(names: list[str], works: dict[str, list[Work]], peak: Work) -> Iterator[float | None]:
    """Each launch's floor in ms. It is None if torch ran one of that kernel's stages instead."""
    for index, name in enumerate(names):
        if len(works.get(name, ())) == names.count(name):
            flops, size = works[name][names[:index].count(name)]
            yield max(flops / peak.flops, size / peak.bytes)
        else:
            yield None


def profile(shape: Shape, settings: Settings) -> tuple[list[tuple[str, float]], list[float | None]]:
    """The profiler slows every later launch of its process, so no timing may follow this."""
    layer, x = make_layer(shape, settings.device, settings.dtype)
    ours = Contestant.of(layer, x)
    step, peak = ours.infer if shape.decoding else ours.train, peak_rates(x.device, x.dtype)
    step()
    kernels = timing.kernel_times(step, settings.device)
    names = [name for name, _ in kernels]
    return kernels, list(floors(names, work_of(shape, x.element_size()), peak))


def table(case: Case) -> Group:
    rows = new_table("", "ms", "floor ms", "over floor")
    for (name, ms), floor in zip(case["kernels"], case["floors"], strict=True):
        rows.add_row(name[:48], f"{ms:.3f}", cell(floor, ".3f"), cell(floor and ms / floor, ".2f"))
    return Group(f"\n{Shape(**case['shape']).title}: the kernels of capmoe's {case['pass']}", rows)
