"""What a transformers model must tell its MoE layers: which tokens are padding, and when it
generates."""

import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.layers.moe import MoE
from capmoe.layers.padding import Block

_COUNTING = threading.Lock()


def _layers(model: nn.Module) -> list[MoE]:
    return [module for module in model.modules() if isinstance(module, MoE)]


def wire(model: nn.Module) -> None:
    """Safe to call again, after more layers have been added."""
    for layer in _layers(model):
        layer._mirrors_original = True
    for module in model.modules():
        layers = _layers(module) if hasattr(module, "config") else []
        if layers and hasattr(type(module), "generate") and "generate" not in vars(module):
            module.generate = _Generate(module)  # type: ignore[assignment]
        if layers and _is_decoder(module):
            if not hasattr(module, "_capmoe_padding"):
                module._capmoe_padding = _Padding(module)  # type: ignore[assignment]
            module._capmoe_padding.layers = layers  # type: ignore[union-attr]


def _is_decoder(module: nn.Module) -> bool:
    """The innermost model that takes token ids: only there is the mask's shape the layers'."""

    def takes_tokens(part: nn.Module) -> bool:
        return hasattr(part, "config") and {"input_ids", "attention_mask"} <= set(_arguments(part))

    inner = (part for part in module.modules() if part is not module)
    return takes_tokens(module) and not any(takes_tokens(part) and _layers(part) for part in inner)


def _arguments(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


class _Padding:
    """`padding_mask` around each call of a decoder, as a pair of hooks."""

    def __init__(self, decoder: nn.Module) -> None:
        self.arguments = _arguments(decoder)
        self.layers: list[MoE] = []
        decoder.register_forward_pre_hook(self.enter, with_kwargs=True)
        decoder.register_forward_hook(self.exit, always_call=True)

    def enter(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(self.arguments, args, strict=False)), **kwargs}
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        cache = given.get("cache", given.get("past_key_values"))
        mask = _real_tokens(given.get("attention_mask"), tokens, cache)
        if mask is None and (outer := self.layers[0]._masks.own_block()) is not None:
            mask = outer.mask
        block = Block.open(mask)
        for layer in self.layers:
            layer._masks.enter(block)

    def exit(self, *_: object) -> None:
        for layer in self.layers:
            layer._masks.exit(layer._latest)


def _real_tokens(mask: object, tokens: Tensor | None, cache: Any) -> Tensor | None:
    if not isinstance(mask, Tensor) or tokens is None or tokens.dim() < 2:
        return None
    batch, length = tokens.shape[:2]
    if mask.dim() == 2:
        if mask.shape[1] > length:  # it covers the cached tokens too, and perhaps those to come
            seen = 0 if cache is None else cache.get_seq_length()
            places = torch.arange(length, device=mask.device) + seen
            mask = mask.index_select(1, places.clamp(max=mask.shape[1] - 1))
        return mask != 0
    if mask.dim() == 4 and mask.shape[2] == mask.shape[3]:  # a real token attends to itself
        own = mask[:, 0].diagonal(dim1=1, dim2=2).expand(batch, -1)
        return own > torch.finfo(torch.float16).min / 8 if own.is_floating_point() else own != 0
    return None


class _Generate:
    """A model's `generate`, at its layers' `eval_capacity_factor` if that is a number, and
    otherwise dropless: in training mode too, and for the prompt as for each new token."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @property
    def __wrapped__(self) -> Any:
        return type(self.model).generate.__get__(self.model)  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layers = _layers(self.model)
        _count_generation(layers, 1)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _count_generation(layers, -1)


def _count_generation(layers: list[MoE], change: int) -> None:
    with _COUNTING:
        for layer in layers:
            layer._generating += change
