"""The activations and their gradients."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe._compat import constant_when_compiled
from capmoe.core.activations import Nonlinearity, spec_of

_aten = torch.ops.aten


def _relu2_backward(grad: Tensor, pre: Tensor, grad_input: Tensor | None = None) -> Tensor:
    return torch.mul(grad, 2 * pre.relu(), out=grad_input)


_GELU = (F.gelu, _aten.gelu_backward)
_GELU_TANH = (partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh"))
_RELU2 = (lambda pre: pre.relu().square(), _relu2_backward)
# This holds each nonlinearity with its backward, a function of the gradient and the input.
NONLINEARITIES: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "swiglu": (F.silu, _aten.silu_backward),
    "geglu": _GELU,
    "gelu": _GELU,
    "geglu_tanh": _GELU_TANH,
    "gelu_tanh": _GELU_TANH,
    "reglu2": _RELU2,
    "relu2": _RELU2,
    "relu": (F.relu, lambda grad, pre: _aten.threshold_backward(grad, pre, 0)),
}


def _clamped(gate: Tensor, up: Tensor, limit: float, alpha: float, shift: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * (gate * alpha).sigmoid() * (up.clamp(-limit, limit) + shift)


@constant_when_compiled
def _clamp_of(activation: str) -> tuple[float, ...]:
    return tuple(spec_of(activation).clamp or ())


def activate(activation: str | Nonlinearity, pre: Tensor, up: Tensor | None = None) -> Tensor:
    """A differentiable activation, for an expert whose gate and up projections are separate."""
    if isinstance(activation, str) and (clamp := _clamp_of(activation)) and up is not None:
        return _clamped(pre, up, *clamp)
    gate = activation(pre) if callable(activation) else NONLINEARITIES[activation][0](pre)
    return gate if up is None else gate * up


def _halves(pre: Tensor, activation: str) -> tuple[Tensor, ...]:
    return (pre[:, 0::2], pre[:, 1::2]) if spec_of(activation).is_interleaved else pre.chunk(2, 1)


def activate_fused(pre: Tensor, activation: str) -> Tensor:
    """The activation of pre-activations [rows, 2h or h] that hold both projections."""
    halves, _, clamp = spec_of(activation)
    if clamp:
        gate, up = _halves(pre, activation)
        return _clamped(gate, up, *clamp)
    function, _ = NONLINEARITIES[activation]
    if halves == 1:
        return function(pre)
    gate, up = pre.chunk(2, dim=1)
    return function(gate).mul_(up)


def activate_backward(grad: Tensor, pre: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The activations, and the gradient of the pre-activations. This overwrites `grad`."""
    halves, _, clamp = spec_of(activation)
    function, backward = NONLINEARITIES["swiglu" if clamp else activation]
    if halves == 1:
        return function(pre), backward(grad, pre)
    (gate, up), d_pre = _halves(pre, activation), torch.empty_like(pre)
    d_gate, d_up = _halves(d_pre, activation)
    if clamp is None:
        activated = function(gate)
        torch.mul(grad, activated, out=d_up)
        backward(grad.mul_(up), gate, grad_input=d_gate)
        return activated.mul_(up), d_pre
    limit, alpha, shift = clamp
    low_gate, multiplier = gate.clamp(max=limit), up.clamp(-limit, limit).add_(shift)
    activated = low_gate * (low_gate * alpha).sigmoid_()
    d_up.copy_(grad * activated).masked_fill_(up.abs() > limit, 0.0)
    # The slope of g * sigmoid(alpha * g) is the slope that SiLU has at alpha * g.
    d_gate.copy_(backward(grad * multiplier, low_gate * alpha)).masked_fill_(gate > limit, 0.0)
    return activated.mul_(multiplier), d_pre
