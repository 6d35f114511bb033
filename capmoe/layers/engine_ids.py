"""Expert ids as vLLM and SGLang return them, with zeros for dense layers and for padding."""

import numpy as np
import torch
from torch import Tensor

from capmoe.core.checks import check_integer_tensor


def read_ids(ids: Tensor | np.ndarray, num_experts: int, zero_is_expert: bool = False) -> Tensor:
    """An int64 copy of `ids` [..., layers, k], with -1 throughout each row that holds no choice."""
    if isinstance(ids, np.ndarray):
        ids = torch.from_numpy(ids.astype(ids.dtype.newbyteorder("=")))
    check_integer_tensor("expert ids", ids)
    ids = ids.long()
    low, high = ids.amin(-1), ids.amax(-1)
    # A token never chooses an expert twice, so only top-1 routing has real rows of zeros.
    is_empty = (low == high) & ((high == -1) | (high == 0) & (ids.shape[-1] > 1))
    is_choice = (low >= 0) & (high < num_experts) & ((low < high) | (ids.shape[-1] == 1))
    if len(bad := ids[~(is_empty | is_choice)]):
        raise ValueError(f"a row must name experts 0 to {num_experts - 1}, got {bad[0].tolist()}")
    if ids.shape[-1] == 1 and not zero_is_expert:
        by_token = high.reshape(-1, high.shape[-1])
        if (by_token.amax(0) == 0).any() or (by_token.amax(1) == 0).any():
            raise ValueError(
                "with top-1 routing, a token or a layer of zeros may be padding, a dense layer or "
                "expert 0: write -1 for the first two, and set zero_is_expert (--zero-is-expert)"
            )
    return ids.masked_fill(is_empty[..., None], -1)
