"""One quantized layer on a CPU, beside ggml where that is installed."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capmoe.bench import timing
from capmoe.bench.layer.cases import relative_error
from capmoe.bench.shapes import Shape
from capmoe.bench.storage import ggml
from capmoe.bench.storage.precision import DECODING_STEPS, gaussian_layer
from capmoe.storage import ExpertFile, export

SHAPES = [Shape(tokens, 2048, 768, 64, 8) for tokens in (1, 16, 512)]


def _steps(layer: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [layer(x) for x in inputs]


def _exact(file: ExpertFile, shape: Shape) -> Any:
    """An ordinary layer with the weights that `gguf` unpacks."""
    layer: Any = gaussian_layer(shape)
    stored = file.catalog.layers[0]
    for number, expert in enumerate(stored.routed):
        gate, up, layer.experts.down_proj[number] = (each.load() for each in expert.values())
        layer.experts.gate_up_proj[number] = torch.cat([gate, up])
    for kind, matrix in stored.shared.items():
        layer.get_parameter(f"shared_expert.{kind}_proj.weight").copy_(matrix.load())
    return layer


@torch.no_grad()
def speed_cases(shapes: Sequence[Shape], rounds: int, folder: Path) -> Iterator[dict[str, Any]]:
    library, sizes = ggml.installed(), None
    for shape in shapes:
        if shape[1:] != sizes:
            sizes = shape[1:]
            export(gaussian_layer(shape), folder / "layer.gguf")
            file = ExpertFile(folder / "layer.gguf")
            exact = _exact(file, shape)
        inputs = list(torch.randn(max(DECODING_STEPS // shape.tokens, 1), *shape[:2]))
        with contextlib.ExitStack() as stack:
            layers: dict[str, Any] = {"capmoe": file.layer(0)}
            layers["capmoe, exact=False"] = ExpertFile(file.path, exact=False).layer(0)
            if library is not None:
                theirs = ggml.Layer(library, file.catalog.layers[0], shape.tokens)
                layers["ggml"] = stack.enter_context(contextlib.closing(theirs))
            calls = {name: functools.partial(_steps, each, inputs) for name, each in layers.items()}
            outputs = {name: torch.cat(call()) for name, call in calls.items()}
            times = timing.interleaved(calls, rounds, torch.device("cpu"))
        results = {
            name: {
                **{key: ms / len(inputs) for key, ms in time._asdict().items()},
                "over_ggml": time.median_ms / times["ggml"].median_ms if library else None,
                "error": relative_error(outputs[name], exact(torch.cat(inputs))),
            }
            for name, time in times.items()
        }
        yield {"what": "speed", "shape": shape._asdict(), "results": results}
