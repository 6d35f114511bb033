"""`save_pretrained` of a converted or upcycled model, and `load_state_dict` of what it wrote."""

import copy
import inspect
import json
import os
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from capmoe.core.files import write_atomically
from capmoe.integrations.transformers import settings_file, twins
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS, Router

UPCYCLED_TYPE = "upcycled_by_capmoe"


def is_sharded(model: Any) -> bool:
    return any(not layer.dispatcher.is_local for layer in layers_in(model))


def whole(tensor: Any, keep: bool = True) -> Any:
    """A sharded tensor, gathered to the CPU. Every rank calls this; only one need `keep` it."""
    if not hasattr(tensor, "device_mesh"):
        return tensor
    return tensor.full_tensor().to("cpu" if keep else "meta")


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
            _refuse_inside_trainer()
            writes = dist.get_rank() == 0
            state = {key: whole(each, writes) for key, each in model.state_dict().items()}
            if writes:
                given["state_dict"] = state
                self(*call.args, **call.kwargs)
            dist.barrier()
            return
        folder, twin, upcycled = Path(given["save_directory"]), None, None
        if not getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            state = dict(model.state_dict() if state is None else state)
            for key in _added_biases(model):
                state.pop(key, None)
            if (twin := twins.twin_of(model)) is not None:
                if any(tensor.is_meta for tensor in state.values()):  # its twin has no hooks
                    from accelerate.utils.modeling import get_state_dict_offloaded_model

                    fetched = get_state_dict_offloaded_model(model)
                    state = {key: fetched[key] for key in state}
                    state |= {key: state[own] for key, own in model.all_tied_weights_keys.items()}
                state |= twins.shared_zeros(twin)
            elif twins.upcycled_layers(model):
                state |= {key: torch.zeros(1) for key in _stoppers(model)}
                upcycled, given["save_original_format"] = _description(model), False
            given["state_dict"] = state
        if upcycled is not None and given.get("push_to_hub"):
            raise ValueError("save this upcycled model first, and then upload its folder")
        (self.__wrapped__ if twin is None else twin.save_pretrained)(*call.args, **call.kwargs)
        if given.get("is_main_process", True) and _is_first_on_its_node():
            settings_file.write(model, folder, upcycled)
            if upcycled is not None:
                config = json.loads((folder / "config.json").read_bytes())
                config |= {"model_type": UPCYCLED_TYPE, "architectures": ["UpcycledByCapmoe"]}
                write_atomically(folder / "config.json", json.dumps(config, indent=2).encode())


def _is_first_on_its_node() -> bool:
    return not dist.is_initialized() or int(os.environ.get("LOCAL_RANK", dist.get_rank())) == 0


def _refuse_inside_trainer() -> None:
    """It saves on one rank, which would wait for the others for ever."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "transformers.trainer" in modules:
        raise RuntimeError(
            "a Trainer saves on one rank, and this model's experts are on all of them: call "
            "capmoe.integrations.transformers.prepare_trainer(trainer) before training"
        )


def refuse_a_dense_checkpoint() -> None:
    """If only a part of a model was upcycled, the whole has its own `save_pretrained` still."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is PreTrainedModel.save_pretrained.__code__:
            if "save_pretrained" not in vars(saver := frame.f_locals["self"]):
                raise RuntimeError(
                    f"only a part of this {type(saver).__name__} was given to upcycle, so it would "
                    "be saved as a dense model: call convert on the whole of it first, or give "
                    "upcycle the whole and `within`"
                )
            return


def _added_biases(model: Any) -> list[str]:
    """Those that would stop plain transformers from loading a converted model."""
    layers = [name for name, x in moe_layers(model).items() if settings_file.has_added_bias(x)]
    layers = [name for name in layers if name not in twins.upcycled_layers(model)]
    prefixes = tuple(f"{name}." for name in layers)
    return [key for key, _ in model.named_buffers() if key.startswith(prefixes) and BIAS in key]


def _stoppers(model: Any) -> list[str]:
    """Keys of the dense MLPs. Saved with a wrong shape, they stop the dense class from loading."""
    return [
        f"{name}.{getattr(layer, 'dense_projections', ['down_proj'])[-1]}.weight"
        for name, layer in twins.upcycled_layers(model).items()
    ]


def _description(model: Any) -> dict[str, Any]:
    def arguments(name: str, layer: MoE) -> dict[str, Any]:
        if type(layer.gate) is not Router or not hasattr(layer.experts, "weights"):
            raise ValueError(
                f"a checkpoint cannot describe {name}, whose router or experts were replaced or "
                "wrapped: merge any adapter first, or save the state dict"
            )
        return {"num_experts": layer.num_experts, **settings_file.routing_of(layer)}

    layers = {name: arguments(name, layer) for name, layer in twins.upcycled_layers(model).items()}
    return {"model_type": model.config.model_type, "class": type(model).__name__, "layers": layers}


def accept_saved_keys(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A checkpoint has a tensor for each expert, under other names. The Trainer loads it raw."""
    own = model.state_dict()
    strange = [key for key in state if key.startswith(prefix) and key[len(prefix) :] not in own]
    if strange:
        twin = twins.twin_of(model)
        unused = _stoppers(model) if twin is None else twins.shared_zeros(twin)
        given = {key[len(prefix) :]: state.pop(key) for key in strange}
        given = {key: tensor for key, tensor in given.items() if key not in unused}
        converted = _converted(model if twin is None else twin, own, given)
        state.update({prefix + key: tensor for key, tensor in converted.items()})
    if is_sharded(model):
        for key in own.keys() & {key.removeprefix(prefix) for key in state}:
            state[prefix + key] = sharded_like(own[key], state[prefix + key])


def _converted(saver: Any, own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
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
