"""Counting a pass once, however often a checkpoint recomputes it."""

import torch
from torch import Tensor


def in_backward() -> bool:
    """A forward pass that runs during backward is a checkpoint's recomputation."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


# An op, so that compiled code too decides at run time.
@torch.library.custom_op("capmoe::tally", mutates_args=("total",))
def tally(total: Tensor, counts: Tensor) -> None:
    if torch._C._current_graph_task_id() == -1:
        total += counts
