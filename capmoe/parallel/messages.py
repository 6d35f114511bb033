"""Which token lies where in the messages that ranks exchange. Nothing here reads a device value.

Each of P ranks sends each rank N rows. A token has one row in the message for each rank that holds
any of its kept choices, in the order of the tokens. The rows after those are spare.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.records import Routed, RowMap


def kept_experts(routed: Routed) -> Tensor:
    """[T, k], with -1 for a choice that has no slot."""
    return routed.experts.where(routed.row_of_assignment >= 0, -1)


def choices_by_rank(experts: Tensor, ranks: int, local_experts: int) -> Tensor:
    """[P, T]: how many of each token's choices are for each rank."""
    owners = torch.arange(ranks, device=experts.device)[:, None, None]
    return (experts.div(local_experts, rounding_mode="floor") == owners).sum(2)


def places_of(goes: Tensor, rows: int) -> RowMap:
    """For `goes` [P, T]: the map between the P * N rows and pairs of a token and a rank."""
    (ranks, tokens), device = goes.shape, goes.device
    owners = torch.arange(ranks, device=device)[:, None]
    # With a column in front, so that a rank with no tokens has something to search.
    so_far = F.pad(goes.cumsum(1), (1, 0))
    wanted = torch.arange(1, rows + 1, device=device).expand(ranks, rows).contiguous()
    token_of_row = torch.searchsorted(so_far, wanted) - 1
    places = so_far[:, 1:] - 1
    return RowMap(
        (token_of_row * ranks + owners).where(token_of_row < tokens, -1).flatten().int(),
        (owners * rows + places).where(goes & (places < rows), -1).T.contiguous().int(),
    )
