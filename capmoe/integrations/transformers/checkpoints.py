"""`save_pretrained` of a converted or upcycled model, and `load_state_dict` of what it wrote."""

import copy
import inspect
import json
import os
import warnings
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from capmoe.core.files import write_atomically
from capmoe.core.ranks import full_tensor, writing_together
from capmoe.integrations.transformers import adapters, folders, settings, twins
from capmoe.integrations.transformers.blocks import router_name
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.router import BIAS, Router

PATIENCE = timedelta(minutes=5)


def is_sharded(model: Any) -> bool:
    return any(not layer.dispatcher.is_local for layer in layers_in(model))


def whole(tensor: Any, keep: bool = True) -> Any:
    """A sharded tensor, gathered to the CPU. Every rank calls this; only one need `keep` it."""
    if not hasattr(tensor, "device_mesh"):
        return tensor
    return full_tensor(tensor).to("cpu" if keep else "meta")


def sharded_like(weight: Any, values: Tensor) -> Tensor:
    """`values` are the same on every rank. Only this rank's share goes to its device."""
    if not hasattr(weight, "device_mesh") or hasattr(values, "device_mesh"):
        return values
    from torch.distributed.tensor import DTensor, distribute_tensor

    layout = weight.device_mesh, weight.placements
    if any(getattr(placement, "dim", 0) for placement in weight.placements):  # FSDP's choice
        return distribute_tensor(values, *layout, src_data_rank=None)
    rows = distribute_tensor(torch.arange(len(values)), *layout, src_data_rank=None).to_local()
    share = values[rows.to(values.device)].to(weight.device)
    return DTensor.from_local(share, *layout, shape=weight.shape, stride=weight.stride())


class Save:
    """A model's `save_pretrained`. With sharded experts, every rank calls it."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def __wrapped__(self) -> Any:
        return type(self.model).save_pretrained.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model, call = self.model, inspect.signature(self.__wrapped__).bind(*args, **kwargs)
        given = call.arguments
        state = given.get("state_dict")
        if state is None and is_sharded(model):
            _wait_for_every_rank()
            writes = dist.get_rank() == 0
            state = {key: whole(each, writes) for key, each in model.state_dict().items()}
            with writing_together():
                if writes:
                    given["state_dict"] = state
                    self(*call.args, **call.kwargs)
            return
        folder = Path(given["save_directory"])
        writes = given.get("is_main_process", True) and _is_first_on_its_node()
        if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            _refuse_to_push(given, "adapter")
            self.__wrapped__(*call.args, **call.kwargs)
            if writes:
                adapters.add_record(model, folder, adapters.describe(model))
            return
        state = dict(model.state_dict() if state is None else state)
        record, twin = settings.describe(model, state), twins.twin_of(model)
        if twin is not None:
            state = _fetched(model, state) | twins.shared_zeros(twin)
            record["is_twin"] = True
            del record["upcycled"]
            _note_stated_balance(record, twin.config)
            if twin.config.model_type == "qwen2_moe":
                warnings.warn(
                    "llama.cpp's converter drops norm_topk_prob for a Qwen2-MoE, so a GGUF file "
                    "that it makes of this checkpoint would give other outputs",
                    stacklevel=2,
                )
        elif "upcycled" in record:
            _check_describable(model)
            _refuse_to_push(given, "upcycled model")
            state |= {key: torch.zeros(1) for key in _stoppers(model)}
            given["save_original_format"] = False
        given["state_dict"], config = state, (twin or model).config
        if writes:  # it was written for the weights that these replace
            (folder / settings.FILE).unlink(missing_ok=True)
        setattr(config, settings.KEY, record)
        try:
            (self.__wrapped__ if twin is None else twin.save_pretrained)(*call.args, **call.kwargs)
        finally:
            delattr(config, settings.KEY)
        if writes and "upcycled" in record:
            renamed = {"model_type": folders.UPCYCLED_TYPE, "architectures": ["UpcycledByCapmoe"]}
            text = json.dumps(folders.read_config(folder) | renamed, indent=2)
            write_atomically(folder / "config.json", text.encode())


def _note_stated_balance(record: settings.Record, config: Any) -> None:
    """So that a coefficient that someone gives the twin later wins over the saved weights."""
    stated = twins.balance_weight_for(
        config.router_aux_loss_coef, config.num_experts_per_tok, len(record["layers"])
    )
    for layer in record["layers"].values():
        layer.setdefault("replaces", {})["balance_weight"] = stated


def _is_first_on_its_node() -> bool:
    return not dist.is_initialized() or int(os.environ.get("LOCAL_RANK", dist.get_rank())) == 0


def _wait_for_every_rank() -> None:
    try:
        dist.barrier(async_op=True).wait(PATIENCE)
    except RuntimeError as error:
        raise RuntimeError(
            "this model's experts are on all ranks, and not every rank has called save_pretrained: "
            "a Trainer calls it on one, so use prepare_trainer(trainer)"
        ) from error


def _refuse_to_push(given: dict[str, Any], what: str) -> None:
    """Such a folder is finished only after transformers has written it, and uploaded it."""
    if given.get("push_to_hub"):
        raise ValueError(f"upload this {what} with model.push_to_hub, or save it first")


def _fetched(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A twin has no hooks with which to fetch offloaded tensors."""
    if not any(tensor.is_meta for tensor in state.values()):
        return state
    from accelerate.utils.modeling import get_state_dict_offloaded_model

    fetched = get_state_dict_offloaded_model(model)
    state = {key: fetched[key] for key in state}
    return state | {key: state[own] for key, own in model.all_tied_weights_keys.items()}


def _stoppers(model: Any) -> list[str]:
    """Keys of the dense MLPs. Saved with a wrong shape, they stop the dense class from loading."""
    return [
        f"{name}.{getattr(layer, 'dense_projections', ['down_proj'])[-1]}.weight"
        for name, layer in twins.upcycled_layers(model).items()
    ]


def _check_describable(model: Any) -> None:
    for name, layer in twins.upcycled_layers(model).items():
        if type(layer.gate) is not Router or not hasattr(layer.experts, "weights"):
            raise ValueError(
                f"a checkpoint cannot describe {name}, whose router or experts were replaced or "
                "wrapped: merge any adapter first, or save the state dict"
            )


def accept_saved_keys(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A checkpoint has a tensor for each expert, under other names. The Trainer loads it raw."""
    own = model.state_dict()
    for name, layer in moe_layers(model).items():  # a layer takes a bias that it does not yet have
        if layer.has_logits and not layer.choice_bias:
            own[f"{name}.{router_name(layer)}.{BIAS}"] = torch.empty(0)
    strange = [key for key in state if key.startswith(prefix) and key[len(prefix) :] not in own]
    if strange:
        twin = twins.twin_of(model)
        unused = _stoppers(model) if twin is None else twins.shared_zeros(twin)
        given = {key[len(prefix) :]: state.pop(key) for key in strange}
        given = {key: tensor for key, tensor in given.items() if key not in unused}
        converted = renamed_as_loaded(model if twin is None else twin, own, given)
        state.update({prefix + key: tensor for key, tensor in converted.items()})
    if is_sharded(model):
        for key in own.keys() & {key.removeprefix(prefix) for key in state}:
            state[prefix + key] = sharded_like(own[key], state[prefix + key])


def renamed_as_loaded(
    saver: Any, own: dict[str, Tensor], given: dict[str, Tensor]
) -> dict[str, Tensor]:
    """By transformers' own rules. What they do not turn into one of `own` stays as it is."""
    rules = get_model_conversion_mapping(saver)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings: list[Any] = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    found: dict[str, Tensor] = {}
    groups: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in given.items():
        target, pattern = rename_source_key(key, renamings, converters)
        if target not in own or pattern is None:
            found[target if target in own else key] = tensor
        else:
            rule = next(i for i, each in enumerate(converters) if pattern in each.source_patterns)
            groups[target, rule][key] = tensor
    for (target, rule), pieces in groups.items():
        converter = copy.deepcopy(converters[rule])
        if any("*" in pattern for pattern in converter.source_patterns):
            # A shard of the checkpoint may hold only some experts. The others stay as they are.
            device = next(iter(pieces.values())).device
            pieces = (
                revert_weight_conversion(saver, {target: whole(own[target]).to(device)}) | pieces
            )
        for key in sorted(pieces, key=dot_natural_key):
            if pattern := rename_source_key(key, renamings, converters)[1]:
                converter.add_tensor(target, key, pattern, pieces[key])
        for name, made in converter.convert(target, model=saver, config=saver.config).items():
            found[name] = made[0] if isinstance(made, list) else made
    return found
