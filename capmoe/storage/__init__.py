"""Experts served from a mapped file, for inference. Needs the `storage` extra."""

from capmoe.storage.expert_file import ExpertFile
from capmoe.storage.formats import quantize
from capmoe.storage.writer import export

__all__ = ["ExpertFile", "export", "quantize"]
