"""What other libraries do to a model that would make its MoE layers wrong, or leave them out."""

import re
import warnings

from torch import nn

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


def _warn_of_lost_targets(model: nn.Module, config: object) -> None:
    targets = getattr(config, "target_modules", None) or ()
    if any("experts" in name for name in getattr(config, "target_parameters", None) or ()):
        return
    lost = {
        projection
        for name, layer in model.named_modules()
        for projection in getattr(layer, "dense_projections", ())
        if _matches(targets, f"{name}.{projection}")
    }
    if lost:
        warnings.warn(
            f"LoRA's targets {', '.join(sorted(lost))} do not reach upcycled experts: add "
            "target_parameters=['experts.gate_up_proj', 'experts.down_proj']",
            stacklevel=2,
        )


def _matches(targets: str | tuple[str, ...], name: str) -> bool:
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(f".{name}".endswith(f".{target}") for target in targets)
