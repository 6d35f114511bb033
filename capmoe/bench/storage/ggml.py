"""A stored layer as a graph of ggml, the library under llama.cpp, on the same mapped bytes."""

import ctypes
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capmoe.storage.formats.catalog import StoredLayer
from capmoe.storage.formats.tensors import Stored

PACKAGES = ("llama_cpp", "ggml")  # of llama-cpp-python and ggml-python
F32 = 0


class _Parameters(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Library:
    """Its functions, without their prefix. Every argument here is a pointer or an integer."""

    def __init__(self, path: Path) -> None:
        self.functions = ctypes.CDLL(str(path))

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.functions, f"ggml_{name}")
        function.restype = ctypes.c_int64
        return lambda *args: function(*(ctypes.c_int64(a) if type(a) is int else a for a in args))


def installed() -> Library | None:
    for spec in filter(None, map(importlib.util.find_spec, PACKAGES)):
        for path in sorted(Path(spec.origin or "").parent.glob("lib*/libggml-cpu.*")):
            return Library(path)
    return None


class Layer:
    """llama.cpp's own graph for softmax routing with normalised gates, and a shared expert."""

    def __init__(self, ggml: Library, layer: StoredLayer, tokens: int) -> None:
        self.ggml, (d, h, experts), k = ggml, layer.sizes, layer.options["top_k"]
        self.layer, router = layer, layer.small["gate.weight"]
        file = router.span.file
        self.buffer = ggml.backend_cpu_buffer_from_ptr(file.bytes.data_ptr(), file.size)
        self.weights = ggml.init(_Parameters(2**20, None, True))
        floats = tokens * (k + 1) * (4 * h + 4 * d) + 8 * tokens * experts
        c = self.context = ggml.init(_Parameters(2**22 + 4 * floats, None, False))
        self.x = x = ggml.new_tensor_2d(c, F32, d, tokens)

        scores = ggml.soft_max(c, ggml.mul_mat(c, self._weight(router), x))
        chosen = ggml.argsort_top_k(c, scores, k)
        gates = ggml.get_rows(c, ggml.reshape_3d(c, scores, 1, experts, tokens), chosen)
        gates = ggml.reshape_2d(c, gates, k, tokens)
        gates = ggml.reshape_3d(c, ggml.div(c, gates, ggml.sum_rows(c, gates)), 1, k, tokens)
        gate, up, down = (self._weight(each, experts) for each in layer.routed[0].values())
        rows = ggml.reshape_3d(c, x, d, 1, tokens)
        hidden = ggml.swiglu_split(c, *(ggml.mul_mat_id(c, w, rows, chosen) for w in (gate, up)))
        routed = ggml.mul(c, ggml.mul_mat_id(c, down, hidden, chosen), gates)
        gate, up, down = map(self._weight, layer.shared.values())
        hidden = ggml.swiglu_split(c, ggml.mul_mat(c, gate, x), ggml.mul_mat(c, up, x))
        self.y = ggml.mul_mat(c, down, hidden)
        for choice in range(k):
            self.y = ggml.add(
                c, self.y, ggml.view_2d(c, routed, d, tokens, 4 * k * d, 4 * choice * d)
            )

        self.graph, self.backend = ggml.new_graph(c), ggml.backend_cpu_init()
        ggml.build_forward_expand(self.graph, self.y)
        ggml.backend_cpu_set_n_threads(self.backend, torch.get_num_threads())

    def _weight(self, first: Stored, count: int = 1) -> int:
        tensor = self.ggml.new_tensor_3d(self.weights, int(first.kind), *first.shape[::-1], count)
        self.ggml.backend_tensor_alloc(self.buffer, tensor, first.span.view().data_ptr())
        return tensor

    def __call__(self, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        ctypes.memmove(self.ggml.get_data(self.x), x.data_ptr(), x.nbytes)
        self.ggml.backend_graph_compute(self.backend, self.graph)
        ctypes.memmove(y.data_ptr(), self.ggml.get_data(self.y), y.nbytes)
        return y

    def close(self) -> None:
        self.ggml.backend_free(self.backend)
        self.ggml.backend_buffer_free(self.buffer)
        for context in (self.weights, self.context):
            self.ggml.free(context)
