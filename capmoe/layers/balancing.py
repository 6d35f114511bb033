"""Balancing over a whole optimizer step and all ranks: the expert bias, and the global batch."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from capmoe.core.checks import check_weight
from capmoe.core.ranks import full_tensor, gather, is_distributed
from capmoe.layers.losses import GlobalBatch
from capmoe.layers.model import device_of, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.scope import scoped

DEFAULT_RATE = 1e-3
LAST_CHECKED_CALL = 1024


def update_choice_bias(
    model: nn.Module, rate: float = DEFAULT_RATE, *, group: "dist.ProcessGroup | None" = None
) -> None:
    """Move each expert's bias by `rate`: up if its load was below the mean, and down if above.

    Call it once for each optimizer step. It uses the load of the training passes since its last
    call, summed over the ranks of `group`, or of the whole world if torch.distributed is running.
    """
    rate = check_weight("rate", rate)
    layers = {name: layer for name, layer in moe_layers(model).items() if layer.choice_bias}
    if not layers:
        raise ValueError("model must hold an MoE layer with choice_bias=True, but it has none")
    step_biases(layers, rate, group)


def step_biases(layers: dict[str, MoE], rate: float, group: "dist.ProcessGroup | None") -> None:
    biases = [layer.expert_bias for layer in layers.values()]
    loads = sum_by_layer(layers, [bias.load_on_device() for bias in biases], group)
    for bias, load in zip(biases, loads, strict=True):
        bias.step(rate * (load.sum() - len(load) * load).sign().float())


@contextlib.contextmanager
def global_batch(model: nn.Module, *, group: "dist.ProcessGroup | None" = None) -> Iterator[None]:
    """A block around the micro-batches of one optimizer step, for layers with `balance="global"`.

    Inside it, each `aux_loss` adds its calls' loads to the total so far. The total is summed over
    the ranks of `group`, or of the whole world if torch.distributed is running. So all those ranks
    must call `aux_loss` equally often.
    """
    layers = {name: layer for name, layer in moe_layers(model).items() if layer.balance == "global"}
    if not layers:
        raise ValueError("model must hold an MoE layer with balance='global', but it has none")
    if any(layer.state.scope().global_batch is not None for layer in layers.values()):
        raise RuntimeError("a global_batch block is already open for this model")
    check_same_layers(layers, group)
    ranks = (group or dist.group.WORLD) if is_distributed() else None
    batch = GlobalBatch(list(layers.values()), ranks)

    def note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        stepped = {weight for weights in optimizer.param_groups for weight in weights["params"]}
        batch.was_stepped |= not stepped.isdisjoint(model.parameters())

    with scoped(batch.layers, global_batch=batch), register_optimizer_step_post_hook(note_step):
        yield


def sum_by_layer(
    layers: dict[str, MoE], values: list[Tensor], group: "dist.ProcessGroup | None"
) -> list[Tensor]:
    """Sum each layer's value over the ranks, with one collective."""
    if not is_distributed():
        return values
    check_same_layers(layers, group)
    device = device_of(layers)
    flat = torch.cat([value.flatten().to(device) for value in values])
    dist.all_reduce(flat, group=group)
    sums = flat.split([value.numel() for value in values])
    return [total.view_as(value) for value, total in zip(values, sums, strict=True)]


def check_same_layers(layers: dict[str, MoE], group: "dist.ProcessGroup | None") -> None:
    """Refuse ranks that hold different layers, such as the stages of a pipeline.

    The check is a host sync, so a group that the user named is checked only once. Stages that start
    from one seed differ only after some steps. So without a group, the check runs again at the 2nd
    call, the 4th and so on. A call during a CUDA graph's capture is not counted.
    """
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if not is_distributed() or is_capturing:
        return
    key = (group or dist.group.WORLD, *layers)
    counts = next(iter(layers.values())).state.rank_checks
    counts[key] = count = counts.get(key, 0) + 1
    if count > (1 if group else LAST_CHECKED_CALL) or count.bit_count() > 1:
        return
    tolerance = 0.5 if group else 1e-4
    routers = {name: _router_sums(layer) for name, layer in layers.items()}
    first, *others = gather(group, device_of(layers), routers)
    for rank, other in enumerate(others, 1):
        # Stages may give their layers the same names, but only copies have nearly the same router.
        differing = sorted(first.keys() ^ other.keys()) or [
            name
            for name, sums in first.items()
            if sums.shape != other[name].shape or sums.dist(other[name]) > sums.norm() * tolerance
        ]
        if differing:
            del counts[key]
            raise ValueError(
                f"ranks 0 and {rank} of the group hold different MoE layers, such as "
                f"{differing[0]!r}, whose loads must not be added: pass as `group` the ranks that "
                "train copies of these layers, such as a pipeline stage's"
            )


def _router_sums(layer: MoE) -> Tensor:
    weight = next(layer.gate.parameters(), None) if layer.has_logits else None
    if weight is None or weight.is_meta:
        return torch.zeros(layer.num_experts, device="cpu")
    return torch.atleast_2d(full_tensor(weight.detach())).float().flatten(1).sum(1).cpu()
