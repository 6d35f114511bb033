"""Copies of compiled calls' results, which `collect` keeps outside the compiled graph.

A CUDA graph writes its outputs to the same memory at every replay. So a result that must outlive
the next call cannot be one of the graph's outputs, not even a clone that the graph made.
"""

import weakref

import torch
from torch import Tensor

from capmoe._compat import backward_number

_by_key: weakref.WeakValueDictionary[int, "Copies"] = weakref.WeakValueDictionary()


class Copies:
    """The copied tensors of each compiled call of one layer, oldest call first."""

    def __init__(self) -> None:
        self.calls: list[list[Tensor]] = []
        # The key is a tensor, so that one compiled graph serves every layer and every block.
        with torch.inference_mode(False):
            self.key = torch.tensor(id(self), device="cpu")
        _by_key[id(self)] = self


# The op claims to change its key so that no compiler removes it, and its tag keeps it out of CUDA
# graphs, which would run its Python only once.
@torch.library.custom_op(
    "capmoe::copy_out", mutates_args=("key",), tags=(torch.Tag.cudagraph_unsafe,)
)
def copy_out(key: Tensor, tensors: list[Tensor]) -> None:
    if backward_number() < 0:  # a checkpoint's recomputation is not a new call
        _by_key[int(key)].calls.append([tensor.clone() for tensor in tensors])
