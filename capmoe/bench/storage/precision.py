"""What the shared expert's type costs, and stored experts against fp32 ones in memory, on a CPU."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capmoe.bench import timing
from capmoe.bench.layer.cases import relative_error
from capmoe.bench.shapes import Shape
from capmoe.layers.moe import MoE
from capmoe.storage import ExpertFile, export
from capmoe.storage.formats.catalog import size_of

SHAPES = [Shape(tokens, 2048, 512, 256, 8) for tokens in (1, 512, 4096)]
TYPES = (("Q4_K", "Q8_0"), ("Q4_K", "Q4_K"), ("Q8_0", "Q8_0"))
BASELINE = "fp32 in memory"
# A sample of decoding is this many different steps, so that no expert stays in the CPU's cache.
DECODING_STEPS = 32


def gaussian_layer(shape: Shape) -> MoE:
    torch.manual_seed(0)
    layer = MoE(*shape[1:], None, shared_hidden=shape.d_hidden, normalize_gates=True)
    for weight in layer.requires_grad_(False).parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return layer.eval()


def _layers(shape: Shape, folder: Path) -> tuple[dict[str, MoE], dict[str, list[int]]]:
    """The same layer in each form, and the bytes of one routed expert and of the shared one."""
    layer = gaussian_layer(shape)
    layers, sizes = {BASELINE: layer}, {BASELINE: [12 * shape.d_model * shape.d_hidden] * 2}
    for routed, shared in TYPES:
        name, path = f"{routed}, shared {shared}", folder / f"{routed}-{shared}.gguf"
        export(layer, path, routed=routed, shared=shared)
        file = ExpertFile(path)
        layers[name], stored = file.layer(0), file.catalog.layers[0]
        sizes[name] = [size_of([expert])[0] for expert in (stored.routed[0], stored.shared)]
    return layers, sizes


def _steps(layer: MoE, inputs: Tensor) -> Tensor:
    return torch.stack([layer(x) for x in inputs])


def precision_cases(shapes: Sequence[Shape], rounds: int, folder: Path) -> Iterator[dict[str, Any]]:
    for _, alike in itertools.groupby(shapes, lambda shape: shape[1:]):
        group = list(alike)
        layers, sizes = _layers(group[0], folder)
        for shape in group:
            inputs = torch.randn(DECODING_STEPS if shape.decoding else 1, *shape[:2])
            calls = {name: functools.partial(_steps, each, inputs) for name, each in layers.items()}
            outputs = {name: call() for name, call in calls.items()}
            times = timing.interleaved(calls, rounds, torch.device("cpu"))
            results = {
                name: {
                    **{key: ms / len(inputs) for key, ms in time._asdict().items()},
                    "speed_up": times[BASELINE].median_ms / time.median_ms,
                    "bytes": shape.num_experts * sizes[name][0] + sizes[name][1],
                    "bytes_a_token": shape.top_k * sizes[name][0] + sizes[name][1],
                    "error": relative_error(outputs[name], outputs[BASELINE]),
                }
                for name, time in times.items()
            }
            yield {"what": "precision", "shape": shape._asdict(), "results": results}
