"""Running backward in another thread, as autograd does on CUDA."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch


@contextlib.contextmanager
def backward_in_a_worker():
    """Run backward in a thread that has its own autograd node numbers and thread-local state."""
    run, caller = torch.autograd._engine_run_backward, threading.get_ident()

    def run_in_worker(*args, **kwargs):
        # A reentrant checkpoint's backward, or one that a compiler traces, stays in its thread.
        if threading.get_ident() != caller or torch._guards.TracingContext.try_get():
            return run(*args, **kwargs)
        return worker.submit(run, *args, **kwargs).result()

    with (
        ThreadPoolExecutor(1) as worker,
        mock.patch.object(torch.autograd, "_engine_run_backward", run_in_worker),
    ):
        yield
