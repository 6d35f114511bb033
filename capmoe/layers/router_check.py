"""Checking that someone else's router knows its experts only by the tensors that are renumbered.

The router is copied in fp32, where ties are rare, and run on random tokens in both numberings.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.state import forked_rng
from capmoe.layers.moe import MoE

# DeepSeek-V4's first layers look a token's experts up, so this tensor's values are their numbers.
TABLE = "tid2eid"
# One of these tokens may differ, since two of its scores can be within rounding of each other.
TOKENS = 1024
Rule = Callable[[Tensor], Tensor]


def check_router(
    layer: MoE, block: Any, width: int, order: list[int], rules: Mapping[Tensor, Rule]
) -> None:
    try:
        before, after = _scores(layer, block, width, {}), _scores(layer, block, width, rules)
    except (TypeError, RuntimeError, AttributeError, IndexError) as error:
        raise ValueError(f"its router cannot be checked, as it fails alone: {error}") from error
    gaps = (after - before[:, order]).norm(dim=1)
    if (gaps > 1e-4 * before.norm(dim=1)).sum() > 1:
        raise ValueError("moving the rows of its router changes what that computes")


@torch.no_grad()
def _scores(layer: MoE, block: Any, width: int, rules: Mapping[Tensor, Rule]) -> Tensor:
    """[T, E]: the router's logits, or else its routing weights, which are 0 where not chosen."""
    device = layer.compute_device
    with forked_rng(0), torch.autocast(device.type, enabled=False):
        tokens, options = torch.randn(TOKENS, width, device=device, dtype=torch.float32), {}
        if layer.has_logits:
            return _copy(layer.gate, layer.experts, rules)(tokens).nan_to_num(0, 0, 0)
        # Much of a model's own routing is in its block, unless that is the whole decoder layer.
        router, tokens = (
            (block.router, tokens) if hasattr(block, "self_attn") else (block, tokens[None])
        )
        for name, table in router.named_buffers():
            if name.endswith(TABLE):
                options["input_ids"] = torch.randint(len(table), (1, TOKENS), device=device)
        try:
            outputs = _copy(router, block.experts, rules)(tokens, **options)
        except _Chosen as chosen:
            outputs = chosen.args
    experts = next(output for output in outputs if not output.is_floating_point())
    weights = [x for x in outputs if x.is_floating_point() and x.shape == experts.shape][-1]
    scores = weights.new_zeros(len(experts), layer.num_experts + 1)
    return scores.scatter_add_(1, experts.long().clamp(max=layer.num_experts), weights)[:, :-1]


class _Chosen(Exception):
    """Holds what a block gives to its experts."""


class _NoExperts(nn.Module):
    def forward(self, _tokens: Tensor, *args: Tensor, **kwargs: Tensor) -> None:
        raise _Chosen(*args, *kwargs.values())


def _copy(router: nn.Module, experts: nn.Module, rules: Mapping[Tensor, Rule]) -> nn.Module:
    """A copy in fp32 and eval mode, with the rules applied, and without the experts."""
    replacements: dict[int, object] = {id(experts): _NoExperts()}
    for tensor in {*router.parameters(), *router.buffers()} - set(experts.parameters()):
        value = tensor.float() if tensor.is_floating_point() else tensor
        replacements[id(tensor)] = rules[tensor](value) if tensor in rules else value
    return copy.deepcopy(router, replacements).eval()
