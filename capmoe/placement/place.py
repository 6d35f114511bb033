"""`capmoe.place`: renumbering the experts, so that consecutive pools of them have even loads."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from capmoe.core import ranks
from capmoe.core.checks import check_int
from capmoe.frontiers.measure import (
    Forward,
    check_batches,
    check_forward,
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
from capmoe.layers.moe import MoE
from capmoe.layers.records import CallRecord
from capmoe.placement.moves import ROUTERS, block_of, renumber
from capmoe.placement.rehearsal import problems_with
from capmoe.placement.solver import best_order

# Loads are counted on pieces of this many tokens, about as long as a topic lasts.
PIECE = 256
# The second batch and every fourth after it are held out, until there are this many.
MOST_HELD_OUT = 8


@dataclass(frozen=True, kw_only=True, repr=False)
class Placement:
    """What `place` did, measured on batches that it did not place on. Printing it gives a table."""

    before: Point
    after: Point
    orders: dict[str, tuple[int, ...]]
    """For each layer, the number that the expert at each place had before."""
    undo: Callable[[], None] = field(compare=False)
    """Call it to give the experts, and the optimizer's state, their earlier numbers."""

    def __repr__(self) -> str:
        table = [["", "busiest pool before", "after", "drop before", "after"]]
        pairs = {
            name or "layer": (self.before.of(name), self.after.of(name)) for name in self.orders
        }
        for name, pair in [*pairs.items(), ("all", (self.before, self.after))]:
            busiest, drops = ([getattr(p, k) for p in pair] for k in ("busiest_pool", "drop_rate"))
            table.append([name, *(f"{x:.3f}" for x in busiest), *(f"{x:.2%}" for x in drops)])
        return (
            f"{aligned(table)}\n\nMeasured at cost {self.after.cost:.4g}, on {self.after.batches} "
            "held-out batches. A pool's load is given over the mean."
        )


def place(
    model: nn.Module,
    batches: Iterable[Any],
    pools: int,
    *,
    forward: Forward | None = None,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Placement:
    """Renumber each MoE layer's experts, so that `pools` consecutive pools have even loads.

    The experts, the router's rows and any bias move together, so dropless the model computes the
    same function. The layers' own `pools` option does not change. A failure leaves all as it was.

    Args:
        model: Any module that holds MoE layers.
        batches: At least two, of the text that the model will see. They are read once, and only
            up to eight are kept, which are not placed on but measured.
        pools: How many pools, as a rule the number of devices that will hold the experts.
        forward: As for `frontier`.
        optimizer: During training, the one or several whose state must move too.
        group: If torch.distributed is running, the ranks that all call this with as many batches
            of their own, and get the same order. By default, the whole world.
    """
    layers = moe_layers(model)
    check_forward(forward)
    check_batches(batches, "batches")
    pools = check_int("pools", pools, 1)
    optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer] if optimizer else []
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise TypeError(f"optimizer must be a torch optimizer, got {type(each).__name__}")
    for layer in layers.values():
        layer.configured(pools=pools)  # raises if they do not divide the experts
    gather = functools.partial(ranks.gather, group, device_of(layers))
    together, held_out = _loads(model, batches, forward)
    if not all(gather(len(held_out))):
        raise ValueError("batches must hold at least two batches: one to place on, one to measure")
    totals = sum_by_layer(layers, list(together.values()), group)
    orders = {
        name: best_order(total.cpu(), pools, _groups(layers[name], block_of(model, name)))
        for name, total in zip(layers, totals, strict=True)
    }
    for problems in gather(problems_with(model, orders, held_out, forward)):
        if problems:
            raise ValueError(problems[0])

    def measured() -> Point:
        factors = {name: reported_factor(layer) for name, layer in layers.items()}
        return sum_over_ranks(gather(evaluate(model, held_out, forward, factors, {"pools": pools})))

    before = measured()
    renumber(model, orders, optimizers)
    waiting = [{name: order.argsort() for name, order in orders.items()}]

    def undo() -> None:
        if waiting:
            renumber(model, waiting[0], optimizers)
            waiting.clear()

    try:
        after = measured()
    except BaseException:
        undo()
        raise
    as_tuples = {name: tuple(order.tolist()) for name, order in orders.items()}
    return Placement(before=before, after=after, orders=as_tuples, undo=undo)


def _groups(layer: MoE, block: Any) -> int:
    if layer.has_logits:
        options = layer.routing.resolve()
        return options.num_groups if options.limits_groups else 1
    holders = [block, *(getattr(block, name, None) for name in ROUTERS)]
    stated = (getattr(each, name, None) for each in holders for name in ("num_group", "n_group"))
    return next(filter(None, stated), 1)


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
