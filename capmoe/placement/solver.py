"""An order of the experts in which the pools' loads are even, from batch to batch as well.

`together` is L^T L, where each row of L holds the experts' loads on one piece of text. Its sum over
a pool's rows and columns is that pool's sum of squared loads, which is what the order minimises. So
experts that are busy on the same text are put apart. Its entries are whole numbers in fp64, so
every rank that is given the same one finds the same order.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def best_order(together: Tensor, pools: int, groups: int = 1) -> Tensor:
    """For each new place, the expert that goes there. `groups` consecutive groups stay whole."""
    count = len(together)
    places, pool_size, group_size = (
        torch.arange(count, device="cpu"),
        count // pools,
        count // groups,
    )
    order = places
    if groups > 1 and pool_size % group_size == 0:  # a pool holds whole groups, which move as one
        of_groups = together.view(groups, group_size, groups, group_size).sum((1, 3))
        order = places.view(groups, -1)[best_order(of_groups, pools)].flatten()
    same_group = (places // group_size)[:, None] == places // group_size
    return order[_swapped(together[order][:, order], places // pool_size, same_group)]


def _swapped(together: Tensor, pool_of_place: Tensor, allowed: Tensor) -> Tensor:
    """Makes the best of all swaps, until none helps. A good order barely changes."""
    pool_of, own = pool_of_place.clone(), together.diagonal()
    order = torch.arange(len(together), device="cpu")
    place_of = order.clone()
    apart = own[:, None] + own - 2 * together
    with_pool = together @ F.one_hot(pool_of).double()  # [E, P]
    while True:
        # Half the change in the sum of squares, if expert i and expert j were to trade pools.
        moved = with_pool[:, pool_of] - with_pool.gather(1, pool_of[:, None])
        change = (moved + moved.T + apart).where(allowed & (pool_of[:, None] != pool_of), 0.0)
        i, j = divmod(int(change.argmin()), len(order))
        # Past 2^53 the sums round, and a swap could seem to help in both directions.
        if change[i, j] >= -1e-12 * own.max():
            order[place_of] = order.clone()
            return order
        with_pool[:, pool_of[i]] += together[:, j] - together[:, i]
        with_pool[:, pool_of[j]] += together[:, i] - together[:, j]
        for each in (pool_of, place_of):
            each[[i, j]] = each[[j, i]]
