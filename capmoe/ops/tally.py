"""Counting a pass once, however often a checkpoint recomputes it."""

import torch
from torch import Tensor

from capmoe._compat import backward_number


def in_backward() -> bool:
    """A forward pass that runs during backward is a checkpoint's recomputation."""
    return not torch.compiler.is_compiling() and backward_number() >= 0


# An op, so that compiled code too decides at run time.
@torch.library.custom_op("capmoe::tally", mutates_args=("total",))
def tally(total: Tensor, counts: Tensor) -> None:
    if backward_number() < 0:
        total += counts
