"""The wrappers and hooks that capmoe adds to a transformers model.

They tell the MoE layers which tokens are padding and when the model generates, and they make
checkpoints hold the layers' settings. Each is an object, so that it is copied with its model.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, PreTrainedModel, StoppingCriteriaList

from capmoe.core.pickling import Pickled
from capmoe.integrations.transformers import saving
from capmoe.integrations.transformers.modules import Upcycled
from capmoe.layers.model import layers_in
from capmoe.layers.moe import MoE
from capmoe.layers.scope import Generation, scoped


def install_hooks(model: PreTrainedModel) -> None:
    """This can be called again after more layers have been added."""
    has_no_head = getattr(model, "base_model", None) is model
    for name, module in model.named_modules():
        if isinstance(module, MoE):
            module.routes_padding = True  # so that a dropless model gives the original's outputs
        if isinstance(module, Upcycled):
            module.origin = replace(module.origin, name_in_part=name if has_no_head else None)
    for module in model.modules():
        if not (hasattr(module, "config") and (layers := layers_in(module))):
            continue
        if hasattr(type(module), "generate") and "generate" not in vars(module):
            module.generate = Generate(module)
        if _is_decoder(module):
            if (forward := vars(module).get("_capmoe_padding")) is None:
                forward = vars(module)["_capmoe_padding"] = module.forward = DecoderForward(module)
            forward.layers = layers
        if hasattr(module, "save_pretrained") and "save_pretrained" not in vars(module):
            module.save_pretrained = SavePretrained(module)
            module.register_load_state_dict_pre_hook(LOAD_HOOK)


def _is_decoder(module: nn.Module) -> bool:
    """Whether this is the innermost model that takes token ids, whose mask fits the layers."""

    def takes_tokens(model: nn.Module) -> bool:
        return hasattr(model, "config") and {"input_ids", "attention_mask"} <= {*_arguments(model)}

    inner = (child for child in module.modules() if child is not module)
    return takes_tokens(module) and not any(takes_tokens(x) and layers_in(x) for x in inner)


def _arguments(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


class _Method(Pickled):
    """A replacement for the model's method of this `name`. It shows the original's signature."""

    name: str

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return getattr(type(self.model), self.name).__get__(self.model)


class Generate(_Method):
    """Generation is dropless, in training mode too, unless `eval_capacity_factor` is a number."""

    name = "generate"

    def __call__(self, *args: object, **kwargs: Any) -> object:
        assistants = [value for value in kwargs.values() if isinstance(value, nn.Module)]
        layers = [layer for model in (self.model, *assistants) for layer in layers_in(model)]
        outer = layers[0].state.scope().generation or Generation()  # as in BLIP-2, or an assistant
        is_plain = not assistants and outer.is_replayable and outer.steps_since_end is None
        vars(self.model).setdefault(GetStoppingCriteria.name, GetStoppingCriteria(self.model))
        with scoped(layers, generating=True, generation=Generation(is_plain)):
            return self.__wrapped__(*args, **kwargs)


class GetStoppingCriteria(_Method):
    """Wraps `generate`'s stopping criteria, to record which rows have finished."""

    name = "_get_stopping_criteria"

    def __call__(self, generation_config: GenerationConfig, *args: object, **kwargs: object) -> Any:
        criteria: Any = self.__wrapped__(generation_config, *args, **kwargs)
        generation = layers_in(self.model)[0].state.scope().generation or Generation()
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # or rows go on

        class WatchedCriteria(StoppingCriteriaList):
            def __call__(self, *args: object, **kwargs: object) -> Tensor:
                is_done, steps = super().__call__(*args, **kwargs), generation.steps_since_end
                steps = torch.zeros_like(is_done, dtype=torch.int64) if steps is None else steps
                generation.steps_since_end = steps + (is_done & pads | (steps > 0))
                return is_done

        is_plain = generation_config.get_generation_mode() in ("greedy_search", "sample")
        is_plain &= generation.is_replayable
        generation.is_replayable = is_plain and generation_config.guidance_scale in (None, 1)
        return WatchedCriteria(criteria) if is_plain else criteria


class SavePretrained(_Method):
    name = "save_pretrained"

    def __call__(self, *args: object, **kwargs: object) -> None:
        call = inspect.signature(self.__wrapped__).bind(*args, **kwargs)
        saving.save_pretrained(self.model, call)


class LoadHook(Pickled):
    """Lets `load_state_dict` take a checkpoint's raw tensors, as the Trainer passes them."""

    def __call__(
        self, model: PreTrainedModel, state: dict[str, Tensor], prefix: str, *_: object
    ) -> None:
        saving.restore_state_dict(model, state, prefix)


LOAD_HOOK = LoadHook()


class DecoderForward(Pickled):
    """A decoder's `forward` in the scope of its mask. Hooks would not close that after a Ctrl-C."""

    def __init__(self, decoder: nn.Module) -> None:
        self.decoder, self.arguments = decoder, _arguments(decoder)
        self.replaced: Callable[..., object] | None = vars(decoder).get("forward")  # a device map's
        self.layers: list[MoE] = []

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.replaced or type(self.decoder).forward.__get__(self.decoder)

    def scope(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> contextlib.AbstractContextManager[None]:
        """The scope of one call. If the call has no mask, a `padding_mask` around it applies."""
        inputs: dict[str, Any] = {**dict(zip(self.arguments, args, strict=False)), **kwargs}
        tokens = inputs.get("input_ids")
        tokens = inputs.get("inputs_embeds") if tokens is None else tokens
        cache = inputs.get("cache", inputs.get("past_key_values"))
        mask = _real_tokens(inputs.get("attention_mask"), tokens, cache)
        generation = self.layers[0].state.scope().generation if self.layers else None
        if generation is not None and tokens is not None:
            mask = _without_finished_rows(mask, tokens, generation)
        changes: dict[str, object] = {} if mask is None else {"mask": mask}
        positions = inputs.get("position_ids")
        if positions is not None and any(x.routing.balance == "sequence" for x in self.layers):
            if positions.dim() == 2:
                changes["position_ids"] = positions.clone()
            elif len(positions) == 4:  # M-RoPE puts the text's positions before its three axes
                changes["position_ids"] = positions[0].clone()
        if "write_index" in kwargs:  # continuous batching decodes in its own thread
            changes["generating"] = True
        return scoped(self.layers if changes else [], **changes)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            _check_other_libraries(self.decoder, self.layers)
        with self.scope(args, kwargs):
            if self.replaced is not None:
                return self.replaced(*args, **kwargs)
            return type(self.decoder).forward(self.decoder, *args, **kwargs)


def _without_finished_rows(
    mask: Tensor | None, tokens: Tensor, generation: Generation
) -> Tensor | None:
    """After EOS, `generate` feeds pad tokens that the attention mask does not hide."""
    steps, (rows, length) = generation.steps_since_end, tokens.shape[:2]
    if steps is not None and (rows, length) != (len(steps), 1):
        generation.is_replayable = False  # there is no cache, or a logits processor runs the model
    if steps is None or rows != len(steps):
        return mask
    ends = length - steps.to(tokens.device)
    is_running = torch.arange(length, device=tokens.device) < ends[:, None]
    return is_running if mask is None else mask & is_running.to(mask.device)


def _real_tokens(mask: Any, tokens: Tensor | None, cache: Cache | None) -> Tensor | None:
    """A [batch, length] mask of the real tokens, from any mask that transformers passes."""
    if isinstance(mask, dict):  # there is a mask for each kind of attention
        mask = next((value for value in mask.values() if value is not None), None)
    if not hasattr(mask, "shape") or tokens is None or tokens.dim() < 2:
        return None
    (batch, length), keys = tokens.shape[:2], mask.shape[-1]
    queries = positions = torch.arange(length, device=tokens.device)
    if not hasattr(cache, "get_seq_length"):  # continuous batching packs, and does not pad
        cache = None
    if keys > length and cache is not None:  # the mask also covers cached and future tokens
        seen = torch.as_tensor(cache.get_seq_length(), device=tokens.device)
        positions = queries + seen.clamp(max=keys - length)  # a sliding window evicts tokens
    if len(mask.shape) == 2:
        return (mask if keys <= length else mask.index_select(1, positions.to(mask.device))) != 0
    if len(mask.shape) != 4 or mask.shape[2] != length or (keys != length and cache is None):
        return None
    # In a 4-D mask, a real token is one that attends to itself.
    if not isinstance(mask, Tensor):  # this is flex attention's BlockMask
        rows = torch.arange(batch, device=tokens.device)[:, None]
        return mask.mask_mod(rows, rows * 0, queries, positions).expand(batch, -1)
    diagonal = mask[:, 0, queries.to(mask.device), positions.to(mask.device)].expand(batch, -1)
    if diagonal.is_floating_point():
        return diagonal > torch.finfo(torch.float16).min / 8
    return diagonal != 0


def _check_other_libraries(decoder: nn.Module, layers: list[MoE]) -> None:
    """Refuse a patched `forward`. At the first training pass, warn if LoRA missed the experts."""
    for layer in layers:
        for module in (layer, layer.experts):
            # A device map's hook is harmless, since it calls the forward that it replaced.
            if "forward" in vars(module) and "_hf_hook" not in vars(module):
                raise RuntimeError(
                    f"another library has replaced the forward of a {type(module).__name__}, which "
                    "capmoe computes; with Liger, pass swiglu=False"
                )
    if decoder.training and torch.is_grad_enabled() and "_capmoe_has_trained" not in vars(decoder):
        vars(decoder)["_capmoe_has_trained"] = True
        upcycled = [layer.experts for layer in layers if isinstance(layer, Upcycled)]
        if upcycled and is_trainable(decoder) and not any(map(is_trainable, upcycled)):
            warnings.warn(
                "this model trains, but none of its upcycled experts does. LoRA's target_modules "
                "do not reach them: add target_parameters=['experts.gate_up_proj', "
                "'experts.down_proj']",
                stacklevel=2,
            )


def is_trainable(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


class ReleasedPaddingHooks(DecoderForward):
    """The two hooks on a decoder that 0.1.0 pickled. After one call, today's hooks replace them."""

    def enter(self, _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.open_scope = self.scope(args, kwargs)
        self.open_scope.__enter__()

    def exit(self, decoder: nn.Module, *_: object) -> None:
        self.open_scope.__exit__(None, None, None)
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = vars(decoder)[kind]
            for key in [key for key in hooks if getattr(hooks[key], "__self__", None) is self]:
                del hooks[key]
        del vars(decoder)["_capmoe_padding"]
        install_hooks(decoder)
