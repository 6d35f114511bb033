"""`capmoe.place`: choosing each layer's layout, so that its pools have even loads."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from capmoe.core import ranks
from capmoe.core.checks import check_int
from capmoe.frontiers.measure import (
    Forward,
    check_inputs,
    evaluate,
    evaluating,
    reported_factor,
    run_batch,
    sum_over_ranks,
)
from capmoe.frontiers.points import Point
from capmoe.frontiers.table import aligned
from capmoe.layers.balancing import sum_by_layer
from capmoe.layers.collection import collect
from capmoe.layers.model import device_of, moe_layers
from capmoe.layers.records import CallRecord
from capmoe.layers.renumbering import block_of, router_groups
from capmoe.placement.solver import best_order

# Loads are counted on pieces of this many tokens, about as long as a topic lasts.
PIECE = 256
# The second batch and every fourth after it are held out, until there are this many.
MOST_HELD_OUT = 8
HOW_TO_EXPORT = (
    "No weight has moved. To carry the gain to another engine, export the model with "
    "capmoe.renumbered_state_dict, save_renumbered, or `capmoe frontier --place --save-model DIR`."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Placement:
    """What `place` did, measured on batches that it did not place on. Printing it gives a table."""

    before: Point
    after: Point
    undo: Callable[[], None] = field(compare=False)
    """Call it to give the layers their earlier layouts."""
    skipped: dict[str, str] = field(default_factory=dict)
    """For each layer that could not be placed, the reason."""

    def __repr__(self) -> str:
        table = [["", "busiest pool before", "after", "drop before", "after"]]
        names = [name for name in self.before.layer_drop_rates if self.after.of(name).layers]
        pairs = {name or "layer": (self.before.of(name), self.after.of(name)) for name in names}
        for name, pair in [*pairs.items(), ("all", (self.before, self.after))]:
            busiest, drops = ([getattr(p, k) for p in pair] for k in ("busiest_pool", "drop_rate"))
            table.append([name, *(f"{x:.3f}" for x in busiest), *(f"{x:.2%}" for x in drops)])
        lines = [
            f"{aligned(table)}\n\nMeasured at cost {self.after.cost:.4g}, on {self.after.batches} "
            "held-out batches. A pool's load is given over the mean."
        ]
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

    def measured() -> Point:
        factors = {name: reported_factor(layer) for name, layer in layers.items()}
        return sum_over_ranks(gather(evaluate(model, held_out, forward, factors, {"pools": pools})))

    def undo() -> None:
        for layer, layout in earlier.items():
            layer.layout = layout

    before = measured()
    try:
        for layer, layout in layouts.items():
            layer.layout = layout
        return Placement(before=before, after=measured(), undo=undo, skipped=skipped)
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
