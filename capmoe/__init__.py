"""A mixture-of-experts layer with exact, repeatable capacity routing."""

from capmoe.capacity import expert_capacity
from capmoe.counts import Stats
from capmoe.layers.balancing import update_choice_bias
from capmoe.layers.model import aux_loss, padding_mask, stats
from capmoe.layers.moe import MoE
from capmoe.ops.routing import route
from capmoe.records import Routing
from capmoe.sweep.gate import Frontier
from capmoe.sweep.search import frontier

__all__ = [
    "Frontier",
    "MoE",
    "Routing",
    "Stats",
    "aux_loss",
    "expert_capacity",
    "frontier",
    "padding_mask",
    "route",
    "stats",
    "update_choice_bias",
]
