"""Compile a training step's launches for a GPU, and print what the compiler made as JSON.

python -m tests.support.compile_step ARCH CASE...   with cases like qwen3 or small:float32:gelu:bias
"""

import functools
import json
import re
import sys
from unittest import mock

import torch

from capmoe.bench.dry_run import compile_only, disassemble
from capmoe.bench.shapes import Shape, parse_shape
from capmoe.bench.stages import Stages
from capmoe.bench.tune import candidates
from capmoe.core.activations import spec_of
from capmoe.core.config import route_options
from capmoe.core.records import Choices, ExpertWeights, RouteInputs
from capmoe.kernels import multiply_quantized, tiles
from capmoe.kernels.tiles.matmul import Tile
from capmoe.ops import rows
from capmoe.ops.experts import run_experts
from capmoe.ops.routing import plan_replicas, route_all, route_logits

ROUTERS = {
    "": {},
    "deepseek": {"score": "sigmoid", "num_groups": 8, "top_groups": 4, "reroute": 1},
    "pools": {"pools": 8},
    "layout": {"pools": 8, "reroute": 1},
}


def training_step(
    shape, dtype="bfloat16", activation="swiglu", bias="", router="", weight_dtype=""
):
    """Launch the layer's ops. The router's matmul is left out, because it would really run."""
    tokens, d, h, experts, top_k = parse_shape(shape)
    width = spec_of(activation).halves * h

    def leaf(*size, dtype=getattr(torch, dtype)):  # noqa: B008
        return torch.empty(size, dtype=dtype, requires_grad=True)

    weight = functools.partial(leaf, experts, dtype=getattr(torch, weight_dtype or dtype))
    biases = [weight(width), weight(d)] if bias else [None, None]
    shapes = [(d, width), (h, d)] if spec_of(activation).is_interleaved else [(width, d), (d, h)]
    weights = ExpertWeights(*(weight(*shape) for shape in shapes), *biases)
    x, logits = leaf(tokens, d), leaf(tokens, experts, dtype=torch.float32)
    options = route_options(experts, top_k, 1.25, **ROUTERS[router])
    choice_bias = torch.empty(experts) if router else None
    layout = torch.empty(2, experts, dtype=torch.int32) if router == "layout" else None
    routed = route_logits(logits, RouteInputs(bias=choice_bias, layout=layout), options, "triton")
    y = run_experts(x, routed.gates, weights, routed.plan, activation, "triton")
    leaves = [x, logits, *(weight for weight in weights if weight is not None)]
    torch.autograd.grad([y, routed.balance_loss], leaves, [torch.empty_like(y), None])


def replica_plans():
    """Launch the planner for a common size and for the largest, with and without a capacity."""
    for experts, devices, replicas, factor in ((128, 8, 2, 1.0), (1024, 64, 4, None)):
        options = route_options(experts, 8, factor, pools=devices, replicas=replicas)
        plan_replicas(
            torch.empty(devices, experts + 2, dtype=torch.int64), 0, None, options, "triton"
        )


def unfused_step():
    """Launch the experts of gpt-oss, which have transposed weights and an unfused activation."""
    tokens, d, experts, top_k = 1024, 2880, 8, 4
    shapes = ((tokens, d), (experts, d, 2 * d), (experts, 2 * d), (experts, d, d), (experts, d))
    x, *weights = (torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes)
    choices = Choices(torch.zeros(tokens, top_k, dtype=torch.int64), torch.ones(tokens, top_k))
    plan = route_all(choices, experts, "triton", "score").plan
    for index in plan:  # no kernel has run to fill them
        index.zero_()
    y = rows.permute(x, plan, "triton")
    for weight, bias in (weights[:2], weights[2:]):
        y = rows.grouped_linear(y[:, :d], weight, bias, plan, True, "triton")
    y = rows.combine(y, torch.ones(tokens, top_k), plan, "triton")
    torch.autograd.grad(y, [x, *weights], torch.empty_like(y))


def tf32_step():
    torch.set_float32_matmul_precision("high")
    training_step("small", "float32")
    torch.set_float32_matmul_precision("highest")


def quantized_products(dtype=torch.bfloat16, counts=(1, 20, 512)):
    for kind, block, size in (
        ("Q4_K", 256, 144),
        ("Q5_K", 256, 176),
        ("Q6_K", 256, 210),
        ("Q5_0", 32, 22),
        ("Q8_0", 32, 34),
    ):
        packed = torch.empty(768, 2048 // block * size, dtype=torch.uint8)
        for count in counts:
            multiply_quantized(torch.empty(count, 2048, dtype=dtype), packed, kind)


def tf32_quantized_products():
    torch.set_float32_matmul_precision("high")
    quantized_products(torch.float32, [512])
    torch.set_float32_matmul_precision("highest")


def pipelined_quantized_products():
    """Launch the quantized products with the pipelined tile that ptxas miscompiles on Hopper."""
    with mock.patch.object(tiles, "quantized_tile", lambda *_: Tile(128, 128, 64, 8, 3)):
        quantized_products(counts=[512])


def tuning_candidates():
    for shape in (Shape(8192, 4096, 4096, 8, 2), Shape(256, 4096, 4096, 8, 2)):
        stages = Stages(shape, torch.device("cpu"), torch.bfloat16, fill=False)
        for stage in ("up", "hidden_grad", "up_grad"):
            for tile in candidates(stages.problem, stage):
                stages.run(stage, tile)


def programs_per_multiprocessor(kernel):
    """Hopper has 64K registers, allocated in eights, and 228 kB, less 1 kB for each program."""
    threads = int(re.search(r"\.reqntid (\d+)", kernel.ptx)[1])
    registers = threads * -(-kernel.registers // 8) * 8
    return min(65536 // registers, 228 * 1024 // (kernel.shared_bytes + 1024))


def hopper_stalls(kernel):
    """The signs of stalls in the machine code of a Hopper matmul."""
    sass = "\n".join(text for _, text in disassemble(kernel.cubin))
    waited_for_at_once = r"async_tma_copy_global_to_local[^\n]*\n\s*ttng\.wait_barrier"
    return {
        "leaves_a_wgmma_in_flight": "DEPBAR.LE gsb0, 0x1" in sass,
        "scalar_conversions": len(re.findall(r"\bF2F\.B?F16\.F32", sass)),
        "blocking_tma_loads": len(re.findall(waited_for_at_once, kernel.ttgir)),
    }


def describe(kernel):
    # These are the main loop's ring buffers, which are at least two tiles deep.
    buffers = re.findall(r"local_alloc.*memdesc<([2-9])(?:x\d+){2,}xbf16", kernel.ttgir)
    asynchronous = re.findall(r"cp\.async\.wait_group|fence\.proxy|tcgen05\.mma", kernel.ptx)
    return {
        "name": kernel.name.removesuffix("_kernel"),
        **(hopper_stalls(kernel) if "wgmma" in kernel.ptx else {}),
        "programs": kernel.programs,
        "fits": kernel.fits,
        "registers": kernel.registers,
        "spilled_bytes": kernel.spilled_bytes,
        "shared_bytes": kernel.shared_bytes,
        "racing_writes": kernel.racing_writes,
        "programs_per_multiprocessor": programs_per_multiprocessor(kernel),
        "reductions_from_last_loop_on": kernel.ttgir.rpartition("scf.for")[2].count('tt.reduce"'),
        "gathered_tile": re.findall(r"async_copy_global_to_local.*?tensor<(\d+x\d+)", kernel.ttgir),
        "matrix_unit": next(
            (op for op in ("tcgen05.mma", "wgmma", "mma.sync") if op in kernel.ptx), None
        ),
        "tma_loads": "async_tma_copy_global_to_local" in kernel.ttgir,
        "buffer_depths": [int(depth) for depth in buffers],
        "copy_bytes": sorted(
            {
                int(size, 0)
                for size in re.findall(r"cp\.async\.c[ag]\S* \[.*?\], \[.*?\], (\w+)", kernel.ptx)
            }
        ),
        "wide_accesses": all(re.search(rf"{op}\.global\S*\.v4", kernel.ptx) for op in ("ld", "st")),
        "unfenced_copy": "cp.async.wait_group tcgen05.mma" in " ".join(asynchronous),
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*f(16|32|64)", kernel.ptx)),
    }


OTHER_CASES = {
    "unfused": unfused_step,
    "replicas": replica_plans,
    "tf32": tf32_step,
    "candidates": tuning_candidates,
    "quantized": quantized_products,
    "quantized-fp16": lambda: quantized_products(torch.float16, [512]),
    "quantized-tf32": tf32_quantized_products,
    "quantized-pipelined": pipelined_quantized_products,
}

if __name__ == "__main__":
    launches, results = compile_only(int(sys.argv[1])), {}
    for case in sys.argv[2:]:
        OTHER_CASES[case]() if case in OTHER_CASES else training_step(*case.split(":"))
        results[case] = [describe(kernel) for kernel in launches]
        launches.clear()
    print(json.dumps(results))
