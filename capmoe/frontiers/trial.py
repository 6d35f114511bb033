"""Running a model with other settings for a while, and leaving no trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capmoe._compat import compiler_is_loaded
from capmoe.core.options import Layout
from capmoe.core.records import Routed
from capmoe.core.stats import Stats
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.scope import LayerState

# One factor for all layers, or one for each layer's name. None is dropless.
Factors = float | Mapping[str, float | None] | None
# Gets a call's layer name, the leading shape of its input, and its slots.
Observer = Callable[[str, torch.Size, Tensor], None]


class OnDevices(NamedTuple):
    """A call, if each pool were a device's and every device had a batch like this one."""

    rows: Tensor  # [P]: the assignments that each pool kept
    sent_bytes: int
    buffer_bytes: int


class Counted(NamedTuple):
    name: str
    stats: Stats
    dropped_weight: Tensor
    device: OnDevices | None  # None without pools


def _dropped_weight(routed: Routed) -> Tensor:
    """The sum over tokens of the share of each token's scores that found no slot."""
    scores = routed.scores.abs()
    return (scores.where(routed.slots < 0, 0.0).sum(1) / scores.sum(1)).nan_to_num(0.0).sum()


def _on_devices(layer: MoE, stats: Stats, y: Tensor) -> OnDevices | None:
    """Sizes are those that need no host sync, as with `expert_parallel`'s `max_tokens`."""
    if (pools := layer.pools) is None or (call := layer.state.latest) is None:
        return None
    options, tokens, size = (
        layer.routing.resolve(layer.training, layer.state.scope().generating),
        len(call.routed.slots),
        layer.num_experts // pools,
    )
    rows = stats.load.view(pools, size).sum(1)
    if not options.dropless:
        rows = call.routed.offsets[::size].diff()
    row_bytes = layer.d_model * y.element_size()
    sent, most = options.max_message_sizes(tokens, Layout(layer.num_experts, pools))
    return OnDevices(rows, (pools - 1) * sent * row_bytes, pools * most * row_bytes)


@contextlib.contextmanager
def with_pools(model: nn.Module, pools: int | None) -> Iterator[None]:
    """None leaves the layers with their own."""
    with contextlib.ExitStack() as undo:
        for layer in moe_layers(model).values() if pools is not None else ():
            undo.callback(setattr, layer, "routing", layer.routing)
            layer.pools = pools
        yield


@contextlib.contextmanager
def trial(
    model: nn.Module,
    factors: Factors,
    *,
    causal: bool = False,
    untouched: bool = False,
    observe: Observer | None = None,
) -> Iterator[list[Counted]]:
    """Put the model in eval mode at these factors, and list every layer call.

    `causal` fills slots in token order, with no rerouting. `untouched` takes a calibration off.
    """
    calls: list[Counted] = []

    def note(name: str, layer: MoE, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        call = layer.state.latest
        assert call is not None
        y, stats = output if isinstance(output, Tensor) else output[0], call.stats()
        calls.append(
            Counted(name, stats, _dropped_weight(call.routed), _on_devices(layer, stats, y))
        )
        if observe is not None:
            slots, mask = call.routed.slots, layer.state.scope().mask
            if call.routed_padding and mask is not None:
                slots = slots.where(mask.reshape(-1, 1).to(slots.device), -1)
            observe(name, y.shape[:-1], slots)

    with contextlib.ExitStack() as undo:

        def change(module: nn.Module | LayerState, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for name, layer in moe_layers(model).items():
            factor = factors[name] if isinstance(factors, Mapping) else factors
            order = {"priority": "position", "reroute": 0} if causal else {}
            change(layer, "routing", layer.configured(eval_capacity_factor=factor, **order))
            change(layer.state, "has_warned_of_tiny_capacity", True)
            change(layer.state, "latest", None)
            if untouched:
                undo.enter_context(layer.expert_bias.without_calibration())
            undo.enter_context(layer.register_forward_hook(functools.partial(note, name)))
        if compiler_is_loaded():  # compiled code would skip the hooks, or recompile
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield calls
