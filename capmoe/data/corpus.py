"""Splits tokens into training and held-out data by index arithmetic, without copying them."""

import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from capmoe.data.tokens import Tokens

HOLD_OUT_ONE_IN = 10
CHUNK_TOKENS = 16_384


class Corpus:
    """Holds out the first of every ten chunks, so that both splits span the whole text.

    A window is `context + 1` tokens, and a chunk is a whole number of windows.
    """

    def __init__(self, tokens: Tokens, *, context: int, batch_size: int) -> None:
        self.tokens, self.window, self.batch_size = tokens, context + 1, batch_size
        needed = HOLD_OUT_ONE_IN * batch_size * self.window
        if len(tokens) < needed:
            raise ValueError(
                f"--text is too short: it has {len(tokens):,} "
                f"{'bytes' if tokens.are_bytes else 'tokens'}, and holding out a tenth as one "
                f"batch of {batch_size} x {self.window} takes at least {needed:,}"
            )
        windows = len(tokens) // self.window
        self.chunk = max(1, min(CHUNK_TOKENS // self.window, batch_size))  # in windows
        tens, rest = divmod(windows, HOLD_OUT_ONE_IN * self.chunk)
        self.held_out_windows = tens * self.chunk + min(rest, self.chunk)
        self.train_tokens = (windows - self.held_out_windows) * self.window

    def held_out(self, max_batches: int) -> tuple[Tensor, ...]:
        """Return only full batches [batch_size, window]: a short one has another capacity."""
        total = self.held_out_windows
        count = min(max_batches, total // self.batch_size) * self.batch_size
        if self.tokens.are_bytes:  # stored results were measured in this order
            generator = torch.Generator().manual_seed(0)
            chosen = torch.randperm(total, generator=generator, device="cpu")[:count].numpy()
        else:  # unlike a permutation, this needs no memory that grows with the shards
            chosen = np.array(random.Random(0).sample(range(total), count))
        chunks, within = np.divmod(chosen, self.chunk)
        starts = (chunks * HOLD_OUT_ONE_IN * self.chunk + within) * self.window
        return self.tokens.at(starts[:, None] + np.arange(self.window)).split(self.batch_size)

    def training(self, indices: np.ndarray) -> Tensor:
        """Return the tokens at these indices of the training split."""
        length = self.chunk * self.window
        return self.tokens.at(indices + (indices // length // (HOLD_OUT_ONE_IN - 1) + 1) * length)

    def training_batches(
        self, steps: int, seed: int, rank: int = 0, ranks: int = 1
    ) -> Callable[[int], Tensor]:
        """Return a function from a step to this rank's random windows [batch_size, window]."""
        generator, shape = torch.Generator().manual_seed(seed), (steps, ranks, self.batch_size, 1)
        last = self.train_tokens - self.window
        starts = torch.randint(last + 1, shape, generator=generator, device="cpu")[:, rank].numpy()
        return lambda step: self.training(starts[step] + np.arange(self.window))
