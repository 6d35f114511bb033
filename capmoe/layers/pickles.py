"""Layers that an earlier release pickled."""

from typing import Any

from capmoe.layers.dispatch import Dispatcher

RENAMED = {
    "_factor": "capacity_factor",
    "_eval_factor": "eval_capacity_factor",
    "_gate_scale": "gate_scale",
    "_mirrors_original": "_computes_padding",
}
DROPPED = ("_ratio", "_eval_ratio", "_scale_bits", "_generating", "_latest", "_masks")


class MaskSupply:
    """A layer of 0.1.0 holds one, which `upgraded` discards."""


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes of a layer, from those of 0.1.0."""
    new = {RENAMED.get(name, name): value for name, value in state.items() if name not in DROPPED}
    new["_dispatcher"] = new.pop("_exchange") or Dispatcher()
    parts = [part for part in new["_modules"].values() if part is not None]
    buffers = [name for part in parts for name, _ in part.named_buffers()]
    new["_choice_bias"] = any(name.endswith("e_score_correction_bias") for name in buffers)
    return new
