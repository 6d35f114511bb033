"""capmoe in transformers models. Importing this registers `experts_implementation="capmoe"`."""

from transformers.integrations.moe import ExpertsInterface

from capmoe.integrations.transformers.conversion import convert
from capmoe.integrations.transformers.experts import experts_forward as _experts_forward
from capmoe.integrations.transformers.mapped import load_mapped
from capmoe.integrations.transformers.upcycling import upcycle

ExpertsInterface.register("capmoe", _experts_forward)

__all__ = ["convert", "load_mapped", "upcycle"]
