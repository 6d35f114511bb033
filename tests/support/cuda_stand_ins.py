"""Stand-ins for CUDA's graphs, streams and sync checks, so that code for a GPU runs on a CPU.

Within `stand_ins()`, every tensor is taken to be on the GPU. As on one, a graph's capture changes
no tensor, its replay reruns the ops and Triton launches on the same memory and runs no other
Python, and a host sync raises during a capture or under `set_sync_debug_mode("error")`. Streams do
nothing, so a missing wait between two of them goes unseen, as does a copy from the host.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

aten = torch.ops.aten
GARBAGE = 0xFF  # in every byte: NaN in each float type, -1 in each integer
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _tensors(tree):
    leaves = (x if torch.is_tensor(x) else getattr(x, "base", None) for x in tree_leaves(tree))
    return [x for x in leaves if torch.is_tensor(x)]  # `base` is a tensor descriptor's tensor


def _waits_for_the_gpu(op, args, kwargs):
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags & set(op.tags)) and kwargs.get("output_size") is None


class _Watcher(TorchDispatchMode):
    """Sees every op while a graph is being captured or host syncs are errors."""

    graph, syncs_are_errors = None, False

    def set(self, graph, syncs_are_errors):
        was_on = self.graph is not None or self.syncs_are_errors
        self.graph, self.syncs_are_errors = graph, syncs_are_errors
        if was_on != (graph is not None or syncs_are_errors):
            self.__exit__(None, None, None) if was_on else self.__enter__()

    def sync(self, name):
        # The mode is off within a launch, where the interpreter itself reads tensors.
        if self in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
            raise RuntimeError(f"{name} is a host sync")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # look inside the ops that are made of others
            if op.namespace == "capmoe":
                return op.redispatch(_CPU_KERNEL, *args, **kwargs)
            # An op's own kernel, where it has one, may round differently from its parts.
            whole = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
            if not whole and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if _waits_for_the_gpu(op, args, kwargs):
                self.sync(op)
        if self.graph is None or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        return self.graph.record(op, args, kwargs)


_watcher = _Watcher()


class Graph:
    def capture_begin(self):
        self._calls, self._storages = [], {}
        _watcher.set(self, _watcher.syncs_are_errors)

    def record(self, function, args, kwargs):
        """The call runs now, for the shapes of its results. `capture_end` undoes it."""
        for storage in (tensor.untyped_storage() for tensor in _tensors((args, kwargs))):
            if storage.data_ptr() not in self._storages:
                self._storages[storage.data_ptr()] = storage, storage.clone()
        # Aliases, since the caller may go on to change the shapes of its tensors in place.
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = function(*args, **kwargs)
        outputs = [tensor.detach() for tensor in _tensors(result)]
        for storage in (tensor.untyped_storage() for tensor in outputs):
            self._storages.setdefault(storage.data_ptr(), (storage, None))
        self._calls.append((function, *arguments, outputs))
        return result

    def capture_end(self):
        _watcher.set(None, _watcher.syncs_are_errors)
        with _disable_current_modes():
            for storage, before in self._storages.values():
                storage.fill_(GARBAGE) if before is None else storage.copy_(before)

    def replay(self):
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, outputs in self._calls:
                results = _tensors(function(*args, **kwargs))
                for output, result in zip(outputs, results, strict=True):
                    output.copy_(result)


class Stream:
    def wait_stream(self, other):
        pass

    def synchronize(self):
        _watcher.sync("synchronize")


@contextlib.contextmanager
def _capturing(graph):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def _set_sync_debug_mode(mode):
    _watcher.set(_watcher.graph, {"default": False, "error": True}[mode])


def run_launch(launch, *args, **kwargs):
    """Launch a kernel, as part of the graph that is being captured, if there is one."""
    graph = _watcher.graph
    with _disable_current_modes():
        return graph.record(launch, args, kwargs) if graph else launch(*args, **kwargs)


def _launcher(kernel, grid):
    return functools.partial(run_launch, functools.partial(kernel.run, grid=grid, warmup=False))


def _syncing(name):
    """A method that waits for the GPU, but is no op on a CPU tensor."""
    stock = getattr(torch.Tensor, name)

    def method(tensor, *args, **kwargs):
        _watcher.sync(name)
        return stock(tensor, *args, **kwargs)

    return method


@contextlib.contextmanager
def stand_ins():
    cuda = {
        "CUDAGraph": Graph,
        "graph": _capturing,
        "Stream": Stream,
        "stream": contextlib.nullcontext,
        "current_stream": lambda device=None: Stream(),
        "synchronize": lambda device=None: Stream().synchronize(),
        "set_sync_debug_mode": _set_sync_debug_mode,
    }
    methods = {name: _syncing(name) for name in ("tolist", "numpy", "cpu")}
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.Tensor, **methods),
        mock.patch.object(KernelInterface, "__getitem__", _launcher),
    ):
        try:
            yield
        finally:
            _watcher.set(None, False)
