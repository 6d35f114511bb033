"""The named sizes and the named variants of the language model's sweep."""

import ast
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from capmoe.layers.moe import MoE
from capmoe.sweep.tasks.language.model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Preset:
    model: ModelConfig
    batch_size: int
    steps: int
    learning_rate: float
    held_out_batches: int
    bf16_on_cpu: bool = False
    accumulate: int = 1  # batches in a step


PRESETS = {
    # This is small enough for emulated kernels, yet takes the code paths of a real run on a GPU: it
    # computes in bf16, and its batch of 96 tokens is too large for the decoding fast path.
    "tiny": Preset(
        model=ModelConfig(
            context=24, num_layers=1, num_heads=2, d_model=64, d_hidden=64, num_experts=4, top_k=2
        ),
        batch_size=4,
        steps=3,
        learning_rate=1e-2,
        held_out_batches=1,
        bf16_on_cpu=True,
    ),
    # A batch has 2,048 tokens, and the sweep takes minutes on one CPU core.
    "small": Preset(
        model=ModelConfig(
            context=64, num_layers=2, num_heads=2, d_model=64, d_hidden=64, num_experts=8, top_k=2
        ),
        batch_size=32,
        steps=200,
        learning_rate=1e-2,
        held_out_batches=32,
    ),
    # A batch has 32,768 tokens. A run reads the default text about once, so it cannot memorise it.
    "large": Preset(
        model=ModelConfig(
            context=512,
            num_layers=8,
            num_heads=12,
            d_model=768,
            d_hidden=1536,
            num_experts=16,
            top_k=2,
        ),
        batch_size=64,
        steps=300,
        learning_rate=1e-3,
        held_out_batches=100,
    ),
}

BALANCE_WEIGHT = 0.05
# Each named variant gives these options to its MoE layers.
NAMED_VARIANTS: dict[str, dict[str, object]] = {
    "unbalanced": {"balance_weight": 0.0},
    "balanced": {"balance_weight": BALANCE_WEIGHT},
    "rerouted": {"balance_weight": BALANCE_WEIGHT, "reroute": 2},
    "biased": {"balance_weight": BALANCE_WEIGHT, "choice_bias": True},
    "position": {"balance_weight": BALANCE_WEIGHT, "priority": "position"},
}
CALIBRATED, REPLICATED = "calibrated", "replicated"
PLACED = "placed"  # results of 0.3.0 may have such a variant, which can only be reported
# Each name in a variant makes these changes to the options of `balanced`.
CHANGES: dict[str, dict[str, object]] = {
    **{n: dict(o.items() - NAMED_VARIANTS["balanced"].items()) for n, o in NAMED_VARIANTS.items()},
    **{name: {"balance": name} for name in ("sequence", "global")},
    CALIBRATED: {},
    REPLICATED: {"replicas": 2},
}
DEFAULT_VARIANTS = ("unbalanced", "balanced", REPLICATED)
# The sweep sets these options itself, so a variant cannot.
SWEEP_OPTIONS = {"d_model", "capacity_factor", "eval_capacity_factor", "backend", "device", "dtype"}


def parts_of(variant: str) -> list[str]:
    return [part.strip() for part in variant.split(",")]


def parse_variant(variant: str) -> dict[str, Any]:
    """The MoE options for names and option=value pairs, which are joined by commas."""
    allowed = [key for key in inspect.signature(MoE).parameters if key not in SWEEP_OPTIONS]
    options = dict(NAMED_VARIANTS["balanced"])
    for part in parts_of(variant):
        option, equals, value = (text.strip() for text in part.partition("="))
        if equals and option in allowed:
            options[option] = _parse_value(value)
        elif part in CHANGES:
            options |= CHANGES[part]
        elif part != PLACED:
            raise ValueError(
                f"--variants must be among {list(CHANGES)}, or those and OPTION=VALUE pairs joined "
                f"by commas, with options among {', '.join(allowed)}; got {part!r}"
            )
    return options


def _parse_value(text: str) -> object:
    try:
        return ast.literal_eval(text.capitalize())  # this also accepts true, false and none
    except (ValueError, SyntaxError):
        return text


def controls_of(variants: Sequence[str]) -> dict[str, str]:
    """Map each variant to its control, which lacks the parts that only matter under a capacity."""
    options = ("reroute", "replicas", "priority", "min_capacity")
    no_effect = ("rerouted", "position", CALIBRATED, REPLICATED, *options)
    names = []
    for variant in variants:
        kept = [p for p in parts_of(variant) if p.partition("=")[0].strip() not in no_effect]
        names.append(",".join(kept if kept and kept[0] in CHANGES else ["balanced", *kept]))
    # Controls that differ only in spelling or in pools train alike, so the first serves them all.
    trainings = [(parse_variant(n) | {"pools": None}, PLACED in parts_of(n)) for n in names]
    return {v: names[trainings.index(t)] for v, t in zip(variants, trainings, strict=True)}
