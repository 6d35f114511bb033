"""Saving a converted or upcycled model or its adapter, and reading the saved tensors back.

An upcycled model is saved as a native MoE architecture of transformers, if one computes the same.
"""

import copy
import inspect
import json
import os
import warnings
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from capmoe.core.config import RoutingConfig
from capmoe.core.files import replacing, write_atomically
from capmoe.core.ranks import full_tensor, writing_together
from capmoe.integrations.transformers.modules import (
    balance_weight_for,
    router_name,
    sentinel_key,
    upcycled_layers,
)
from capmoe.integrations.transformers.settings import (
    FILE,
    KEY,
    ModelSettings,
    describe,
    describe_base,
)
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.renumbering import renumbered_state_dict
from capmoe.layers.router import BIAS, Router

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"
UPCYCLED_TYPE = "upcycled_by_capmoe"  # a model type that plain transformers refuses
NATIVE = {"Llama": "Mixtral", "Mistral": "Mixtral", "Qwen2": "Qwen2Moe", "Qwen3": "Qwen3Moe"}
ZERO_SHARED_WIDTH = 8  # Qwen2-MoE always has a shared expert, so it is saved with one of zeros
RANK_TIMEOUT = timedelta(minutes=5)


def base_of(model: "PreTrainedModel | PeftModel") -> PreTrainedModel:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def save_adapter(model: "PeftModel", folder: str | os.PathLike[str]) -> None:
    """PEFT's `save_pretrained`, with what `load_pretrained` needs to build the base again."""
    if not getattr(model, "peft_config", None):
        raise ValueError(
            f"model must have a PEFT adapter, but this {type(model).__name__} has none"
        )
    model.save_pretrained(str(folder))
    add_to_adapters(model, Path(folder), describe_base(base_of(model)))


def add_to_adapters(model: "PeftModel", folder: Path, settings: ModelSettings) -> None:
    """The settings go in the header of each adapter's weights, so they cannot outlive them."""
    for path in (folder / name / ADAPTER_WEIGHTS for name in ("", *model.peft_config)):
        if path.is_file():
            with replacing(path) as draft:
                save_file(load_file(path), draft, {"format": "pt", KEY: settings.to_json()})
    (folder / FILE).unlink(missing_ok=True)


def is_sharded(model: nn.Module) -> bool:
    return any(not layer.dispatcher.is_local for layer in layers_in(model))


def gather_state(state: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """Gather the sharded tensors to the CPU. Every rank calls this, and only one need `keep`."""
    device = "cpu" if keep else "meta"
    return {
        key: full_tensor(tensor).to(device) if hasattr(tensor, "device_mesh") else tensor
        for key, tensor in state.items()
    }


def sharded_like(weight: Any, values: Tensor) -> Tensor:
    """`values` are the same on every rank. Only this rank's share goes to its device."""
    if not hasattr(weight, "device_mesh") or hasattr(values, "device_mesh"):
        return values
    from torch.distributed.tensor import DTensor, distribute_tensor

    layout = weight.device_mesh, weight.placements
    if any(getattr(placement, "dim", 0) for placement in weight.placements):  # FSDP may do this
        return distribute_tensor(values, *layout, src_data_rank=None)
    rows = distribute_tensor(torch.arange(len(values)), *layout, src_data_rank=None).to_local()
    share = values[rows.to(values.device)].to(weight.device)
    return DTensor.from_local(share, *layout, shape=weight.shape, stride=weight.stride())


def save_pretrained(model: PreTrainedModel, call: inspect.BoundArguments) -> None:
    """transformers' method, with these arguments. With sharded experts, every rank calls it."""
    if call.arguments.get("state_dict") is not None or not is_sharded(model):
        _write_checkpoint(model, call)
        return
    try:
        dist.barrier(async_op=True).wait(RANK_TIMEOUT)
    except RuntimeError as error:
        raise RuntimeError(
            "this model's experts are on all ranks, and not every rank has called save_pretrained: "
            "a Trainer calls it on one, so use prepare_trainer(trainer)"
        ) from error
    call.arguments["state_dict"] = gather_state(model.state_dict(), keep=dist.get_rank() == 0)
    with writing_together():
        if dist.get_rank() == 0:
            _write_checkpoint(model, call)


def save_renumbered(model: PreTrainedModel, folder: str | os.PathLike[str], **options: Any) -> None:
    """Save an ordinary checkpoint, with each layer's experts in the order of its `layout`.

    `model` does not change. `options` are those of `save_pretrained`.
    """
    if getattr(model, "peft_config", None):
        raise ValueError("cannot renumber a model with an adapter: merge that first")
    if is_sharded(model):
        raise ValueError("expert_parallel has renumbered this model already: use save_pretrained")
    signature = inspect.signature(type(model).save_pretrained.__get__(model))
    call = signature.bind(folder, state_dict=renumbered_state_dict(model), **options)
    _write_checkpoint(model, call, is_renumbered=True)


def _write_checkpoint(
    model: PreTrainedModel, call: inspect.BoundArguments, is_renumbered: bool = False
) -> None:
    arguments, folder = call.arguments, Path(call.arguments["save_directory"])
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank())) if dist.is_initialized() else 0
    writes = arguments.get("is_main_process", True) and local_rank == 0
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers saves only the adapter
        _refuse_to_push(call, "adapter")
        type(model).save_pretrained(model, *call.args, **call.kwargs)
        if writes:
            add_to_adapters(model, folder, describe_base(model))
        return
    state = arguments.get("state_dict")
    state = dict(model.state_dict() if state is None else state)
    settings, saver = describe(model, state), model
    for name, saved in settings.layers.items() if is_renumbered else ():
        if layout := saved.options.get("layout"):
            settings.layers[name] = saved.renumbered(layout)
    if (native := _native_model(model)) is not None:
        state = _with_offloaded(model, state) | _zero_shared_experts(native)
        settings, saver = _native_settings(settings, native), native
    elif settings.upcycled:
        _check_describable(model)
        _refuse_to_push(call, "upcycled model")
        state |= _sentinels(model)
        arguments["save_original_format"] = False
    if settings.is_native:  # SGLang's MoE classes never tie weights, so each name gets a copy
        state |= {key: state[key].clone() for key in model.all_tied_weights_keys if key in state}
    arguments["state_dict"] = state
    if writes:  # any capmoe.json here was written for the weights that are being replaced
        (folder / FILE).unlink(missing_ok=True)
    setattr(saver.config, KEY, json.loads(settings.to_json()))
    try:
        type(saver).save_pretrained(saver, *call.args, **call.kwargs)
    finally:
        delattr(saver.config, KEY)
    if writes and settings.upcycled:
        config = json.loads((folder / "config.json").read_bytes())
        config |= {"model_type": UPCYCLED_TYPE, "architectures": ["UpcycledByCapmoe"]}
        write_atomically(folder / "config.json", json.dumps(config, indent=2).encode())


def _refuse_to_push(call: inspect.BoundArguments, what: str) -> None:
    """transformers would upload the folder before capmoe has finished it."""
    if call.arguments.get("push_to_hub"):
        raise ValueError(f"upload this {what} with model.push_to_hub, or save it first")


def _check_describable(model: nn.Module) -> None:
    for name, layer in upcycled_layers(model).items():
        if type(layer.gate) is not Router or not hasattr(layer.experts, "weights"):
            raise ValueError(
                f"a checkpoint cannot describe {name}, whose router or experts were replaced or "
                "wrapped: merge any adapter first, or save the state dict"
            )


def _sentinels(model: nn.Module) -> dict[str, Tensor]:
    layers = upcycled_layers(model).items()
    return {f"{name}.{sentinel_key(layer)}": torch.zeros(1) for name, layer in layers}


def _native_model(model: PreTrainedModel) -> PreTrainedModel | None:
    """The native MoE model that computes what this upcycled one does, on the meta device."""
    config, layers = model.config, upcycled_layers(model)
    family = type(config).__name__.removesuffix("Config")
    native_family = NATIVE.get(family)
    kind = getattr(transformers, type(model).__name__.replace(family, native_family or "", 1), None)
    is_unmodified = type(model).__module__.startswith("transformers.")
    if not (native_family and kind and layers and is_unmodified):
        return None
    sizes = {(layer.num_experts, layer.top_k, layer.d_hidden) for layer in layers.values()}
    upcycled = {int(name.split(".")[-2]) for name in layers}
    dense = [number for number in range(config.num_hidden_layers) if number not in upcycled]
    if (
        len(sizes) > 1
        or kind.base_model_prefix != model.base_model_prefix
        or not all(map(_routes_like_mixtral, layers.values()))
        or getattr(config, "use_sliding_window", False)  # the MoE classes slide in other layers
        or (native_family == "Mixtral" and (dense or getattr(config, "attention_bias", False)))
    ):
        return None
    ((num_experts, top_k, d_hidden),) = sizes
    options = config.to_dict() | {"num_experts_per_tok": top_k}
    options["router_aux_loss_coef"] = sum(x.balance_weight for x in layers.values()) / top_k
    for name in ("model_type", "architectures", "transformers_version"):
        options.pop(name, None)
    if native_family == "Mixtral":
        options["num_local_experts"] = num_experts
        if family == "Llama":  # a Llama ignores this key, and a Mixtral would not
            options["sliding_window"] = None
    else:
        options |= {"num_experts": num_experts, "moe_intermediate_size": d_hidden}
        options |= {"norm_topk_prob": True, "mlp_only_layers": dense}
    if native_family == "Qwen2Moe":
        options["shared_expert_intermediate_size"] = ZERO_SHARED_WIDTH
    with torch.device("meta"):
        native = kind._from_config(kind.config_class(**options), dtype=model.dtype)
    if hasattr(model, "generation_config"):
        native.generation_config = model.generation_config
    return native


def _routes_like_mixtral(layer: MoE) -> bool:
    mixtral = RoutingConfig(num_experts=layer.num_experts, top_k=layer.top_k, normalize_gates=True)
    return (
        layer.activation == "swiglu"
        and layer.routing.of_the_model() == mixtral.of_the_model()
        and not (layer.choice_bias or layer.shared_hidden)
        and layer.experts.down_proj_bias is None
        and type(layer.gate) is Router
    )


def _native_settings(settings: ModelSettings, native: PreTrainedModel) -> ModelSettings:
    config = native.config
    if config.model_type == "qwen2_moe":
        warnings.warn(
            "llama.cpp's converter drops norm_topk_prob for a Qwen2-MoE, so a GGUF file "
            "that it makes of this checkpoint would give other outputs",
            stacklevel=5,
        )
    # Recording the config's coefficient lets a later edit of it override the saved balance weights.
    top_k, num_layers = config.num_experts_per_tok, len(settings.layers)
    weight = {"balance_weight": balance_weight_for(config.router_aux_loss_coef, top_k, num_layers)}
    layers = {
        n: replace(x, replaces=(x.replaces or {}) | weight) for n, x in settings.layers.items()
    }
    return replace(settings, layers=layers, upcycled={}, is_native=True)


def _zero_shared_experts(native: nn.Module) -> dict[str, Tensor]:
    state = native.state_dict().items()
    return {key: torch.zeros_like(t, device="cpu") for key, t in state if ".shared_expert" in key}


def _with_offloaded(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fetch offloaded tensors, since the native model that saves them has no hooks to do so."""
    if not any(tensor.is_meta for tensor in state.values()):
        return state
    from accelerate.utils.modeling import get_state_dict_offloaded_model

    fetched = get_state_dict_offloaded_model(model)
    return {key: fetched[model.all_tied_weights_keys.get(key, key)] for key in state}


def restore_state_dict(model: PreTrainedModel, state: dict[str, Tensor], prefix: str) -> None:
    """Turn a checkpoint's tensors, which may be one for each expert, into the model's, in place."""
    targets = model.state_dict()
    for name, layer in moe_layers(model).items():  # a layer accepts a bias that it does not have
        if layer.has_logits and not layer.choice_bias:
            targets[f"{name}.{router_name(layer)}.{BIAS}"] = torch.empty(0)
    unknown = [key for key in state if key.startswith(prefix) and key[len(prefix) :] not in targets]
    if unknown:
        native = _native_model(model)
        fillers = _sentinels(model) if native is None else _zero_shared_experts(native)
        saved = {key[len(prefix) :]: state.pop(key) for key in unknown}
        saved = {key: tensor for key, tensor in saved.items() if key not in fillers}
        converted = convert_saved_tensors(model if native is None else native, targets, saved)
        state.update({prefix + key: tensor for key, tensor in converted.items()})
    if is_sharded(model):
        for key in targets.keys() & {key.removeprefix(prefix) for key in state}:
            state[prefix + key] = sharded_like(targets[key], state[prefix + key])


def convert_saved_tensors(
    saver: PreTrainedModel, targets: dict[str, Tensor], saved: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Rename and join tensors by transformers' rules. One that fits no target keeps its name."""
    rules = get_model_conversion_mapping(saver)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converted: dict[str, Tensor] = {}
    groups: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in saved.items():
        target, pattern = rename_source_key(key, renamings, converters)
        if target not in targets or pattern is None:
            converted[target if target in targets else key] = tensor
        else:
            index = next(i for i, rule in enumerate(converters) if pattern in rule.source_patterns)
            groups[target, index][key] = tensor
    for (target, index), pieces in groups.items():
        converter = copy.deepcopy(converters[index])
        if any("*" in pattern for pattern in converter.source_patterns):
            # A shard of the checkpoint may hold only some experts. The others keep their values.
            current = full_tensor(targets[target]).to(next(iter(pieces.values())).device)
            pieces = revert_weight_conversion(saver, {target: current}) | pieces
        for key in sorted(pieces, key=dot_natural_key):
            if pattern := rename_source_key(key, renamings, converters)[1]:
                converter.add_tensor(target, key, pattern, pieces[key])
        for name, result in converter.convert(target, model=saver, config=saver.config).items():
            converted[name] = result[0] if isinstance(result, list) else result
    return converted
