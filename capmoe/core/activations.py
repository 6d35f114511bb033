"""The activations that the kernels have. Each is a name, so that it crosses an op as it is."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from capmoe._compat import constant_when_compiled
from capmoe.core.checks import check_option, check_weight

Activation = str
Nonlinearity = Callable[[Tensor], Tensor]

GATED_ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "reglu2")
ACTIVATIONS = (*GATED_ACTIVATIONS, "relu", "relu2", "gelu", "gelu_tanh")
CLAMPED = "clamped_swiglu("
# Ends the name if the weights are laid out as gpt-oss's: [E, d, 2h], with each gate's column beside
# its up's, and [E, h, d].
INTERLEAVED = " interleaved"


class Clamp(NamedTuple):
    limit: float
    alpha: float
    shift: float


def clamped_swiglu(limit: float, alpha: float = 1.0, shift: float = 0.0) -> Activation:
    """The name, for `MoE`'s `activation`, of g * sigmoid(alpha * g) * (u + shift).

    g is the gate, at most `limit`, and u is the up projection, within plus or minus `limit`.
    DeepSeek-V4 has (10), and gpt-oss (7, 1.702, 1).
    """
    limit = check_weight("limit", limit, positive=True)
    alpha = check_weight("alpha", alpha, positive=True)
    return f"{CLAMPED}{limit}, {alpha}, {check_weight('shift', shift)})"


@functools.cache
def _parsed(name: Activation) -> tuple[float, ...]:
    return tuple(map(float, name.removeprefix(CLAMPED).partition(")")[0].split(",")))


@constant_when_compiled
def _numbers_in(name: Activation) -> tuple[float, ...]:
    return _parsed(name)


def clamp_of(name: Activation) -> Clamp | None:
    return Clamp(*_numbers_in(name)) if name.startswith(CLAMPED) else None


def halves_of(name: Activation) -> int:
    """How many projections into the hidden width it takes."""
    return 2 if name in GATED_ACTIVATIONS or name.startswith(CLAMPED) else 1


def is_interleaved(name: Activation) -> bool:
    return name.endswith(INTERLEAVED)


def is_gated(activation: Activation | Nonlinearity, gated: bool | None) -> bool:
    """A name says whether it is gated. Of a function, the caller must."""
    if callable(activation):
        if not isinstance(gated, bool):
            raise ValueError(
                f"gated must be True or False when activation is a function, got {gated!r}"
            )
        return gated
    clamp = clamp_of(activation) if isinstance(activation, str) else None
    check_option(
        "activation", activation, (*ACTIVATIONS, *([clamped_swiglu(*clamp)] if clamp else []))
    )
    named = halves_of(activation) == 2
    check_option(f"with activation={activation!r}, gated", gated, (None, named))
    return named
