"""Fingerprints of a sweep's data and code, which tell whether its results can be resumed."""

import ast
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def data_fingerprint(batches: list[Any]) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(batches):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[bytes]:
    """The bytes of what can be read; other objects' reprs may hold an address, so they add none."""
    if isinstance(value, Tensor):
        yield repr((tuple(value.shape), value.dtype)).encode()
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield from _pieces(value.tolist())
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"[%d]" % len(value)
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, str | bytes | int | float):
        yield repr(value).encode()


def code_fingerprint(source: str, function: str) -> str:
    """Of a task function's module. Comments and layout do not count."""
    return hashlib.sha256(f"{function}\n{ast.unparse(ast.parse(source))}".encode()).hexdigest()
