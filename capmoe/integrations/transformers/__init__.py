"""capmoe in transformers models. Importing this registers `experts_implementation="capmoe"`."""

from transformers.integrations.moe import ExpertsInterface

from capmoe.integrations.transformers.conversion import convert
from capmoe.integrations.transformers.experts import experts_forward as _experts_forward
from capmoe.integrations.transformers.loading import apply_settings, load_pretrained
from capmoe.integrations.transformers.mapped import load_mapped
from capmoe.integrations.transformers.saving import save_adapter, save_renumbered
from capmoe.integrations.transformers.trainer import prepare_trainer
from capmoe.integrations.transformers.upcycling import upcycle

ExpertsInterface.register("capmoe", _experts_forward)

__all__ = [
    "apply_settings",
    "convert",
    "load_mapped",
    "load_pretrained",
    "prepare_trainer",
    "save_adapter",
    "save_renumbered",
    "upcycle",
]
