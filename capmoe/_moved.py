"""A pickle names the module of each class in it. These are where 0.1.0 had those that moved."""

import sys

from capmoe.core import records, stats
from capmoe.frontiers import criteria, points
from capmoe.layers import pickles

sys.modules.update(
    {
        "capmoe.counts": stats,
        "capmoe.records": records,
        "capmoe.layers.padding": pickles,
        "capmoe.sweep.gate": criteria,
        "capmoe.sweep.points": points,
    }
)
