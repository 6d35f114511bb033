"""Tokens split into a part to train on and a part to hold out, by arithmetic alone."""

import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from capmoe.data.tokens import Tokens

HOLD_OUT_ONE_IN = 10
STRETCH_TOKENS = 16_384


class Corpus:
    """Holds out the first of every ten stretches, so that all parts of the text are in both."""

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
        self.stretch = max(1, min(STRETCH_TOKENS // self.window, batch_size))  # in windows
        tens, rest = divmod(windows, HOLD_OUT_ONE_IN * self.stretch)
        self.held_out_windows = tens * self.stretch + min(rest, self.stretch)
        self.train_tokens = (windows - self.held_out_windows) * self.window

    def held_out(self, most_batches: int) -> tuple[Tensor, ...]:
        """Batches [batch_size, context + 1]. All are whole: a short one has another capacity."""
        total = self.held_out_windows
        count = min(most_batches, total // self.batch_size) * self.batch_size
        if self.tokens.are_bytes:  # the order that stored results were measured in
            generator = torch.Generator().manual_seed(0)
            chosen = torch.randperm(total, generator=generator, device="cpu")[:count].numpy()
        else:  # in memory that does not grow with the shards
            chosen = np.array(random.Random(0).sample(range(total), count))
        stretches, within = np.divmod(chosen, self.stretch)
        starts = (stretches * HOLD_OUT_ONE_IN * self.stretch + within) * self.window
        return self.tokens.at(starts[:, None] + np.arange(self.window)).split(self.batch_size)

    def training(self, places: np.ndarray) -> Tensor:
        """The tokens at these places of what is left when the held-out stretches are cut."""
        length = self.stretch * self.window
        return self.tokens.at(places + (places // length // (HOLD_OUT_ONE_IN - 1) + 1) * length)

    def training_batches(
        self, steps: int, seed: int, rank: int = 0, ranks: int = 1
    ) -> Callable[[int], Tensor]:
        """From a step to this rank's random windows [batch_size, context + 1]."""
        generator, shape = torch.Generator().manual_seed(seed), (steps, ranks, self.batch_size, 1)
        last = self.train_tokens - self.window
        starts = torch.randint(last + 1, shape, generator=generator, device="cpu")[:, rank].numpy()
        return lambda step: self.training(starts[step] + np.arange(self.window))
