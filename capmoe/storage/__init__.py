"""Experts served from a mapped file, for inference. Needs the `storage` extra."""

from capmoe.storage.expert_file import ExpertFile
from capmoe.storage.formats.types import quantize
from capmoe.storage.formats.writer import export

__all__ = ["ExpertFile", "export", "quantize"]
