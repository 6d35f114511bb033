"""The fast path of a dropless, quantized layer on a CPU, which makes almost no torch calls."""

import copy
import functools

import numpy as np
import torch
from torch import Tensor, nn

from capmoe._compat import has_hooks
from capmoe.core.config import RoutingConfig
from capmoe.core.records import Routed, RouteInputs
from capmoe.layers.fast_path import FastResult
from capmoe.layers.inputs import Call
from capmoe.layers.moe import MoE
from capmoe.ops.backend import autocast_dtype
from capmoe.ops.routing import route_logits
from capmoe.reference.activations import activate
from capmoe.storage.cpu.experts import WITHOUT_SHARED, Plan, numpy_plan
from capmoe.storage.cpu.products import Floats, jit
from capmoe.storage.modules import MappedExperts


def is_plain_mlp(shared: nn.Module, kinds: list[str], activation: str) -> bool:
    """Whether a shared expert applies only its projections and the activation, with no clamp."""
    probe = copy.copy(shared)
    probe._modules = shared._modules | {f"{kind}_proj": nn.Identity() for kind in kinds}
    x = torch.linspace(-3, 3, 64, device="cpu")[None] ** 5
    try:
        y = type(shared).forward(probe, x)
    except (TypeError, AttributeError, RuntimeError):  # it does more than call its projections
        return False
    return torch.allclose(y, activate(activation, *[x] * (len(kinds) - 1)), 1e-5, 1e-6)


class CpuFastPath:
    """`shared` has the shared expert and its projections, if `experts` computes it too.

    This path calls none of those modules, so it declines if one is replaced or has a hook.
    """

    def __init__(self, layer: MoE, experts: MappedExperts, shared: list[nn.Module]) -> None:
        self.experts, self.fuses_shared = experts, bool(shared)
        self.skipped = [
            (parent._modules, name, child)
            for parent in layer.modules()
            for name, child in parent.named_children()
            if child in (experts, *shared)
        ]

    def __call__(
        self, layer: MoE, call: Call, logits: Tensor, bias: Tensor | None
    ) -> FastResult | None:
        tokens, mask, options, backend = call.tokens, call.mask, call.options, call.backend
        if not (options.dropless and backend == "torch" and tokens.is_cpu):
            return None
        if tokens.dtype == torch.float64 or autocast_dtype(tokens) is not None:
            return None
        for siblings, name, module in self.skipped:
            if siblings.get(name) is not module or has_hooks(module):
                return None
        route = functools.partial(route_logits, logits, RouteInputs(mask, bias), options, backend)
        values, arguments = logits.contiguous().numpy(), _top_k_arguments(layer.routing)
        if arguments is not None and bias is None and _all_finite(values):
            plan = _top_k_plan(values, *arguments)
        else:
            routed = route()
            plan, route = numpy_plan(routed.gates, routed.plan), functools.partial(Routed, *routed)
        shared_gates = _shared_gates(layer, tokens) if self.fuses_shared else WITHOUT_SHARED
        y = self.experts.run_fused(tokens, plan, shared_gates)
        if not self.fuses_shared and layer.has_shared_expert:
            y = y + layer.shared_output(tokens)
        return FastResult(y, route)


def _shared_gates(layer: MoE, tokens: Tensor) -> Floats:
    gate = layer.shared_expert_gate
    if gate is None:
        return np.ones(tokens.shape[0], np.float32)
    return gate(tokens).sigmoid().flatten().float().numpy()


@functools.lru_cache(maxsize=256)
def _top_k_arguments(config: RoutingConfig) -> tuple[int, bool, bool, float] | None:
    """Return the arguments of `_top_k_plan`, or None if the config needs the routing op."""
    known, options = ("top_k", "score", "normalize_gates", "gate_scale"), config.of_the_model()
    plain = RoutingConfig(num_experts=config.num_experts, **{name: options[name] for name in known})
    if plain.of_the_model() != options:
        return None
    top_k, score, normalize, scale = (options[name] for name in known)
    return int(top_k), score == "sigmoid", normalize, float(scale)


@jit
def _top_k_plan(logits: Floats, top_k: int, sigmoid: bool, normalize: bool, scale: float) -> Plan:
    """Do plain, dropless top-k routing. The logits must be finite."""
    tokens, num_experts = logits.shape
    experts, gates = np.empty((tokens, top_k), np.int32), np.empty((tokens, top_k), np.float32)
    offsets = np.zeros(num_experts + 1, np.int32)
    for token in range(tokens):
        remaining = logits[token].copy()
        for choice in range(top_k):
            experts[token, choice] = best = remaining.argmax()  # the lower index wins a tie
            remaining[best] = -np.inf
            offsets[best + 1] += 1
        row = logits[token].astype(np.float64)
        log_scores = -np.logaddexp(0.0, -row) if sigmoid else row
        chosen = log_scores[experts[token]]
        if normalize or not sigmoid:
            peak = chosen[0]
            chosen -= peak + np.log(np.exp((chosen if normalize else log_scores) - peak).sum())
        for choice in range(top_k):
            gates[token, choice] = scale * np.exp(chosen[choice])
    for expert in range(num_experts):
        offsets[expert + 1] += offsets[expert]
    assignments, ends = np.empty(tokens * top_k, np.int32), offsets.copy()
    for assignment, index in enumerate(experts.ravel()):
        assignments[ends[index]] = assignment
        ends[index] += 1
    return gates, offsets, assignments


@jit
def _all_finite(values: Floats) -> np.bool_:
    return np.isfinite(values).all()
