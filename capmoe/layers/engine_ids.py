"""Expert ids as vLLM and SGLang return them, with zeros for dense layers and for padding."""

import numpy as np
import torch
from torch import Tensor

from capmoe._compat import assert_without_sync
from capmoe.core.checks import check_integer_tensor

Ids = Tensor | np.ndarray


def read_ids(ids: Ids, num_experts: int, zero_is_expert: bool = False) -> Tensor:
    """An int64 copy of `ids` [..., layers, k], with -1 throughout each row that holds no choice."""
    if isinstance(ids, np.ndarray):
        ids = torch.from_numpy(ids.astype(ids.dtype.newbyteorder("=")))
    check_integer_tensor("expert ids", ids)
    ids = ids.long()
    # A token never chooses an expert twice, so only top-1 routing has real rows of zeros.
    ids = ids.masked_fill((ids == 0).all(-1, keepdim=True) & (ids.shape[-1] > 1), -1)
    ordered = ids.sort(-1).values
    is_choice = (ordered.diff() > 0).all(-1) & ((ids >= 0) & (ids < num_experts)).all(-1)
    is_valid = is_choice | (ids == -1).all(-1)
    problem = f"a row must name experts 0 to {num_experts - 1}"
    if not ids.is_cpu or torch.compiler.is_compiling():  # reading it would be a host sync
        assert_without_sync(is_valid.all(), f"{problem}, each at most once")
    elif len(bad := ids[~is_valid]):
        raise ValueError(f"{problem}, got {bad[0].tolist()}: give distinct experts, or all -1")
    if ids.shape[-1] == 1 and not zero_is_expert:
        by_token = ids.reshape(-1, ids.shape[-2])
        if (by_token.amax(0) == 0).any() or (by_token.amax(1) == 0).any():
            raise ValueError(
                "with top-1 routing, a token or a layer of zeros may be padding, a dense layer or "
                "expert 0: write -1 for the first two, and set zero_is_expert (--zero-is-expert)"
            )
    return ids
