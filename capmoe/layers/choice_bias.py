"""The one owner of a layer's choice bias, which is added to the scores for the choice alone."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from capmoe.layers.router import BIAS, HoldsBias, router_in
from capmoe.ops.tally import tally

if TYPE_CHECKING:
    from capmoe.layers.moe import MoE


@dataclass
class BiasState:
    """None of it is a buffer: DDP would overwrite one with rank 0's, and FSDP would cast it."""

    present: bool = False
    demand: Tensor | None = None  # the load since the last step
    last: Tensor | None = None  # the bias in fp32, as the last step left it
    calibrated: bool = False  # and not changed since
    uncalibrated: Tensor | None = None  # what a calibrated layer had before, if it had a bias


class Saved(NamedTuple):
    """By the numbers that the experts had before any placing."""

    value: Tensor | None
    calibrated: bool
    uncalibrated: Tensor | None


class ChoiceBias:
    """A view of a layer. The buffer stays where state dicts have it; see `_home`."""

    def __init__(self, layer: "MoE") -> None:
        self.layer, self.state = layer, layer.bias_state

    def _home(self) -> nn.Module | None:
        """The layer, as in MiniMax-M2; or its router; or `balancer`, beside a user's own router."""
        layer = self.layer
        if BIAS in layer._buffers:
            return layer
        if "balancer" in layer._modules:
            return layer.get_submodule("balancer")
        return None if layer.gate is None else router_in(layer.gate)

    @property
    def value(self) -> Tensor | None:
        if not self.state.present:
            return None
        if (bias := getattr(self._home(), BIAS, None)) is None:
            raise ValueError(
                "with choice_bias=True the bias lives in the layer's original gate, so a router of "
                f"your own must hold that module exactly once, got {type(self.layer.gate).__name__}"
            )
        return bias

    @torch.inference_mode(False)  # or the layer could never be trained again
    def set(self, bias: Tensor | None) -> None:
        """Add, replace or remove it."""
        home, state = self._home(), self.state
        if bias is not None:
            bias = bias.detach().to(self.layer.compute_device, torch.float32, copy=True)
            if home is None:
                self.layer.add_module("balancer", home := HoldsBias())
        if bias is None and type(home) is HoldsBias:
            del self.layer.balancer
        elif home is not None:
            home.register_buffer(BIAS, bias)
        state.present = bias is not None
        self.was_changed()
        self.clear_demand()

    def load(self, stored: Tensor) -> None:
        """Put a file's values in the place of a bias that may be on the meta device."""
        setattr(self._home(), BIAS, stored)
        self.clear_demand()

    def beside_the_buffer(self) -> list[Tensor]:
        """What else has a value for each expert."""
        kept = (self.state.demand, self.state.last, self.state.uncalibrated)
        return [each for each in kept if each is not None]

    def was_changed(self) -> None:
        self.state.calibrated, self.state.uncalibrated, self.state.last = False, None, None

    def set_calibrated(self, bias: Tensor) -> None:
        before = self.state.uncalibrated if self.state.calibrated else self.value
        self.set(bias)
        self.state.calibrated, self.state.uncalibrated = True, before

    def save(self) -> Saved:
        places = self._order().argsort()
        value, before = (_taken(each, places) for each in (self.value, self.state.uncalibrated))
        return Saved(value, self.state.calibrated, before)

    def restore(self, saved: Saved) -> None:
        value, now = _taken(saved.value, self._order()), self.value
        if value is None or now is None or not torch.equal(value.to(now), now):
            self.set(value)
        self.state.calibrated = saved.calibrated
        self.state.uncalibrated = _taken(saved.uncalibrated, self._order())

    def _order(self) -> Tensor:
        return torch.tensor(self.layer.order or range(self.layer.num_experts), device="cpu")

    @contextlib.contextmanager
    def without_calibration(self) -> Iterator[None]:
        state, home, now = self.state, self._home(), self.value
        if not state.calibrated or home is None or now is None:
            yield
            return
        before = None if state.uncalibrated is None else state.uncalibrated.to(now)
        try:
            state.present = before is not None
            setattr(home, BIAS, now if before is None else before)
            yield
        finally:
            state.present = True
            setattr(home, BIAS, now)

    @torch.inference_mode(False)
    def clear_demand(self) -> None:
        bias = getattr(self._home(), BIAS, None)
        self.state.demand = None if bias is None else torch.zeros_like(bias, dtype=torch.int64)

    def demand(self) -> Tensor:
        """On the bias's device. FSDP and `load_state_dict` move a buffer, and tell nobody."""
        bias, demand = self.value, self.state.demand
        assert bias is not None and demand is not None
        if demand.device != bias.device:
            with torch.inference_mode(False):
                empty = torch.zeros_like(bias, dtype=torch.int64)
                demand = self.state.demand = empty if demand.is_meta else demand.to(bias.device)
        return demand

    def count(self, load: Tensor) -> None:
        tally(self.demand(), load)

    @torch.inference_mode(False)
    def step(self, steps: Tensor) -> None:
        """Add `steps` in fp32, even if a wrapper has cast the buffer since the last ones."""
        bias, last = self.value, self.state.last
        assert bias is not None
        if bias.dtype != torch.float32:
            last = bias.float() if last is None else last.to(bias.device)
            only_rounded = last.to(bias.dtype) == bias
            setattr(self._home(), BIAS, bias := last.where(only_rounded, bias.float()))
        self.was_changed()
        self.state.last = bias.add_(steps.to(bias)).clone()
        self.demand().zero_()


@torch.inference_mode(False)
def _taken(bias: Tensor | None, places: Tensor) -> Tensor | None:
    return None if bias is None else bias[places.to(bias.device)]
