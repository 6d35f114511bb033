"""The balance losses over a sequence and over the global batch. `Routed` has the usual one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from capmoe._compat import all_reduce
from capmoe.core.records import Routed
from capmoe.layers.records import CallRecord

if TYPE_CHECKING:
    from capmoe.layers.inputs import Call
    from capmoe.layers.moe import MoE


def sequence_loss(logits: Tensor, routed: Routed, call: "Call") -> Tensor:
    """The mean of each sequence's own balance loss, over the sequences that have real tokens."""
    shape, mask, options = call.shape, call.mask, call.options
    if len(shape) < 2:
        raise ValueError(
            "balance='sequence' needs x of shape [batch, position, d_model], "
            f"got {len(shape) + 1} dimensions"
        )
    is_real = torch.ones_like(logits[:, :1], dtype=torch.bool) if mask is None else mask[:, None]
    experts = routed.topk_experts if options.reroute else routed.experts
    is_valid = (logits.gather(1, experts) > -torch.inf) & is_real
    chosen = torch.zeros_like(logits).scatter(1, experts, is_valid.to(logits.dtype))
    logits = logits.where(is_real, 0.0)
    probs = (F.logsigmoid(logits) if options.sigmoid else logits).softmax(1).where(is_real, 0.0)
    sequence = _sequence_numbers(is_real.view(shape), call.scope.position_ids)
    # Only whole numbers are added by index, so the order of a GPU's additions does not matter.
    loads = torch.zeros_like(chosen).index_add(0, sequence, chosen)
    tokens = torch.zeros_like(chosen[:, 0]).index_add(0, sequence, is_real[:, 0].to(chosen.dtype))
    losses = (loads[sequence] * probs).sum(1) / tokens[sequence].clamp(min=1) ** 2
    return losses.sum() * (logits.shape[1] / options.top_k) / (tokens > 0).sum().clamp(min=1)


def _sequence_numbers(is_real: Tensor, positions: Tensor | None) -> Tensor:
    """[T]: each token's sequence. One starts with each row, and wherever the positions restart."""
    starts = (torch.arange(is_real.shape[-1], device=is_real.device) == 0).expand_as(is_real)
    if positions is not None:
        if positions.shape not in (is_real.shape, (1, is_real.shape[-1])):
            raise ValueError(f"position_ids must have shape {is_real.shape}, got {positions.shape}")
        positions = positions.to(is_real.device)
        jumps = (positions != positions.roll(1, -1) + 1) & is_real.roll(1, -1)
        starts = starts | is_real & (jumps | (positions == 0))
    return starts.flatten().cumsum(0) - 1


class GlobalBatch:
    """The layers' loads so far in an optimizer step, summed over the ranks of `group`, if any."""

    def __init__(self, layers: list["MoE"], group: "dist.ProcessGroup | None") -> None:
        self.layers, self.group = layers, group
        self.sizes = [layer.num_experts for layer in layers]
        self.loads = torch.zeros(
            sum(self.sizes), dtype=torch.int64, device=layers[0].compute_device
        )
        self.was_stepped = False

    def add(self, calls: Sequence[tuple["MoE", CallRecord]]) -> None:
        """Count these calls with one collective, and give each call its layer's load so far."""
        if self.was_stepped:
            raise RuntimeError(
                "the optimizer has stepped inside this global_batch block, so its loads are of "
                "other weights: open a new block for each step"
            )
        new_loads = [self.loads.new_zeros(size) for size in self.sizes]
        for layer, record in calls:
            index = self.layers.index(layer)
            new_loads[index] = new_loads[index] + record.routed.load.to(self.loads.device)
        flat = torch.cat(new_loads)
        # This is in place. A new tensor could be a CUDA graph's output, which a replay overwrites.
        self.loads.add_(flat if self.group is None else all_reduce(flat, "sum", self.group))
        loads = self.loads.split(self.sizes)
        for layer, record in calls:
            load = loads[self.layers.index(layer)].to(record.routed.mean_probs)
            record.global_load = load * (len(load) / load.sum().clamp(min=1))
