"""What the language model's sweep compares. A variant's name says all that it means."""

import ast
import inspect
from typing import Any, NamedTuple

from capmoe.layers.moe import MoE

BALANCE_WEIGHT = 0.05
# The options that each named variant gives to its MoE layers.
NAMED: dict[str, dict[str, Any]] = {
    "unbalanced": {"balance_weight": 0.0},
    "balanced": {"balance_weight": BALANCE_WEIGHT},
    "rerouted": {"balance_weight": BALANCE_WEIGHT, "reroute": 2},
    "biased": {"balance_weight": BALANCE_WEIGHT, "choice_bias": True},
    "position": {"balance_weight": BALANCE_WEIGHT, "priority": "position"},
}
BALANCES = ("sequence", "global")  # short for balance=sequence and balance=global
CALIBRATED, PLACED = "calibrated", "placed"
DEFAULT_VARIANTS = ("unbalanced", "balanced", "rerouted")
# The sweep sets these itself.
RESERVED = {"d_model", "capacity_factor", "eval_capacity_factor", "backend", "device", "dtype"}


class Variant(NamedTuple):
    options: dict[str, Any]
    calibrated: bool
    placed: bool


def parse_variant(name: str) -> Variant:
    """Names and option=value pairs, joined by commas. It starts from `balanced`."""
    parts = [part.strip() for part in name.split(",")]
    allowed = [option for option in inspect.signature(MoE).parameters if option not in RESERVED]
    options = dict(NAMED["balanced"])
    for part in parts:
        option, equals, value = (each.strip() for each in part.partition("="))
        if part in NAMED:
            own = NAMED[part].items() - NAMED["balanced"].items()
            options |= dict(own)
        elif part in BALANCES:
            options["balance"] = part
        elif equals and option in allowed:
            options[option] = _value(value)
        elif part not in (CALIBRATED, PLACED):
            raise ValueError(
                f"--variants must be among {[*NAMED, *BALANCES, CALIBRATED, PLACED]}, or those and "
                f"OPTION=VALUE pairs joined by commas, with options among {', '.join(allowed)}; "
                f"got {part!r}"
            )
    if PLACED in parts and not options.get("pools"):
        raise ValueError(f"{PLACED!r} needs pools: give --pools P, or add pools=P to the variant")
    return Variant(options, CALIBRATED in parts, PLACED in parts)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize())  # true, false and none in any case
    except (ValueError, SyntaxError):
        return text


def control_of(name: str) -> str:
    """The variant without what makes no difference to training dropless."""
    idle = ("rerouted", "position", CALIBRATED, "reroute", "priority", "min_capacity")
    parts = [part.strip() for part in name.split(",")]
    kept = [part for part in parts if part.partition("=")[0].strip() not in idle]
    return ",".join(kept if kept and kept[0] in (*NAMED, *BALANCES) else ["balanced", *kept])
