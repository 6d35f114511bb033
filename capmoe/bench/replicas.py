"""A training step on two gloo ranks with one thread each, with and without replicas."""

import functools
import os
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from capmoe.bench import timing
from capmoe.bench.isolation import Failure, run_isolated
from capmoe.bench.report import Results
from capmoe.bench.shapes import Shape, make_layer
from capmoe.parallel import expert_parallel, sum_stats

RANKS = 2
TIMEOUT_SECONDS = 1800
# This bias on the first rank's experts gives that rank 1.6 times the mean, for top-2 of 8.
SKEW = 1.06
EVEN = "even routing, no replicas"
# Each contestant has a skew and a number of replicas. Its name is a key in the stored results.
CONTESTANTS = {"capmoe": (SKEW, 2), EVEN: (0.0, 0), "no replicas": (SKEW, 0)}


def time_on_ranks(shape: Shape, rounds: int) -> Results | Failure:
    with tempfile.TemporaryDirectory() as folder:
        time_rank = functools.partial(_time_rank, shape, rounds, Path(folder, "store"))
        calls = [functools.partial(time_rank, rank) for rank in range(RANKS)]
        results, *_ = run_isolated(calls, TIMEOUT_SECONDS, RANKS, "spawn")
    return results


def _time_rank(shape: Shape, rounds: int, store: Path, rank: int) -> Results:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback interface
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=RANKS)
    layer, _ = make_layer(shape, torch.device("cpu"), torch.float32)
    x, d_out = torch.randn(RANKS, 2, shape.tokens, shape.d_model)[rank].unbind()
    layer.pools, x[:, 0] = RANKS, 1
    expert_parallel(layer, dist.device_mesh.init_device_mesh("cpu", (RANKS,)))

    def step(skew: float, replicas: int) -> None:
        layer.replicas, layer.gate.weight.data[: shape.num_experts // RANKS, 0] = replicas, skew
        torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], d_out)
        dist.barrier()  # a step takes as long as its slower rank

    calls = {name: functools.partial(step, *settings) for name, settings in CONTESTANTS.items()}
    loads = {}
    for name, call in calls.items():
        call()
        loads[name] = {"busiest_device": float(sum_stats(layer.stats).busiest_device)}  # type: ignore[arg-type]
    times = timing.interleaved(calls, rounds, x.device)
    dist.destroy_process_group()
    return {name: times[name] | loads[name] for name in calls}
