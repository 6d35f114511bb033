"""The activations that the kernels fuse. Each is a string, because an op can take a string."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from capmoe.core.checks import check_option, check_weight

Activation = str
Nonlinearity = Callable[[Tensor], Tensor]

GATED_ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "reglu2")
ACTIVATIONS = (*GATED_ACTIVATIONS, "relu", "relu2", "gelu", "gelu_tanh")
CLAMPED = "clamped_swiglu("
# This suffix marks gpt-oss's layout of the weights. The up weight is [E, d, 2h], with gate and up
# columns alternating, and the down weight is [E, h, d].
INTERLEAVED = " interleaved"


class Clamp(NamedTuple):
    limit: float
    alpha: float
    shift: float


def clamped_swiglu(limit: float, alpha: float = 1.0, shift: float = 0.0) -> Activation:
    """The name, for `MoE`'s `activation`, of g * sigmoid(alpha * g) * (u + shift).

    g is the gate, at most `limit`, and u is the up projection, within plus or minus `limit`.
    DeepSeek-V4 uses limit=10, and gpt-oss uses limit=7, alpha=1.702 and shift=1.
    """
    limit = check_weight("limit", limit, positive=True)
    alpha = check_weight("alpha", alpha, positive=True)
    return f"{CLAMPED}{limit}, {alpha}, {check_weight('shift', shift)})"


class ActivationSpec(NamedTuple):
    halves: int  # the number of projections into the hidden width: 2 if gated, and otherwise 1
    is_interleaved: bool
    clamp: Clamp | None


@functools.cache
def spec_of(name: Activation) -> ActivationSpec:
    clamp = None
    if name.startswith(CLAMPED):
        clamp = Clamp(*map(float, name.removeprefix(CLAMPED).partition(")")[0].split(",")))
    halves = 2 if clamp or name in GATED_ACTIVATIONS else 1
    return ActivationSpec(halves, name.endswith(INTERLEAVED), clamp)


def is_gated(activation: Activation | Nonlinearity, gated: bool | None) -> bool:
    """A named activation says whether it is gated. For a function, the caller must say."""
    if callable(activation):
        if not isinstance(gated, bool):
            raise ValueError(
                f"gated must be True or False when activation is a function, got {gated!r}"
            )
        return gated
    clamp = spec_of(activation).clamp if isinstance(activation, str) else None
    check_option(
        "activation", activation, (*ACTIVATIONS, *([clamped_swiglu(*clamp)] if clamp else []))
    )
    named = spec_of(activation).halves == 2
    check_option(f"with activation={activation!r}, gated", gated, (None, named))
    return named
