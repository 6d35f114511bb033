"""What a trainer optimizes: one balance loss, and a reference that is the policy at step 0."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from capmoe.core.config import OPTIONS
from capmoe.integrations.transformers import adapters, checkpoints
from capmoe.integrations.transformers.twins import balance_weight_for
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.router import active_router


def keeps_its_routers(model: nn.Module) -> bool:
    """Then capmoe sees no logits, and the balance loss is the model's own."""
    return all(not layer.has_logits for layer in layers_in(model))


def _wants_balance(model: nn.Module) -> bool:
    return any(layer.balance_weight for layer in layers_in(model))


def take_over_balancing(trainer: Any) -> None:
    """TRL's trainers add transformers' balance loss. Where the layers have one, theirs is off."""
    layers = moe_layers(trainer.model)
    if keeps_its_routers(trainer.model):
        asked = getattr(trainer.args, "router_aux_loss_coef", None)
        if hasattr(trainer, "aux_loss_enabled") and asked is None:
            trainer.aux_loss_enabled &= _wants_balance(trainer.model)
        return
    if hasattr(trainer, "aux_loss_enabled"):
        trainer.aux_loss_enabled = False
    if (asked := getattr(trainer.args, "router_aux_loss_coef", None)) is None:
        return
    weights = {
        layer: balance_weight_for(asked, layer.top_k, len(layers))
        for layer in layers.values()
        if layer.has_logits
    }
    for layer, weight in weights.items():
        default = getattr(layer, "stated", {}).get(
            "balance_weight", OPTIONS["balance_weight"].default
        )
        if layer.balance_weight not in (weight, default):
            raise ValueError(
                f"the trainer has router_aux_loss_coef={asked}, and the layers have "
                f"balance_weight={layer.balance_weight}: give only one of them"
            )
    for layer, weight in weights.items():
        layer.balance_weight = weight


@contextlib.contextmanager
def with_one_balance_loss(trainer: Any) -> Iterator[None]:
    """A model adds a balance loss of its own if its config has `output_router_logits`."""
    model = adapters.base_of(trainer.model)
    config = model.config.get_text_config() if hasattr(model, "config") else None
    if config is None or not hasattr(config, "output_router_logits"):
        yield
        return
    before = config.output_router_logits
    left_to_trl = hasattr(trainer, "aux_loss_enabled")
    wanted = keeps_its_routers(model) and _wants_balance(model) and not left_to_trl
    config.output_router_logits = wanted
    try:
        yield
    finally:
        config.output_router_logits = before


def trains_its_router(layer: MoE) -> bool:
    """Not by an adapter alone, whose base would no longer be the model that it started from."""
    router = active_router(layer.gate) or layer.gate
    return any(weight.requires_grad for weight in router.parameters())


def align_reference(trainer: Any, steps_frozen_biases: bool) -> bool:
    """For a trainer that compares two passes. Returns whether it copied the policy."""
    kind, policy, reference = type(trainer).__name__, trainer.model, trainer.ref_model
    for model in (policy, reference):
        for layer in layers_in(model) if model is not None else ():
            if not all(layer.routing.resolve(training).dropless for training in (True, False)):
                raise ValueError(
                    f"a {kind} compares the log-probabilities of two passes, and under a capacity "
                    "those depend on the rest of the batch: make the model dropless with "
                    "convert(model), and choose a capacity after training"
                )
    if reference is None:
        frozen = (x.choice_bias and not trains_its_router(x) for x in layers_in(policy))
        if steps_frozen_biases and adapters.base_of(policy) is not policy and any(frozen):
            raise ValueError(
                f"a {kind}'s reference is the model without its adapter, and bias_rate would "
                "change that: leave bias_rate out, or put the routers in modules_to_save"
            )
        _copy_biases_to_reference_adapter(policy)
        return False
    # TRL has loaded the policy's checkpoint anew, without capmoe and without any change since.
    base = adapters.base_of(policy)
    name = base.config.name_or_path
    loaded = trainer.accelerator.unwrap_model(reference)
    if layers_in(loaded) or loaded.config.name_or_path != name:
        return False
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or checkpoints.is_sharded(policy):
        raise ValueError(
            f"the {kind} has loaded its reference without capmoe's changes, and a sharded policy "
            "cannot be copied: pass a ref_model that was built as the policy was"
        )
    # In place, since the trainer and its callbacks hold the reference and have prepared it.
    parts = copy.deepcopy(dict(base.named_children()), {id(base): loaded})
    for child, part in parts.items():
        setattr(loaded, child, part)
    loaded.requires_grad_(False).eval()
    return True


def _copy_biases_to_reference_adapter(policy: nn.Module) -> None:
    """To tune an adapter further, TRL copies its parameters to one named "ref", but no buffer."""
    for module in policy.modules():
        copies = getattr(module, "modules_to_save", None)
        if isinstance(copies, nn.ModuleDict) and "ref" in copies and "default" in copies:
            for name, buffer in copies["default"].named_buffers():
                copies["ref"].get_buffer(name).copy_(buffer)
