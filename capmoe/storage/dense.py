"""Dense weights that are in memory, and stay quantized."""

import gguf
import torch
from torch import Tensor, nn

from capmoe.ops.backend import autocast_dtype
from capmoe.storage.cpu import products
from capmoe.storage.formats.tensors import Stored
from capmoe.storage.modules import linear


class _Packed(nn.Module):
    rows: Tensor

    def __init__(self, matrix: Stored, rows: Tensor) -> None:
        super().__init__()
        self.matrix = matrix
        self.register_buffer("rows", rows, persistent=False)

    def extra_repr(self) -> str:
        return f"{self.matrix.type_name} {list(self.matrix.shape)}"


class PackedLinear(_Packed):
    def __init__(
        self, matrix: Stored, rows: Tensor, bias: nn.Parameter | None, exact: bool
    ) -> None:
        super().__init__(matrix, rows)
        self.bias, self.exact = bias, exact
        self.out_features, self.in_features = matrix.shape

    def forward(self, x: Tensor) -> Tensor:
        needs_more = x.requires_grad or self.bias is not None or autocast_dtype(x)
        if x.is_cpu and x.dtype == torch.float32 and not needs_more:
            return products.multiply(x, self.rows, self.matrix.kind, self.exact)  # the usual case
        return linear(x, self.rows, self.matrix, self.bias, "auto", self.exact)


class PackedEmbedding(_Packed):
    like: Tensor

    def __init__(self, matrix: Stored, rows: Tensor, dtype: torch.dtype) -> None:
        super().__init__(matrix, rows)
        self.num_embeddings, self.embedding_dim = matrix.shape
        self.register_buffer("like", rows.new_empty(0, dtype=dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.rows).cpu().numpy()
        return torch.from_numpy(gguf.dequantize(rows, self.matrix.kind)).to(self.like)
