"""Measurements of the time and the memory that a call takes."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
Key = TypeVar("Key")
Timing = dict[str, float]
# A sample repeats a short call, so that it measures a stream of steps and not a lone launch.
SAMPLE_MS = 15.0
MAX_REPEATS = 100
PROFILED_CALLS = 3


def _sample(call: Call, repeats: int, device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - started) * 1e3 / repeats
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # In a model, the host runs ahead of the GPU. This untimed call fills the queue in the same way,
    # so the sample does not include the wait for the first launch. A call that is bound by the host
    # empties the queue again, and is still timed as such.
    call()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def interleaved(calls: Mapping[Key, Call], rounds: int, device: torch.device) -> dict[Key, Timing]:
    """Time warmed-up calls in turns, so that a drifting clock rate affects them all equally.

    Each `ratio` is a call's median time over that of the first call.
    """
    repeats = {
        key: min(math.ceil(SAMPLE_MS / _sample(call, 1, device)), MAX_REPEATS)
        for key, call in calls.items()
    }
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    keys = list(calls)
    for turn in range(rounds):
        # A GPU throttles after a heavy call, so alternate the order.
        for key in keys[::-1] if turn % 2 else keys:
            samples[key].append(_sample(calls[key], repeats[key], device))
    times = {
        key: {"median_ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)}
        for key, ms in samples.items()
    }
    for row in times.values():
        row["ratio"] = row["median_ms"] / times[keys[0]]["median_ms"]
    return times


def graphed(call: Call, repeats: int = 1) -> Call:
    """Capture `repeats` calls as one CUDA graph, and return the function that replays it."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # A host sync is an ordinary error here; during the capture it would spoil the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
        graph.capture_begin()
        try:
            for _ in range(repeats):
                call()
        finally:
            graph.capture_end()
    return graph.replay


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """The peak memory of a call, above what was allocated before it. Only CUDA tracks this."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def saved_bytes(forward: Call, weights: Iterable[Tensor]) -> int:
    """The size of the distinct storages that a pass saves for backward, except the weights."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    for weight in weights:
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storages.values())


def kernel_times(call: Call, device: torch.device) -> dict[str, list[float]]:
    """The milliseconds of each launch in a call, by GPU kernel. A CPU reports capmoe's ops."""
    cuda = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]) as trace:
        for _ in range(PROFILED_CALLS):
            call()
        if cuda:
            torch.cuda.synchronize()
    times: dict[str, list[float]] = {}
    for event in sorted(trace.events() or (), key=lambda event: event.time_range.start):
        if event.device_type.name == "CUDA" if cuda else event.name.startswith("capmoe::"):
            times.setdefault(event.name, []).append(event.time_range.elapsed_us() / 1e3)
    for name, ms in times.items():
        launches = math.ceil(len(ms) / PROFILED_CALLS)
        times[name] = [statistics.median(ms[launch::launches]) for launch in range(launches)]
    return times
