"""Time one stored layer on a CPU: against ggml, and in each quantization against fp32."""

import ctypes
import functools
import importlib.util
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from capmoe.bench import timing
from capmoe.bench.agreement import relative_error
from capmoe.bench.baselines import Forward
from capmoe.bench.report import Report
from capmoe.bench.shapes import Shape
from capmoe.layers.moe import MoE
from capmoe.storage import ExpertFile, export
from capmoe.storage.formats.catalog import StoredLayer, size_of
from capmoe.storage.mapping import Stored

SPEED_SHAPES = [Shape(tokens, 2048, 768, 64, 8) for tokens in (1, 16, 512)]
PRECISION_SHAPES = [Shape(tokens, 2048, 512, 256, 8) for tokens in (1, 512, 4096)]
TYPES = (("Q4_K", "Q8_0"), ("Q4_K", "Q4_K"), ("Q8_0", "Q8_0"))  # of routed and shared experts
IN_MEMORY = "fp32 in memory"
# A sample of decoding is this many different steps, so that no expert stays in the CPU's cache.
DECODING_STEPS = 32
GGML_F32 = 0


def _gaussian_layer(shape: Shape) -> MoE:
    torch.manual_seed(0)
    layer = MoE(*shape[1:], None, shared_hidden=shape.d_hidden, normalize_gates=True)
    for weight in layer.requires_grad_(False).parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return layer.eval()


def _dequantized_layer(file: ExpertFile, shape: Shape) -> MoE:
    layer, stored = _gaussian_layer(shape), file.catalog.layers[0]
    gate_up, down = layer.experts.weights[:2]
    for index, expert in enumerate(stored.routed):
        gate, up, down[index] = (matrix.load() for matrix in expert.values())
        gate_up[index] = torch.cat([gate, up])
    for kind, matrix in stored.shared.items():
        layer.get_parameter(f"shared_expert.{kind}_proj.weight").copy_(matrix.load())
    return layer


def _measure(
    layers: Mapping[str, Forward], reference: Forward, shape: Shape, steps: int, rounds: int
) -> dict[str, timing.Timing]:
    """Each layer's time for one step, and its error against the reference."""
    inputs = list(torch.randn(steps, *shape[:2]))

    def run(layer: Forward) -> list[Tensor]:
        return [layer(x) for x in inputs]

    expected = torch.cat(run(reference))
    errors = {name: relative_error(torch.cat(run(f)), expected) for name, f in layers.items()}
    calls = {name: functools.partial(run, layer) for name, layer in layers.items()}
    return {
        name: time | {k: time[k] / steps for k in time if k != "ratio"} | {"error": errors[name]}
        for name, time in timing.interleaved(calls, rounds, torch.device("cpu")).items()
    }


@torch.no_grad()
def bench_speed(shapes: Sequence[Shape], folder: Path, report: Report) -> None:
    ggml, sizes, rounds = find_ggml(), None, report.settings.rounds
    advice = "" if ggml else "; install llama-cpp-python from source to compare with ggml"
    for shape in shapes or SPEED_SHAPES:
        if shape[1:] != sizes:
            sizes = shape[1:]
            export(_gaussian_layer(shape), folder / "layer.gguf")
            file = ExpertFile(folder / "layer.gguf")
            reference = _dequantized_layer(file, shape)
        layers: dict[str, Forward] = {"capmoe": file.layer(0)}
        layers["capmoe, exact=False"] = ExpertFile(file.path, exact=False).layer(0)
        with ExitStack() as stack:
            if ggml is not None:
                layers["ggml"] = _ggml_layer(ggml, file.catalog.layers[0], shape.tokens, stack)
            rows = _measure(layers, reference, shape, DECODING_STEPS // shape.tokens or 1, rounds)
        title = f"{shape.title}, and a shared expert{advice}"
        report.add(title, {"what": "speed", "shape": shape, "results": rows})


def bench_precision(shapes: Sequence[Shape], folder: Path, report: Report) -> None:
    for sizes, group in itertools.groupby(shapes or PRECISION_SHAPES, lambda shape: shape[1:]):
        layer = _gaussian_layer(Shape(1, *sizes))
        layers = {IN_MEMORY: layer}
        expert_bytes = {IN_MEMORY: 12 * layer.d_model * layer.d_hidden * (layer.num_experts + 1)}
        for routed, shared in TYPES:
            name, path = f"{routed}, shared {shared}", folder / f"{routed}-{shared}.gguf"
            export(layer, path, routed=routed, shared=shared)
            file = ExpertFile(path)
            layers[name], stored = file.layer(0), file.catalog.layers[0]
            expert_bytes[name] = sum(map(size_of, (*stored.routed, stored.shared)))
        for shape in group:
            steps = DECODING_STEPS if shape.decoding else 1
            rows = _measure(layers, layer, shape, steps, report.settings.rounds)
            results = {name: row | {"bytes": expert_bytes[name]} for name, row in rows.items()}
            title = f"{shape.title}, and a shared expert"
            report.add(title, {"what": "precision", "shape": shape, "results": results})


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Ggml:
    """The functions of ggml, llama.cpp's tensor library. Python integers are passed as int64."""

    def __init__(self, path: Path) -> None:
        self.functions = ctypes.CDLL(str(path))

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self.functions, f"ggml_{name}")
        function.restype = ctypes.c_int64
        return lambda *args: function(*(ctypes.c_int64(a) if type(a) is int else a for a in args))


def find_ggml() -> Ggml | None:
    spec = importlib.util.find_spec("llama_cpp")
    paths = sorted(Path(spec.origin or "").parent.glob("lib*/libggml-cpu.*")) if spec else []
    return Ggml(paths[0]) if paths else None


def _ggml_layer(ggml: Ggml, layer: StoredLayer, tokens: int, stack: ExitStack) -> Forward:
    """llama.cpp's graph for a softmax-routed layer with a shared expert. `stack` frees it."""
    (d, h, experts), k, router = layer.sizes, layer.options["top_k"], layer.small["gate.weight"]
    file = router.span.file
    buffer = ggml.backend_cpu_buffer_from_ptr(file.bytes.data_ptr(), file.size)
    weights, backend = ggml.init(_InitParams(2**20, None, True)), ggml.backend_cpu_init()
    floats = tokens * (k + 1) * (4 * h + 4 * d) + 8 * tokens * experts
    c = ggml.init(_InitParams(2**22 + 4 * floats, None, False))
    stack.callback(ggml.free, c)
    stack.callback(ggml.free, weights)
    stack.callback(ggml.backend_buffer_free, buffer)
    stack.callback(ggml.backend_free, backend)

    def weight(first: Stored, count: int = 1) -> int:
        tensor = ggml.new_tensor_3d(weights, int(first.kind), *first.shape[::-1], count)
        ggml.backend_tensor_alloc(buffer, tensor, first.span.view().data_ptr())
        return tensor

    x, graph = ggml.new_tensor_2d(c, GGML_F32, d, tokens), ggml.new_graph(c)
    scores = ggml.soft_max(c, ggml.mul_mat(c, weight(router), x))
    chosen = ggml.argsort_top_k(c, scores, k)
    gates = ggml.get_rows(c, ggml.reshape_3d(c, scores, 1, experts, tokens), chosen)
    gates = ggml.reshape_2d(c, gates, k, tokens)
    gates = ggml.reshape_3d(c, ggml.div(c, gates, ggml.sum_rows(c, gates)), 1, k, tokens)
    gate, up, down = (weight(matrix, experts) for matrix in layer.routed[0].values())
    rows = ggml.reshape_3d(c, x, d, 1, tokens)
    hidden = ggml.swiglu_split(c, *(ggml.mul_mat_id(c, w, rows, chosen) for w in (gate, up)))
    routed = ggml.mul(c, ggml.mul_mat_id(c, down, hidden, chosen), gates)
    gate, up, down = map(weight, layer.shared.values())
    hidden = ggml.swiglu_split(c, ggml.mul_mat(c, gate, x), ggml.mul_mat(c, up, x))
    y = ggml.mul_mat(c, down, hidden)
    for choice in range(k):
        y = ggml.add(c, y, ggml.view_2d(c, routed, d, tokens, 4 * k * d, 4 * choice * d))
    ggml.build_forward_expand(graph, y)
    ggml.backend_cpu_set_n_threads(backend, torch.get_num_threads())

    def forward(inputs: Tensor) -> Tensor:
        outputs = torch.empty_like(inputs)
        ctypes.memmove(ggml.get_data(x), inputs.data_ptr(), inputs.nbytes)
        ggml.backend_graph_compute(backend, graph)
        ctypes.memmove(outputs.data_ptr(), ggml.get_data(y), outputs.nbytes)
        return outputs

    return forward
