import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch


@contextlib.contextmanager
def backward_in_a_worker():
    """As on CUDA, backward then has node numbers and Python state of its own."""
    run, caller = torch.autograd._engine_run_backward, threading.get_ident()

    def run_in_worker(*args, **kwargs):
        # A reentrant checkpoint's pass stays where it is, as does one that a compiler traces.
        if threading.get_ident() != caller or torch._guards.TracingContext.try_get():
            return run(*args, **kwargs)
        return worker.submit(run, *args, **kwargs).result()

    with (
        ThreadPoolExecutor(1) as worker,
        mock.patch.object(torch.autograd, "_engine_run_backward", run_in_worker),
    ):
        yield
