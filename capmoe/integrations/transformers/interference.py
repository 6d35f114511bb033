"""What other libraries do to a model that would make its MoE layers wrong, or leave them out."""

import re
import warnings

from torch import nn
from transformers.pytorch_utils import Conv1D

from capmoe.layers.moe import MoE


def check(model: nn.Module, layers: list[MoE]) -> None:
    for layer in layers:
        for part in (layer, layer.experts):
            # A device map's hook calls the forward that it found.
            if "forward" in vars(part) and "_hf_hook" not in vars(part):
                raise RuntimeError(
                    f"another library has replaced the forward of a {type(part).__name__}, which "
                    "capmoe computes; with Liger, pass swiglu=False"
                )
    configs = vars(model).get("peft_config")
    if configs and not vars(model).get("_capmoe_saw_adapters"):
        vars(model)["_capmoe_saw_adapters"] = True
        for config in configs.values():
            _warn_of_lost_targets(model, config)
            _warn_of_lost_routers(layers)


def _warn_of_lost_targets(model: nn.Module, config: object) -> None:
    targets = getattr(config, "target_modules", None) or ()
    if any("experts" in name for name in getattr(config, "target_parameters", None) or ()):
        return
    lost = {
        projection
        for name, layer in model.named_modules()
        for projection in getattr(layer, "dense_projections", ())
        if _matches(targets, f"{name}.{projection}") or _all_beside_are_adapted(model, name)
    }
    if lost:
        warnings.warn(
            f"LoRA's targets {', '.join(sorted(lost))} do not reach upcycled experts: add "
            "target_parameters=['experts.gate_up_proj', 'experts.down_proj']",
            stacklevel=2,
        )


def _all_beside_are_adapted(model: nn.Module, name: str) -> bool:
    """As after "all-linear", which PEFT turns into the names of the modules that it finds."""
    parts = model.get_submodule(name.rpartition(".")[0]).named_modules()
    linears = [key for key, part in parts if isinstance(part, nn.Linear | Conv1D)]
    return bool(linears) and all("base_layer" in key or "lora_" in key for key in linears)


def _warn_of_lost_routers(layers: list[MoE]) -> None:
    for layer in layers:
        if getattr(layer, "has_random_router", False) and not hasattr(
            layer.gate, "modules_to_save"
        ):
            warnings.warn(
                "upcycled routers are random, and this adapter would be saved without them, so it "
                "could not be loaded or resumed: add modules_to_save=['mlp.gate']",
                stacklevel=2,
            )
            return


def _matches(targets: str | tuple[str, ...], name: str) -> bool:
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(f".{name}".endswith(f".{target}") for target in targets)
