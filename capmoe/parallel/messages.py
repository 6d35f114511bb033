"""Where each token lies in the messages that ranks exchange. Nothing here reads a device value.

P ranks hold L = E / P experts each, and each rank sends each rank one message of M rows of width d:
H rows of header, then the kept assignments of that rank's experts in the order of the row plan,
then spare rows up to N. The header holds the L counts, and the sender's number of tokens.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.records import RowMap, RowPlan

# A count travels as four base-256 digits, which every float dtype holds exactly. Its raw bits
# would not survive a compiler that copies bf16 by way of fp32.
DIGITS = 4


class Layout(NamedTuple):
    ranks: int  # P
    local_experts: int  # L
    header_rows: int  # H
    token_rows: int  # N

    @staticmethod
    def of(ranks: int, num_experts: int, d_model: int, token_rows: int) -> "Layout":
        local_experts = num_experts // ranks
        header_rows = (DIGITS * (local_experts + 1) + d_model - 1) // d_model
        return Layout(ranks, local_experts, header_rows, token_rows)

    @property
    def rows(self) -> int:
        """M."""
        return self.header_rows + self.token_rows


def outbound_places(plan: RowPlan, layout: Layout) -> RowMap:
    """The sender's map between its assignments and the P * M rows of its messages."""
    bounds = plan.offsets[:: layout.local_experts].long()
    starts, ends = bounds[:-1], bounds[1:]

    rows = starts[:, None] + torch.arange(layout.token_rows, device=bounds.device)
    padded = F.pad(plan.assignment_of_row, (1, 0), value=-1)
    assignments = padded[(rows + 1).where(rows < ends[:, None], 0)]

    own_rows = plan.row_of_assignment.long()
    ranks = torch.searchsorted(ends.contiguous(), own_rows, right=True)
    places = ranks * layout.rows + layout.header_rows + own_rows - starts[ranks]
    return RowMap(
        assignment_of_row=F.pad(assignments, (layout.header_rows, 0), value=-1).flatten(),
        row_of_assignment=places.where(own_rows >= 0, -1).int(),
    )


def _shifts(device: torch.device) -> Tensor:
    return 8 * torch.arange(DIGITS, device=device)


def make_headers(plan: RowPlan, layout: Layout) -> Tensor:
    """[P, 4 * (L + 1)] digits."""
    counts = plan.offsets.diff().view(layout.ranks, layout.local_experts).long()
    num_tokens = counts.new_zeros(layout.ranks, 1) + plan.row_of_assignment.shape[0]
    numbers = torch.cat([counts, num_tokens], 1)
    return ((numbers[:, :, None] >> _shifts(counts.device)) & 255).flatten(1)


def read_headers(messages: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The rows that each rank sent to each local expert [P, L], and each rank's tokens [P]."""
    digits = messages.detach().view(layout.ranks, -1)[:, : DIGITS * (layout.local_experts + 1)]
    digits = digits.long().reshape(layout.ranks, -1, DIGITS)
    numbers = (digits << _shifts(messages.device)).sum(2)
    return numbers[:, :-1], numbers[:, -1]


def inbound_plan(counts: Tensor, layout: Layout) -> RowPlan:
    """A top-1 plan whose tokens are the P * M received rows, packed by expert and then by sender.

    So the experts read the messages where they lie, and compute no header or spare row.
    """
    ranks, local_experts, header_rows, token_rows = layout
    senders = torch.arange(ranks, device=counts.device)[:, None]
    # A run is what one rank sent to one expert. It ends at these rows of the message and the plan.
    message_ends = counts.cumsum(1).contiguous()
    plan_ends = counts.T.flatten().cumsum(0)
    shifts = senders * layout.rows + header_rows + message_ends - plan_ends.view(-1, ranks).T

    rows = torch.arange(ranks * token_rows, device=counts.device)
    runs = torch.searchsorted(plan_ends, rows, right=True).clamp(max=ranks * local_experts - 1)
    assignment_of_row = (rows + shifts.T.flatten()[runs]).where(rows < plan_ends[-1], -1)

    within = rows.view(ranks, token_rows) - senders * token_rows
    experts = torch.searchsorted(message_ends, within, right=True)
    places = senders * layout.rows + header_rows + within
    own_rows = places - shifts.gather(1, experts.clamp(max=local_experts - 1))
    own_rows = F.pad(own_rows.where(experts < local_experts, -1), (header_rows, 0), value=-1)
    return RowPlan(
        offsets=F.pad(plan_ends[ranks - 1 :: ranks], (1, 0)).int(),
        assignment_of_row=assignment_of_row.int(),
        row_of_assignment=own_rows.view(-1, 1).int(),
    )
