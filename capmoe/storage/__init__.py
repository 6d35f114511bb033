"""Experts served from a mapped file, for inference. This package needs the `storage` extra."""

import sys

if sys.platform == "win32":
    raise ImportError("capmoe.storage is not supported on Windows, which lacks madvise: use WSL")

from capmoe.storage.expert_file import ExpertFile
from capmoe.storage.quantization import quantize
from capmoe.storage.writer import export

__all__ = ["ExpertFile", "export", "quantize"]
