"""Whether a block computes what an `MoE` can, found by trying it.

The block's own code runs on stand-ins for its parts. Its real weights may be huge, on the meta
device, or zeros that would hide a difference.
"""

import inspect
import itertools
import types
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from capmoe.integrations.transformers import blocks
from capmoe.integrations.transformers.blocks import SHARED_NAMES, ConvertedBlock
from capmoe.integrations.transformers.experts import sizes_of
from capmoe.layers.router import BIAS
from capmoe.ops.routing import route

# Of the logits. The last would meet a clamp, and is left out where a sigmoid would saturate.
SCALES, TOKENS = (0.3, 1.0, 2.5, 30.0), 16
PROBE = "capmoe_probe"


class _Experts(nn.Module):
    def __init__(self, num_experts: int, d_model: int) -> None:
        super().__init__()
        self.table, self.top_k = torch.randn(num_experts, d_model), 0

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        self.top_k = experts.shape[1]
        return x.cos() * (self.table[experts] * weights[..., None]).sum(1)


class _Shared(nn.Module):
    def __init__(self, width: int | None = None) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[..., : self.width].sin()


def goes_through_the_interface(experts: nn.Module) -> bool:
    """Whether its class hands a call, as it came, to whichever implementation the config names."""
    trial, inputs, output = _stand_in(experts, tensors=False), [*torch.empty(3, 1)], torch.empty(1)
    trial.config = types.SimpleNamespace(_experts_implementation=PROBE)
    ALL_EXPERTS_FUNCTIONS[PROBE] = lambda _, *given: (
        output if list(map(id, given)) == list(map(id, inputs)) else None
    )
    try:
        return type(experts).forward(trial, *inputs) is output
    except (TypeError, AttributeError, LookupError, RuntimeError, ValueError):
        return False
    finally:
        del ALL_EXPERTS_FUNCTIONS[PROBE]


def replacement_for(block: Any) -> ConvertedBlock | None:
    """A layer that computes what the block does, or None if its routing is of its own."""
    name = blocks.router_name(block)
    router, (d_model, _, num_experts) = block._modules.get(name), sizes_of(block.experts)
    if router is None or not _has_plain_parts(block, router, (num_experts, d_model)):
        return None
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        trial = _stand_in(block)
        trial.add_module(name, _stand_in(router))
        trial.experts = _Experts(num_experts, d_model)
        for other in block._modules.keys() - {name, "experts"}:
            stand_in = _Shared(1 if other == "shared_expert_gate" else None)
            trial.add_module(other, None if block._modules[other] is None else stand_in)
        x = torch.randn(len(SCALES), TOKENS, d_model) * torch.tensor(SCALES)[:, None, None]
        try:
            outputs = [_seeded(trial.train(training), x.clone()) for training in (False, True)]
        except (TypeError, AttributeError, IndexError, RuntimeError, ValueError):
            return None  # it wants more of its parts than an MoE's have
        for options in _candidates(block, router, trial.experts.top_k):
            if _agrees(trial, options, x, outputs):
                return (blocks.GptOssBlock if outputs[0][2] else ConvertedBlock)(block, options)
    return None


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _has_plain_parts(block: nn.Module, router: nn.Module, shape: tuple[int, int]) -> bool:
    others = {name for name, child in block.named_children() if child is not router} - {"experts"}
    shapes = {name: tuple(tensor.shape) for name, tensor in _tensors(router).items()}
    return (
        len(inspect.signature(type(block).forward).parameters) == 2
        and len(others - {"shared_expert_gate"}) <= 1
        and others <= {*SHARED_NAMES, "shared_expert_gate"}
        and _tensors(block).keys() <= block._buffers.keys() & {BIAS} - shapes.keys()
        and not any(router.children())
        and BIAS not in router._parameters
        and "weight" in shapes
        and shapes.items() <= {"weight": shape, "bias": shape[:1], BIAS: shape[:1]}.items()
    )


def _stand_in(module: nn.Module, tensors: bool = True) -> Any:
    """Of the module's class and settings, with random tensors, and with no hooks or children."""
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    hooked = {"forward", "_hf_hook", "_old_forward", *vars(copy)}
    vars(copy).update({name: value for name, value in vars(module).items() if name not in hooked})
    vars(copy).update(dict.fromkeys([*module._parameters, *module._buffers]))
    for name, tensor in _tensors(module).items() if tensors else ():
        shape = tensor.shape
        vars(copy)[name] = (
            torch.randn(shape) / shape[-1] ** 0.5 if name != BIAS else torch.rand(shape) / 8
        )
    return copy


def _seeded(trial: Any, x: Tensor) -> tuple[Tensor, Tensor, bool]:
    """The output, the logits that transformers would record, and whether the gates follow."""
    seen: list[Tensor] = []
    router = getattr(trial, blocks.router_name(trial))
    torch.default_generator.manual_seed(1)
    with router.register_forward_hook(lambda *call: seen.append(_logits_among(call[2]))):
        y = trial(x)
    (logits,), has_gates = seen, isinstance(y, tuple)
    if has_gates:
        y, gates = y
        if gates.shape != (len(logits), trial.experts.top_k) or hasattr(trial, BIAS):
            raise ValueError("its second output is not the gates")
    return y, logits, has_gates


def _logits_among(outputs: tuple[Tensor, ...]) -> Tensor:
    """They come first, or last where the choices do, as in transformers 5.17's Granite."""
    return outputs[0 if outputs[0].is_floating_point() else -1]


def _candidates(block: Any, router: Any, top_k: int) -> list[dict[str, Any]]:
    def stated(*names: str) -> list[Any]:
        found = (getattr(part, name, None) for part in (router, block) for name in names)
        return [value for value in found if isinstance(value, int | float) and value > 0]

    scales = dict.fromkeys([*stated("routed_scaling_factor", "route_scale"), 1.0])
    groups = [*zip(stated("num_group", "n_group"), stated("topk_group"), strict=False), (1, None)]
    return [
        {"top_k": top_k, "score": score, "normalize_gates": normalize, "gate_scale": scale}
        | {"num_groups": count, "top_groups": best}
        for score, normalize, scale, (count, best) in itertools.product(
            ("softmax", "sigmoid"), (True, False), scales, groups
        )
    ]


def _agrees(
    trial: Any, options: dict[str, Any], x: Tensor, outputs: list[tuple[Tensor, Tensor, bool]]
) -> bool:
    router = getattr(trial, blocks.router_name(trial))
    bias = getattr(router, BIAS, getattr(trial, BIAS, None))
    compared = TOKENS * (len(SCALES) - (options["score"] == "sigmoid" or bias is not None))
    for noise, (y, logits, _) in zip((0, getattr(trial, "jitter_noise", 0)), outputs, strict=True):
        torch.default_generator.manual_seed(1)
        tokens = blocks.jittered(x, noise).flatten(0, 1)
        ours = nn.functional.linear(tokens, router.weight, getattr(router, "bias", None))
        try:
            routing = route(ours, capacity_factor=None, choice_bias=bias, **options)
        except (ValueError, TypeError):  # the groups that it states do not fit
            return False
        expected = trial.experts(tokens, routing.experts, routing.gates)
        if any(trial._modules.get(name) for name in SHARED_NAMES):
            gated = trial._modules.get("shared_expert_gate") is not None
            expected += tokens.sin() * (tokens[:, :1].sin().sigmoid() if gated else 1)
        if y.shape != x.shape or logits.shape != ours.shape:
            return False
        for theirs, own in ((y.flatten(0, 1), expected), (logits, ours)):
            if not torch.allclose(theirs[:compared].to(own), own[:compared], 1e-4, 2e-5):
                return False
    return True
