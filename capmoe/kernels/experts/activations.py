"""The nonlinearities, in fp32."""

import triton
import triton.language as tl

from capmoe.core.activations import Activation, spec_of


def activation_constants(activation: Activation) -> dict[str, object]:
    """A limit of 0 means that nothing is clamped."""
    limit, alpha, shift = spec_of(activation).clamp or (0.0, 1.0, 0.0)
    return {
        "ACTIVATION": "clamped" if limit else activation,
        "LIMIT": limit,
        "ALPHA": alpha,
        "SHIFT": shift,
        "INTERLEAVED": spec_of(activation).is_interleaved,
    }


@triton.jit
def _sigmoid(x):
    # Five instructions; tl.sigmoid's range checks in exp and the division more than double it.
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _at_most(x, LIMIT: tl.constexpr):
    # This is one instruction. A comparison and a select would make `hidden_grad` spill registers.
    return tl.minimum(x, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiplier(up, LIMIT: tl.constexpr, SHIFT: tl.constexpr):
    """What the gate's nonlinearity is multiplied by. NaN stays NaN, as in torch."""
    if LIMIT > 0:
        up = tl.maximum(_at_most(up, LIMIT), -LIMIT, propagate_nan=tl.PropagateNan.ALL) + SHIFT
    return up


@triton.jit
def nonlinearity(x, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr):
    """The value and the slope at x. The compiler removes whichever is not used."""
    if ACTIVATION == "swiglu":
        sigmoid = _sigmoid(x)
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid)
    elif ACTIVATION == "clamped":
        gate = _at_most(x, LIMIT)
        sigmoid = _sigmoid(gate * ALPHA)
        value = gate * sigmoid
        slope = tl.where(x > LIMIT, 0.0, sigmoid + value * (1 - sigmoid) * ALPHA)
    elif ACTIVATION == "gelu_tanh" or ACTIVATION == "geglu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and u = sqrt(2 / pi) * (x + 0.044715 x^3).
        sigmoid = _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    elif ACTIVATION == "relu2" or ACTIVATION == "reglu2":
        positive = tl.where(x <= 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif ACTIVATION == "relu":
        value = tl.where(x <= 0, 0.0, x)  # NaN stays NaN, as in torch
        slope = tl.where(x <= 0, 0.0, 1.0)
    else:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * cdf
        slope = cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return value, slope
