"""`capmoe.place`: choosing each layer's layout, so that its pools have even loads.

`together` is L^T L, where each row of L holds the experts' loads on one piece of text. Its sum over
a pool's rows and columns is that pool's sum of squared loads, which is what the order minimises. So
experts that are busy on the same text are put apart. Its entries are whole numbers in fp64, so
every rank that is given the same one finds the same order.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from capmoe.core import ranks
from capmoe.core.checks import check_int
from capmoe.frontiers.measure import Forward, check_inputs, evaluate_on_ranks, evaluating, run_batch
from capmoe.frontiers.result import Change
from capmoe.layers.balancing import sum_by_layer
from capmoe.layers.collection import collect
from capmoe.layers.model import device_of, moe_layers
from capmoe.layers.records import CallRecord
from capmoe.layers.renumbering import block_of, router_groups

# Loads are counted on pieces of this many tokens, about as long as a topic lasts.
PIECE = 256
# The second batch and every fourth after it are held out, until there are this many.
MOST_HELD_OUT = 8
HOW_TO_EXPORT = (
    "No weight has moved. To carry the gain to another engine, export the model with "
    "capmoe.renumbered_state_dict, save_renumbered, or `capmoe frontier --place --save-model DIR`."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Placement(Change):
    """What `place` did, measured on batches that it did not place on."""

    skipped: dict[str, str] = field(default_factory=dict)
    """For each layer that could not be placed, the reason."""

    def __repr__(self) -> str:
        busiest = f"{self.before.busiest_pool:.3f} to {self.after.busiest_pool:.3f}"
        lines = [f"{super().__repr__()} The busiest pool went from {busiest} times the mean load."]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name or "the layer" for name, why in self.skipped.items() if why == reason]
            lines.append(f"Not placed, since {reason}: {', '.join(names)}.")
        return "\n".join([*lines, HOW_TO_EXPORT])


def place(
    model: nn.Module,
    batches: Iterable[Any],
    pools: int,
    *,
    forward: Forward | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Placement:
    """Set each MoE layer's `layout`, so that `pools` pools have even loads.

    No tensor moves, and the layers' `pools` option does not change. A failure leaves all as it was.

    Args:
        model: Any module that holds MoE layers.
        batches: At least two, of the text that the model will see. They are read once, and only
            up to eight are kept, which are not placed on but measured.
        pools: How many pools, as a rule the number of devices that will hold the experts.
        forward: As for `frontier`.
        group: If torch.distributed is running, the ranks that all call this with as many batches
            of their own, and get the same layouts. By default, the whole world.
    """
    layers = moe_layers(model)
    check_inputs(batches, forward)
    pools = check_int("pools", pools, 1)
    for layer in layers.values():  # this raises for bad pools, and for a sharded layer
        layer.configured(pools=pools, layout=range(layer.num_experts))
    gather = functools.partial(ranks.gather, group, device_of(layers))
    together, held_out = _loads(model, batches, forward)
    if not all(gather(len(held_out))):
        raise ValueError("batches must hold at least two batches: one to place on, one to measure")
    totals = sum_by_layer(layers, list(together.values()), group)
    layouts, skipped = {}, {}
    for (name, layer), total in zip(layers.items(), totals, strict=True):
        groups = router_groups(layer, block_of(model, layer))
        if not total.any():
            skipped[name] = "no batch reached them in eval mode"
        elif groups == pools:
            skipped[name] = f"each pool is one of the router's {groups} groups, which stay whole"
        else:
            layouts[layer] = best_order(total.cpu(), pools, groups)
    earlier = {layer: layer.layout for layer in layouts}
    measure = functools.partial(evaluate_on_ranks, model, held_out, forward, gather, pools=pools)

    def undo() -> None:
        for layer, layout in earlier.items():
            layer.layout = layout

    before = measure()
    try:
        for layer, layout in layouts.items():
            layer.layout = layout
        return Placement(before=before, after=measure(), undo=undo, skipped=skipped)
    except BaseException:
        undo()
        raise


def _loads(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None
) -> tuple[dict[str, Tensor], list[Any]]:
    """Each layer's `together`, from dropless passes, and the batches that were held out."""
    layers, held_out = moe_layers(model), list[Any]()
    together = {
        name: torch.zeros(2 * [layer.num_experts], dtype=torch.float64, device=layer.compute_device)
        for name, layer in layers.items()
    }
    with evaluating(model):
        for number, batch in enumerate(batches):
            if number % 4 == 1 and len(held_out) < MOST_HELD_OUT:
                held_out.append(batch)
                continue
            with collect(model) as collection:
                run_batch(model, batch, forward)
            for name, layer, record in collection.calls():
                together[name] += _together(record, layer.num_experts)
    return together, held_out


def _together(record: CallRecord, count: int) -> Tensor:
    experts = record.routed.experts
    pieces = torch.arange(len(experts), device=experts.device)[:, None] // PIECE
    cells = (pieces * count + experts)[record.has_slot]
    loads = cells.bincount(minlength=-(-len(experts) // PIECE) * count).view(-1, count).double()
    return loads.T @ loads


def best_order(together: Tensor, pools: int, groups: int = 1) -> Tensor:
    """The expert at each position. Each of `groups` consecutive groups of experts stays whole."""
    order = torch.arange(len(together), device="cpu")
    pool_size, group_size = len(order) // pools, len(order) // groups
    same_group = (order // group_size)[:, None] == order // group_size
    if groups > 1 and pool_size % group_size == 0:  # a pool holds whole groups, which move as one
        of_groups = together.view(groups, group_size, groups, group_size).sum((1, 3))
        return order.view(groups, -1)[best_order(of_groups, pools)].flatten()
    while swaps := _helpful_swaps(together[order][:, order], pools, same_group):
        pairs = torch.tensor(swaps, device="cpu")
        order[pairs] = order[pairs.flip(1)]
    return order


def _helpful_swaps(together: Tensor, pools: int, allowed: Tensor) -> list[tuple[int, int]]:
    """Pairs of positions to swap. No two involve the same pool, so their gains add up."""
    size, squares = len(together) // pools, together.diagonal()
    with_pool = together.view(pools, size, pools, size).sum(3, keepdim=True)
    with_own_pool = with_pool.diagonal(dim1=0, dim2=2).permute(2, 0, 1).reshape(pools, size, 1, 1)
    one_way = (with_pool - with_own_pool).expand(-1, -1, -1, size).reshape(together.shape)
    one_way = one_way - together + squares[:, None]
    # This is half the change in the sum of squares, if the experts at two positions were swapped.
    change = (one_way + one_way.T).mul_(allowed).view(pools, size, pools, size)
    best, members = change.transpose(1, 2).flatten(2).min(2)
    # Past 2^53 the sums round, and a swap could seem to help in both directions.
    swaps, threshold = [], -1e-12 * float(squares.max())
    for pool in best.amin(1).argsort(stable=True).tolist():
        if best[pool, other := int(best[pool].argmin())] < threshold:
            first, second = divmod(int(members[pool, other]), size)
            swaps.append((pool * size + first, other * size + second))
            best[[pool, other]], best[:, [pool, other]] = 0, 0
    return swaps
