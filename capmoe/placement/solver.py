"""An order of the experts in which the pools' loads are even, from batch to batch as well.

`together` is L^T L, where each row of L holds the experts' loads on one piece of text. Its sum over
a pool's rows and columns is that pool's sum of squared loads, which is what the order minimises. So
experts that are busy on the same text are put apart. Its entries are whole numbers in fp64, so
every rank that is given the same one finds the same order.
"""

import torch
from torch import Tensor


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
