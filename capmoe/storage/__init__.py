"""Experts served from a mapped file, for inference. Needs the `storage` extra."""

import sys

if sys.platform == "win32":
    raise ImportError("capmoe.storage is not supported on Windows, which lacks madvise: use WSL")

from capmoe.storage.expert_file import ExpertFile
from capmoe.storage.formats.types import quantize
from capmoe.storage.formats.writer import export

__all__ = ["ExpertFile", "export", "quantize"]
