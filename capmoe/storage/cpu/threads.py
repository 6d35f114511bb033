"""Numba's threads, kept to torch's number."""

import contextlib
import threading
from collections.abc import Iterator

import numba
import torch

_POOL = threading.Lock()
_set = threading.local()


@contextlib.contextmanager
def torch_threads() -> Iterator[int]:
    """Numba on as many threads as torch uses, for one caller: not all its pools allow more."""
    with _POOL:
        threads = torch.get_num_threads()
        count = min(threads, numba.config.NUMBA_NUM_THREADS)
        if getattr(_set, "count", None) != count:
            numba.set_num_threads(count)
            _set.count = count
            if torch.get_num_threads() != threads:  # Numba's start resets the OpenMP that both use
                torch.set_num_threads(threads)
        yield count
