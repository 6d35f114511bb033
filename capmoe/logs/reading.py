"""Reading a log as the loads [layers, E] of one call after another."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from pickle import UnpicklingError

import numpy as np
import torch
from torch import Tensor

from capmoe.layers.engine_ids import read_ids

Array = Tensor | np.ndarray
Log = str | os.PathLike[str] | Array | Mapping[str, Tensor]
TOKENS_AT_ONCE = 256  # larger pieces fragment the heap, which then grows with the log


def open_log(log: Log) -> Array:
    """The log as an array [rows, layers, columns], which is mapped from its file if it can be."""
    data = _load(Path(log)) if isinstance(log, str | os.PathLike) else log
    if isinstance(data, Mapping):  # SGLang's recorder saves its counts under this key
        data = data.get("logical_count", data)
    if isinstance(data, Mapping):
        if len(data) < 2 or len({getattr(ids, "shape", None) for ids in data.values()}) > 1:
            raise ValueError(f"a dict must hold several layers' ids of one shape, got {list(data)}")
        data = torch.stack([torch.as_tensor(ids) for ids in data.values()], -2)
    if not isinstance(data, Array) or data.ndim < 3 or 0 in data.shape:
        shape = tuple(data.shape) if isinstance(data, Array) else type(data).__name__
        raise ValueError(f"a log must be [tokens, layers, k] or [calls, layers, E], got {shape}")
    return data.reshape(-1, *data.shape[-2:])


def _load(path: Path) -> object:
    try:
        if path.suffix == ".pt":
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return _only_array(load_file(path))
        data = np.load(path, mmap_mode="r")
        return _only_array(data) if isinstance(data, Mapping) else data
    except Exception as error:  # each library has errors of its own
        reason = "it holds more than tensors" if isinstance(error, UnpicklingError) else error
        raise ValueError(f"{path} is no usable .npy, .npz, .pt or safetensors: {reason}") from None


def _only_array(arrays: Mapping[str, Array]) -> Array:
    if len(arrays) != 1:
        raise ValueError(f"it must hold one array, and has {list(arrays)}")
    return next(iter(arrays.values()))


def count_routes(log: Log, num_experts: int, size: int, zero_is_expert: bool) -> Iterator[Tensor]:
    """The loads of each `size` real tokens. Tokens that do not fill a last call are left out."""
    ids = open_log(log)
    is_mapped = isinstance(log, str | os.PathLike) and Path(log).suffix in (".npy", ".safetensors")
    layers, filled = ids.shape[1], 0
    loads = torch.zeros(layers, 1 + num_experts, dtype=torch.int64, device="cpu")  # 0 is padding
    for start in range(0, len(ids), TOKENS_AT_ONCE):
        ids = open_log(log) if is_mapped else ids  # a new mapping lets go of the pages read so far
        rows = read_ids(ids[start : start + TOKENS_AT_ONCE], num_experts, zero_is_expert).cpu()
        rows = rows[(rows[..., 0] >= 0).any(1)] + 1
        for part in rows.tensor_split(list(range(size - filled, len(rows), size))):
            bins = part.transpose(0, 1).flatten(1)
            loads.scatter_add_(1, bins, bins.new_ones(()).expand_as(bins))
            if (filled := filled + len(part)) == size:
                yield loads[:, 1:]
                loads, filled = torch.zeros_like(loads), 0


def read_counts(log: Log, top_k: int) -> Iterator[Tensor]:
    """The loads of each call that had a token. Frameworks often count in floats."""
    for call in open_log(log):
        loads = torch.tensor(call.tolist(), dtype=torch.float64, device="cpu")
        tokens = loads.sum(1, keepdim=True) / top_k
        if not ((loads % 1 == 0) & (tokens % 1 == 0) & (loads >= 0) & (loads <= tokens)).all():
            raise ValueError(f"counts must be whole loads of tokens that chose {top_k} experts")
        if loads.any():
            yield loads.long()
