"""A mixture-of-experts layer with exact, repeatable capacity routing."""

from capmoe import sweep  # noqa: F401
from capmoe.core.activations import clamped_swiglu
from capmoe.core.options import expert_capacity
from capmoe.core.pickling import _unpickle, provide_released_names  # noqa: F401
from capmoe.core.records import Routing
from capmoe.core.stats import Stats
from capmoe.frontiers.calibration import Calibration, calibrate
from capmoe.frontiers.result import Frontier
from capmoe.frontiers.search import frontier
from capmoe.layers.balancing import global_batch, update_choice_bias
from capmoe.layers.collection import collect
from capmoe.layers.model import padding_mask, replay
from capmoe.layers.moe import MoE
from capmoe.layers.renumbering import renumbered_state_dict
from capmoe.layers.totals import aux_loss, metrics, stats
from capmoe.logs.frontier import frontier_from_log
from capmoe.ops.routing import assign_slots, route
from capmoe.placement import Placement, place

provide_released_names()

__version__ = "0.4.0"

__all__ = [
    "Calibration",
    "Frontier",
    "MoE",
    "Placement",
    "Routing",
    "Stats",
    "assign_slots",
    "aux_loss",
    "calibrate",
    "clamped_swiglu",
    "collect",
    "expert_capacity",
    "frontier",
    "frontier_from_log",
    "global_batch",
    "metrics",
    "padding_mask",
    "place",
    "renumbered_state_dict",
    "replay",
    "route",
    "stats",
    "update_choice_bias",
]
