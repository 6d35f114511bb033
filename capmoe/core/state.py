"""`with` blocks that restore state on exit: random generators, buffers and the thread count."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def forked_rng(seed: int | None = None) -> Iterator[None]:
    """Restore Python's, NumPy's and torch's generators on exit. A `seed` seeds them on entry."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Asking for CUDA's state would start CUDA in a process that does not use it.
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def kept_buffers(model: nn.Module) -> Iterator[None]:
    """Restore the buffers on exit. Caches and observers write to theirs even in eval mode."""
    saved = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in saved:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            # A needless write would invalidate a graph that the caller has yet to run backward.
            if not torch.equal(buffer, values):
                buffer.detach().resize_as_(values).copy_(values)


@contextmanager
def one_thread() -> Iterator[None]:
    """Use one thread. Small models gain little from more, and stall on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
