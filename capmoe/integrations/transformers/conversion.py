"""`convert`, which puts a transformers model's MoE blocks on capmoe.

A block is recognised by probing: its own code runs on stubs, and its outputs are compared with
those of each candidate routing. The real weights would not do, since they may be huge, on the meta
device, or zeros that hide a difference.
"""

import inspect
import itertools
import types
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from capmoe.core.config import Kind, Options
from capmoe.core.options import Backend, Balance, Priority
from capmoe.integrations.transformers.experts import sizes_of
from capmoe.integrations.transformers.hooks import install_hooks
from capmoe.integrations.transformers.modules import (
    SHARED_NAMES,
    Block,
    ConvertedBlock,
    GptOssBlock,
    Origin,
    OwnRouterLayer,
    balance_weight_for,
    jittered,
    origin_of,
    router_name,
)
from capmoe.layers.model import layers_in
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS
from capmoe.ops.routing import route

Model = TypeVar("Model", bound=nn.Module)
EXPERT_COUNTS = ("num_experts", "moe_num_experts", "num_local_experts")
NO_INTERFACE = (
    "its experts do not go through transformers' ExpertsInterface, so "
    "experts_implementation='capmoe' does nothing for it either"
)
# A probe has this many tokens at each scale. The last scale is large enough to reach any clamp.
PROBE_TOKENS, PROBE_SCALES = 16, (0.3, 1.0, 2.5, 30.0)
PROBE_IMPLEMENTATION = "capmoe_probe"


class Replacement(NamedTuple):
    name: str
    block: Block
    layer: ConvertedBlock | OwnRouterLayer


def convert(
    model: Model,
    capacity_factor: float | None = None,
    *,
    eval_capacity_factor: float | Literal["same"] | None = None,
    min_capacity: int = 0,
    pools: int | None = None,
    replicas: int = 0,
    priority: Priority = "score",
    reroute: int = 0,
    balance_weight: float | None = None,
    balance: Balance = "batch",
    z_weight: float = 0.0,
    recompute: bool = False,
    backend: Backend = "auto",
) -> Model:
    """Put the model's MoE blocks on capmoe, in place, and return it. The options are `MoE`'s.

    The parameters and their names stay as they are. Call it again to replace all the settings.
    A block whose router capmoe does not have keeps it, and takes no option that needs the logits.
    Eval mode is dropless by default, and `generate` unless `eval_capacity_factor` is a number.
    `balance_weight=None` gives the balance loss the strength that the model's config asks for.
    """
    options = dict(locals())
    del options["model"]
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    replacements = plan_conversion(model)
    layers = [*(replacement.layer for replacement in replacements), *layers_in(model)]
    configs = []  # every layer's options are checked before the model changes
    for layer in layers:
        if balance_weight is None:  # no config sets an upcycled layer's weight, so it keeps it
            from_config = origin_of(layer).config_options
            options["balance_weight"] = from_config.get("balance_weight", layer.balance_weight)
        configs.append(layer.configured(**options))
    configs[0].resolve()  # this raises if the options do not fit together
    configs[0].warn_if_not_causal()
    install(model, replacements)
    for layer, config in zip(layers, configs, strict=True):
        layer.routing = config
    return model


def plan_conversion(model: nn.Module) -> list[Replacement]:
    """Each block that is not yet converted, and the layer for it. The model does not change."""
    blocks = {
        name: cast(Block, module)
        for name, module in model.named_modules()
        if isinstance(experts := module._modules.get("experts"), nn.Module)
        and not isinstance(module, MoE)
        and not layers_in(experts)
    }
    replacements = [Replacement(name, x, _layer_for(name, x)) for name, x in blocks.items()]
    for _, block, layer in replacements:
        coefficient = _balance_coefficient(model if hasattr(model, "config") else block.experts)
        if isinstance(layer, ConvertedBlock):
            weight = balance_weight_for(coefficient, layer.top_k, len(replacements))
            layer.origin = Origin(layer.routing.values(Kind.MODEL) | {"balance_weight": weight})
        else:  # without logits, the weight says only whether the model's own loss is wanted
            layer.origin = Origin({"balance_weight": layer.balance_weight if coefficient else 0.0})
    if replacements or layers_in(model):
        return replacements
    kind = type(model).__name__
    if any(getattr(module, name, 0) for module in model.modules() for name in EXPERT_COUNTS):
        raise ValueError(f"cannot convert {kind}: {NO_INTERFACE}")
    raise ValueError(
        f"model must hold an MoE block, but this {kind} has no MoE layer: upcycle gives a dense "
        "model some"
    )


def install(model: nn.Module, replacements: list[Replacement]) -> None:
    for name, block, layer in replacements:
        layer.adopt(block)
        if isinstance(layer, ConvertedBlock):
            model.set_submodule(name, layer)
    install_hooks(model)


def _balance_coefficient(module: nn.Module) -> float:
    config: Any = getattr(module, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0.0)) or 0.0


def _layer_for(name: str, block: Block) -> ConvertedBlock | OwnRouterLayer:
    if not name:
        kind = type(block).__name__
        raise ValueError(f"model must hold the MoE block, but it is the {kind} itself")
    router = block._modules.get(router_name(block))
    for module in (block, block.experts, *([] if router is None else [router])):
        hook = getattr(module, "_hf_hook", None)  # a device map's hook may only move the inputs
        if "forward" in vars(module) if hook is None else getattr(hook, "offload", True):
            raise ValueError(
                f"cannot convert {name}: its {type(module).__name__} is offloaded, or another "
                "library has replaced its forward; convert first"
            )
    if not _uses_experts_interface(block.experts):
        raise ValueError(
            f"cannot convert {name}, which has a {type(block.experts).__name__}: {NO_INTERFACE}, "
            "or they are quantized or wrapped"
        )
    try:
        return _recognise(block, router) or OwnRouterLayer(block)
    except (ValueError, TypeError) as error:
        raise type(error)(f"cannot convert {name}: {error}") from None


def _uses_experts_interface(experts: nn.Module) -> bool:
    """Whether the class passes its arguments, unchanged, to the implementation in its config."""
    stub, inputs, output = _stub(experts, with_tensors=False), [*torch.empty(3, 1)], torch.empty(1)
    stub.config = types.SimpleNamespace(_experts_implementation=PROBE_IMPLEMENTATION)
    ALL_EXPERTS_FUNCTIONS[PROBE_IMPLEMENTATION] = lambda _, *arguments: (
        output if list(map(id, arguments)) == list(map(id, inputs)) else None
    )
    try:
        return type(experts).forward(stub, *inputs) is output
    except (TypeError, AttributeError, LookupError, RuntimeError, ValueError):
        return False
    finally:
        del ALL_EXPERTS_FUNCTIONS[PROBE_IMPLEMENTATION]


class _StubExperts(nn.Module):
    def __init__(self, num_experts: int, d_model: int) -> None:
        super().__init__()
        self.table, self.top_k = torch.randn(num_experts, d_model), 0

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        self.top_k = experts.shape[1]
        return x.cos() * (self.table[experts] * weights[..., None]).sum(1)


class _StubSharedExpert(nn.Module):
    def __init__(self, width: int | None) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[..., : self.width].sin()


class _ProbeOutput(NamedTuple):
    y: Tensor
    logits: Tensor  # those that transformers would record as `router_logits`
    returns_gates: bool


def _recognise(block: Block, router: nn.Module | None) -> ConvertedBlock | None:
    """A layer that computes what the block does, or None if capmoe lacks the block's routing."""
    name, (d_model, _, num_experts) = router_name(block), sizes_of(block.experts)
    if router is None or not _has_only_known_parts(block, router, (num_experts, d_model)):
        return None
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        stub = _stub(block)
        stub.add_module(name, _stub(router))
        stub.experts = _StubExperts(num_experts, d_model)
        for child in block._modules.keys() - {name, "experts"}:
            shared = _StubSharedExpert(1 if child == "shared_expert_gate" else None)
            stub.add_module(child, None if block._modules[child] is None else shared)
        scales = torch.tensor(PROBE_SCALES)[:, None, None]
        x = torch.randn(len(scales), PROBE_TOKENS, d_model) * scales
        try:
            outputs = [_probe(stub.train(training), x.clone()) for training in (False, True)]
        except (TypeError, AttributeError, IndexError, RuntimeError, ValueError):
            return None  # the block needs something that the stubs lack
        for options in _candidate_options(block, router, stub.experts.top_k):
            if _gives_same_outputs(stub, options, x, outputs):
                return (GptOssBlock if outputs[0].returns_gates else ConvertedBlock)(block, options)
    return None


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _has_only_known_parts(block: nn.Module, router: nn.Module, shape: tuple[int, int]) -> bool:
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


def _stub(module: nn.Module, with_tensors: bool = True) -> Any:
    """A module of the same class and attributes, with random tensors and no hooks or children."""
    stub = object.__new__(type(module))
    nn.Module.__init__(stub)
    skipped = {"forward", "_hf_hook", "_old_forward", *vars(stub)}
    vars(stub).update({name: value for name, value in vars(module).items() if name not in skipped})
    vars(stub).update(dict.fromkeys([*module._parameters, *module._buffers]))
    for name, tensor in _tensors(module).items() if with_tensors else ():
        shape = tensor.shape
        vars(stub)[name] = (
            torch.randn(shape) / shape[-1] ** 0.5 if name != BIAS else torch.rand(shape) / 8
        )
    return stub


def _probe(stub: Block, x: Tensor) -> _ProbeOutput:
    router_outputs: list[tuple[Tensor, ...]] = []
    router = stub.get_submodule(router_name(stub))
    torch.default_generator.manual_seed(1)
    with router.register_forward_hook(lambda *call: router_outputs.append(call[2])):
        y = stub(x)
    (outputs,) = router_outputs
    # The logits come first, or last if the expert indices do, as in transformers 5.17's Granite.
    logits = outputs[0 if outputs[0].is_floating_point() else -1]
    if returns_gates := isinstance(y, tuple):
        y, gates = y
        if gates.shape != (len(logits), stub.experts.top_k) or hasattr(stub, BIAS):
            raise ValueError("its second output is not the routing weights")
    return _ProbeOutput(y, logits, returns_gates)


def _candidate_options(block: nn.Module, router: nn.Module, top_k: int) -> list[Options]:
    def numbers(*names: str) -> list[float]:
        values = (getattr(module, name, None) for module in (router, block) for name in names)
        return [value for value in values if isinstance(value, int | float) and value > 0]

    scales = dict.fromkeys([*numbers("routed_scaling_factor", "route_scale"), 1.0])
    groups = zip(numbers("num_group", "n_group"), numbers("topk_group"), strict=False)
    return [
        {"top_k": top_k, "score": score, "normalize_gates": normalize, "gate_scale": scale}
        | {"num_groups": num_groups, "top_groups": top_groups}
        for score, normalize, scale, (num_groups, top_groups) in itertools.product(
            ("softmax", "sigmoid"), (True, False), scales, [*groups, (1, None)]
        )
    ]


def _gives_same_outputs(
    stub: Block, options: Options, x: Tensor, outputs: list[_ProbeOutput]
) -> bool:
    """`outputs` are the block's own, in eval mode and in training mode."""
    router = getattr(stub, router_name(stub))
    bias = getattr(router, BIAS, getattr(stub, BIAS, None))
    # At the last scale, saturated scores would tie.
    count = PROBE_TOKENS * (len(PROBE_SCALES) - (options["score"] == "sigmoid" or bias is not None))
    for noise, output in zip((0, getattr(stub, "jitter_noise", 0)), outputs, strict=True):
        torch.default_generator.manual_seed(1)
        tokens = jittered(x, noise).flatten(0, 1)
        logits = nn.functional.linear(tokens, router.weight, getattr(router, "bias", None))
        try:
            routing = route(logits, capacity_factor=None, choice_bias=bias, **options)
        except (ValueError, TypeError):  # the candidate's groups do not fit the experts
            return False
        y = stub.experts(tokens, routing.experts, routing.gates)
        if any(stub._modules.get(name) for name in SHARED_NAMES):
            gated = stub._modules.get("shared_expert_gate") is not None
            y += tokens.sin() * (tokens[:, :1].sin().sigmoid() if gated else 1)
        if output.y.shape != x.shape or output.logits.shape != logits.shape:
            return False
        for actual, expected in ((output.y.flatten(0, 1), y), (output.logits, logits)):
            if not torch.allclose(actual[:count].to(expected), expected[:count], 1e-4, 2e-5):
                return False
    return True
