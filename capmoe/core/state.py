"""State that a sweep changes for a while and puts back: generators, buffers and threads."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def forked_rng(seed: int | None = None) -> Iterator[None]:
    """Restores Python's, NumPy's and torch's generators on exit; seeds them first, if asked."""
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
    """Undoes what caches, counters and observers write to their buffers even in eval mode."""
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
    """For small models, which gain little from threads and stall in them on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
