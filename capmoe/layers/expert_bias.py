"""The expert bias, which is added to the scores when choosing experts, and not to the weights.

The public API calls it the choice bias.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from capmoe._compat import backward_number
from capmoe.layers.router import BIAS, BiasHolder, active_router

if TYPE_CHECKING:
    from capmoe.layers.moe import MoE


class Snapshot(NamedTuple):
    """A bias to restore later."""

    value: Tensor | None
    calibrated: bool
    uncalibrated: Tensor | None
    original_numbers: tuple[int, ...] | None


class ExpertBias:
    """The one owner of a layer's bias. The value is a buffer, wherever state dicts expect it.

    The tensors here are not buffers. DDP would overwrite a buffer with rank 0's, and FSDP would
    cast it.
    """

    def __init__(self, layer: "MoE", is_present: bool) -> None:
        self._layer = weakref.ref(layer)  # a cycle would delay freeing the layer's memory
        self.is_present = is_present
        self.load: Tensor | None = None  # tokens per expert since the last step
        self.master: Tensor | None = None  # the bias in fp32, as the last step left it
        self.calibrated = False  # whether `calibrate` set the bias, and nothing has changed it
        self.uncalibrated: Tensor | None = None  # the bias before calibration, if there was one

    @property
    def layer(self) -> "MoE":
        layer = self._layer()
        assert layer is not None
        return layer

    def _holder(self) -> nn.Module | None:
        """The layer itself (as in MiniMax-M2), its router, or `balancer` beside a user's router."""
        layer = self.layer
        if BIAS in layer._buffers:
            return layer
        if "balancer" in layer._modules:
            return layer.get_submodule("balancer")
        return active_router(layer.gate) if layer.has_logits else None

    @property
    def value(self) -> Tensor | None:
        if not self.is_present:
            return None
        if (bias := getattr(self._holder(), BIAS, None)) is None:
            raise ValueError(
                "with choice_bias=True the bias lives in the layer's original gate, so a router of "
                f"your own must hold that module exactly once, got {type(self.layer.gate).__name__}"
            )
        return bias

    @torch.inference_mode(False)  # or the layer could never be trained again
    def set(self, bias: Tensor | None) -> None:
        """Add or replace the bias, or remove it if `bias` is None."""
        holder = self._holder()
        if bias is not None:
            bias = bias.detach().to(self.layer.compute_device, torch.float32, copy=True)
            if holder is None:
                self.layer.add_module("balancer", holder := BiasHolder())
        if bias is None and type(holder) is BiasHolder:
            del self.layer.balancer
        elif holder is not None:
            holder.register_buffer(BIAS, bias)
        self.is_present = bias is not None
        self.note_changed()
        self.reset_load()

    def assign(self, stored: Tensor) -> None:
        """Use this very tensor, in place of a bias that may be on the meta device."""
        setattr(self._holder(), BIAS, stored)
        self.reset_load()

    def note_changed(self) -> None:
        self.calibrated, self.uncalibrated, self.master = False, None, None

    def set_calibrated(self, bias: Tensor) -> None:
        before = self.uncalibrated if self.calibrated else self.value
        self.set(bias)
        self.calibrated, self.uncalibrated = True, before

    @torch.inference_mode(False)
    def snapshot(self) -> Snapshot:
        value = None if self.value is None else self.value.clone()
        return Snapshot(value, self.calibrated, self.uncalibrated, self.layer.original_numbers)

    def restore(self, snapshot: Snapshot) -> None:
        if snapshot.original_numbers != self.layer.original_numbers:
            raise ValueError("the earlier bias no longer fits, since the experts were renumbered")
        value, now = snapshot.value, self.value
        if value is None or now is None or not torch.equal(value.to(now), now):
            self.set(value)
        self.calibrated, self.uncalibrated = snapshot.calibrated, snapshot.uncalibrated

    def renumber(self, order: list[int]) -> None:
        """The value itself is a buffer, which is renumbered with the router's other tensors."""
        self.load, self.master, self.uncalibrated = (
            None if x is None else x[order] for x in (self.load, self.master, self.uncalibrated)
        )

    @contextlib.contextmanager
    def without_calibration(self) -> Iterator[None]:
        holder, calibrated = self._holder(), self.value
        if not self.calibrated or holder is None or calibrated is None:
            yield
            return
        try:
            self.is_present = self.uncalibrated is not None
            if self.uncalibrated is not None:
                setattr(holder, BIAS, self.uncalibrated.to(calibrated))
            yield
        finally:
            self.is_present = True
            setattr(holder, BIAS, calibrated)

    @torch.inference_mode(False)
    def reset_load(self) -> None:
        bias = getattr(self._holder(), BIAS, None)
        self.load = None if bias is None else torch.zeros_like(bias, dtype=torch.int64)

    def load_on_device(self) -> Tensor:
        """FSDP and `load_state_dict` can move the bias unannounced, so the counter follows it."""
        bias, load = self.value, self.load
        assert bias is not None and load is not None
        if load.device != bias.device:
            with torch.inference_mode(False):
                zeros = torch.zeros_like(bias, dtype=torch.int64)
                load = self.load = zeros if load.is_meta else load.to(bias.device)
        return load

    def count(self, load: Tensor) -> None:
        _add_unless_recomputing(self.load_on_device(), load)

    @torch.inference_mode(False)
    def step(self, steps: Tensor) -> None:
        """Add `steps` in fp32, even if a wrapper has cast the buffer since the last step."""
        bias = self.value
        assert bias is not None
        if bias.dtype != torch.float32:
            master = bias.float() if self.master is None else self.master.to(bias.device)
            was_only_rounded = master.to(bias.dtype) == bias
            setattr(self._holder(), BIAS, bias := master.where(was_only_rounded, bias.float()))
        self.note_changed()
        self.master = bias.add_(steps.to(bias)).clone()
        self.load_on_device().zero_()


# This is an op, so that compiled code also decides at run time whether it is a recomputation.
@torch.library.custom_op("capmoe::tally", mutates_args=("total",))
def _add_unless_recomputing(total: Tensor, counts: Tensor) -> None:
    if backward_number() < 0:
        total += counts
