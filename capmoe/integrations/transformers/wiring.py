"""What a transformers model must tell its MoE layers: which tokens are padding, and when it
generates."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.integrations.transformers import checkpoints, interference
from capmoe.layers.model import layers_in
from capmoe.layers.moe import MoE
from capmoe.layers.scope import scoped


def wire(model: nn.Module) -> None:
    """Safe to call again, after more layers have been added."""
    has_no_head = getattr(model, "base_model", None) is model
    for name, layer in model.named_modules():
        if isinstance(layer, MoE):
            layer.routes_padding = True  # so that a dropless model gives the original's outputs
            if hasattr(layer, "name_in_part"):
                vars(layer)["name_in_part"] = name if has_no_head else None
    module: Any
    for module in model.modules():
        layers = layers_in(module) if hasattr(module, "config") else []
        if layers and hasattr(type(module), "generate") and "generate" not in vars(module):
            module.generate = _Generate(module)
        if layers and _is_decoder(module):
            if (forward := vars(module).get("_capmoe_padding")) is None:
                forward = vars(module)["_capmoe_padding"] = module.forward = _MaskedForward(module)
            forward.layers = layers
        if layers and hasattr(module, "save_pretrained") and "save_pretrained" not in vars(module):
            module.save_pretrained = checkpoints.Save(module)
            module.register_load_state_dict_pre_hook(checkpoints.accept_saved_keys)


def _is_decoder(module: nn.Module) -> bool:
    """The innermost model that takes token ids: only there is the mask's shape the layers'."""

    def takes_tokens(part: nn.Module) -> bool:
        return hasattr(part, "config") and {"input_ids", "attention_mask"} <= set(_arguments(part))

    inner = (part for part in module.modules() if part is not module)
    return takes_tokens(module) and not any(
        takes_tokens(part) and layers_in(part) for part in inner
    )


def _arguments(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def masked_as_called(
    arguments: tuple[str, ...], layers: list[MoE], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """A block with a decoder call's own mask. Without one, a `padding_mask` around it applies."""
    given = {**dict(zip(arguments, args, strict=False)), **kwargs}
    tokens = given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    cache = given.get("cache", given.get("past_key_values"))
    mask = _real_tokens(given.get("attention_mask"), tokens, cache)
    return contextlib.nullcontext() if mask is None else scoped(layers, mask=mask)


class _MaskedForward:
    """A decoder's `forward` inside its mask. Hooks would not end the block after a Ctrl-C."""

    def __init__(self, decoder: nn.Module) -> None:
        self.decoder, self.arguments = decoder, _arguments(decoder)
        self.replaced: Callable[..., Any] | None = vars(decoder).get("forward")  # by a device map
        self.layers: list[MoE] = []

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or type(self.decoder).forward.__get__(self.decoder)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own_mask = masked_as_called(self.arguments, self.layers, args, kwargs)
        if not torch.compiler.is_compiling():
            interference.check(self.decoder, self.layers)
        # Continuous batching decodes in a thread of its own, outside of `generate`.
        is_paged = "write_index" in kwargs
        with own_mask, scoped(self.layers if is_paged else [], generating=True):
            if self.replaced is not None:
                return self.replaced(*args, **kwargs)
            return type(self.decoder).forward(self.decoder, *args, **kwargs)


def _real_tokens(mask: Any, tokens: Tensor | None, cache: Any) -> Tensor | None:
    """From any form of mask that transformers hands to a decoder."""
    if isinstance(mask, dict):  # one for each kind of attention
        mask = next((each for each in mask.values() if each is not None), None)
    if not hasattr(mask, "shape") or tokens is None or tokens.dim() < 2:
        return None
    (batch, length), keys = tokens.shape[:2], mask.shape[-1]
    queries = places = torch.arange(length, device=tokens.device)
    if not hasattr(cache, "get_seq_length"):  # continuous batching's, which packs and does not pad
        cache = None
    if keys > length and cache is not None:  # it covers cached tokens, and perhaps those to come
        seen = torch.as_tensor(cache.get_seq_length(), device=tokens.device)
        places = queries + seen.clamp(max=keys - length)  # a sliding window has let some go
    if len(mask.shape) == 2:
        return (mask if keys <= length else mask.index_select(1, places.to(mask.device))) != 0
    if len(mask.shape) != 4 or mask.shape[2] != length or (keys != length and cache is None):
        return None
    # A real token attends to itself.
    if not isinstance(mask, Tensor):  # flex attention's
        rows = torch.arange(batch, device=tokens.device)[:, None]
        return mask.mask_mod(rows, rows * 0, queries, places).expand(batch, -1)
    own = mask[:, 0, queries.to(mask.device), places.to(mask.device)].expand(batch, -1)
    return own > torch.finfo(torch.float16).min / 8 if own.is_floating_point() else own != 0


class _Generate:
    """A model's `generate`, at its layers' `eval_capacity_factor` if that is a number, and
    otherwise dropless: in training mode too, and for the prompt as for each new token."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @property
    def __wrapped__(self) -> Any:
        return type(self.model).generate.__get__(self.model)  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        models = [self.model, *(each for each in kwargs.values() if isinstance(each, nn.Module))]
        # An assistant's draft is generation too.
        layers = [layer for model in models for layer in layers_in(model)]
        configs = (kwargs.get("generation_config"), *args[1:2], self.model.generation_config)
        stated = (kwargs.get("num_beams"), *(getattr(each, "num_beams", None) for each in configs))
        with scoped(layers, generating=True, beam_search=next(filter(None, stated), 1) > 1):
            return self.__wrapped__(*args, **kwargs)


class PaddingHooks:
    """The pair of hooks on the decoder of a model of 0.1.0.

    They serve its first call, and then give way to what `convert` installs today.
    """

    arguments: tuple[str, ...]
    layers: list[Any]

    def enter(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.block = masked_as_called(self.arguments, self.layers, args, kwargs)
        self.block.__enter__()

    def exit(self, decoder: nn.Module, *_: object) -> None:
        self.block.__exit__(None, None, None)
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = vars(decoder)[kind]
            for key in [key for key in hooks if getattr(hooks[key], "__self__", None) is self]:
                del hooks[key]
        del vars(decoder)["_capmoe_padding"]
        wire(decoder)
