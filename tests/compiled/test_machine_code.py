"""The real launches, compiled for GPUs that need not be there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version
from triton import knobs

from capmoe.bench.shapes import parse_shape
from capmoe.kernels.device import MISSES_PROXY_FENCE
from tests.support.marks import exhaustive

MATMULS = ("up", "project", "hidden_grad", "weight_grad")
ROUTING = ("choose", "group", "sort", "merge")
SHAPES = ("fine", "qwen3", "wide", "mixtral")
MATRIX_UNITS = {80: "mma.sync", 89: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}


def compile_unchecked(arch, *cases):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_step", str(arch), *cases],
        cwd=Path(__file__).parents[2],
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout).items()


def compile_steps(arch, *cases):
    """Each case with its kernels. Whatever else a test asks, all fit, and none races a wgmma."""
    steps = compile_unchecked(arch, *cases)
    for case, kernels in steps:
        assert kernels, case
        for kernel in kernels:
            assert kernel["fits"] and not kernel["racing_writes"], (case, kernel)
            assert not kernel["float_atomics"] and not kernel["unfenced_copy"], (case, kernel)
    return steps


@pytest.mark.parametrize("arch", [80, exhaustive(89), 90, exhaustive(100)])
def test_the_four_shapes(arch):
    # The last shape has no tuned tiles, so it shows the defaults.
    for shape, kernels in compile_steps(arch, *SHAPES, "16384,2048,1024,64,8"):
        matmuls = [kernel for kernel in kernels if kernel["name"] in MATMULS]
        assert len(matmuls) == 6
        assert len(kernels) <= 16
        assert sum(kernel["name"] in ROUTING for kernel in kernels) <= 5
        for kernel in kernels:
            assert arch != 90 or not kernel["spilled_bytes"], (shape, kernel)
            assert kernel["name"] != "combine" or kernel["wide_accesses"], (shape, kernel)
        for kernel in matmuls:
            assert kernel["matrix_unit"] == MATRIX_UNITS[arch], (shape, kernel)
            gathers_nothing = arch == 90 and kernel["name"] == "project"
            copies = not gathers_nothing and not (arch == 100 and MISSES_PROXY_FENCE)
            assert kernel["copy_bytes"] == ([16] if copies else []), (shape, kernel)
            if arch == 90:
                assert kernel["tma_loads"], (shape, kernel)
                # Two operands, and the two halves that the epilogue of hidden_grad loads.
                rings = 4 if kernel["name"] == "hidden_grad" else 2
                assert len(kernel["buffer_depths"]) == rings, (shape, kernel)
                assert min(kernel["buffer_depths"]) >= 3, (shape, kernel)


@pytest.mark.exhaustive
def test_blackwell_never_reads_a_copy_without_a_fence():
    cases = ("small", "decode16", "tf32", "unfused", "quantized-fp16")
    for case, kernels in compile_steps(100, *cases):
        assert case == "decode16" or "tcgen05.mma" in [each["matrix_unit"] for each in kernels]


@pytest.mark.exhaustive
def test_an_rtx_50_has_room_for_every_tile_that_tuning_tries_on_it():
    ((_, kernels),) = compile_steps(120, "candidates")
    assert len(kernels) > 30


def test_hopper_keeps_its_matrix_units_busy():
    ((_, kernels),) = compile_steps(90, "16384,2048,1024,64,8")
    matmuls = [kernel for kernel in kernels if kernel["name"] in MATMULS]
    up, down, hidden_grad, down_grad, input_grad, up_grad = matmuls
    assert [kernel["reductions_from_last_loop_on"] for kernel in (up, down, input_grad)] == [0] * 3
    assert hidden_grad["programs_per_multiprocessor"] == 2
    assert set(down_grad["gathered_tile"]) == set(up_grad["gathered_tile"]) == {"64x128"}


@pytest.mark.parametrize("case", ["fine", "qwen3", "wide", "qwen3:float16"])
def test_no_hopper_matmul_waits_needlessly(case):
    ((_, kernels),) = compile_steps(90, case)
    num_experts = parse_shape(case.partition(":")[0]).num_experts
    for kernel in (kernel for kernel in kernels if kernel["name"] in MATMULS):
        assert kernel["leaves_a_wgmma_in_flight"] and not kernel["spilled_bytes"], kernel
        assert kernel["scalar_conversions"] == kernel["blocking_tma_loads"] == 0, kernel
        # A program that is alone on its multiprocessor must be persistent, or nothing overlaps its
        # prologue and epilogue. With few tiles for each expert, uneven loads would cost more.
        if kernel["programs_per_multiprocessor"] == 1:
            assert kernel["programs"] < 96 * num_experts, kernel


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [89, 90])
def test_the_other_defaults_fit(arch):
    cases = [
        "tf32",
        "decode16",
        "512,2048,768,128,8",
        "1024,2048,768,128,8",
        "8192,2880,2880,60,6:float16:gelu:bias",
        "4096,1001,515,1024,32:bfloat16:geglu:bias",
        "small:float32",
        "1,1,1,1,1:float32:relu:bias",
    ]
    assert len(compile_steps(arch, *cases)) == len(cases)


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("qwen3:bfloat16:swiglu::deepseek", {"propose", "admit"}),
        ("qwen3:bfloat16:geglu_tanh", {"up", "hidden_grad"}),
        ("qwen3:bfloat16:clamped_swiglu(10.0, 1.0, 0.0)", {"up", "hidden_grad"}),
        ("16384,2880,2880,32,4:bfloat16:clamped_swiglu(7.0, 1.702, 1.0) interleaved:bias", {"up"}),
        ("qwen3:bfloat16:relu2", {"up", "hidden_grad"}),
        ("qwen3:float16:clamped_swiglu(10.0, 1.0, 0.0)", {"up", "hidden_grad"}),
        ("qwen3:bfloat16:swiglu:::float32", {"weight_grad"}),
        ("unfused", {"project", "bias_grad"}),
        ("replicas", {"replicas"}),
        ("decode64", {"route_few"}),
        ("qwen3:bfloat16:swiglu::pools", {"pool_limit", "pool_slot"}),
        ("decode64:bfloat16:swiglu::pools", {"route_few"}),
        ("qwen3:bfloat16:swiglu::layout", {"pool_limit", "propose"}),
        ("decode64:bfloat16:swiglu::layout", {"route_few"}),
    ],
    ids=[
        "router options",
        "tanh GELU",
        "clamped",
        "gpt-oss",
        "relu2",
        "clamped in fp16",
        "autocast",
        "unfused experts",
        "replicas",
        "decoding",
        "pools",
        "decoding with pools",
        "a layout",
        "decoding with a layout",
    ],
)
def test_the_other_paths_do_not_spill(case, names):
    for _, kernels in compile_steps(90, case):
        assert names <= {kernel["name"] for kernel in kernels}
        assert not any(kernel["spilled_bytes"] for kernel in kernels), kernels


@pytest.mark.parametrize("arch", [exhaustive(80), 90])
def test_the_quantized_products(arch):
    steps = dict(compile_steps(arch, "quantized", "quantized-fp16", "quantized-tf32"))
    units = [kernel["matrix_unit"] for kernel in steps["quantized"]]
    assert units == [None, MATRIX_UNITS[arch], MATRIX_UNITS[arch]] * 5
    assert not any(kernel["spilled_bytes"] for kernel in steps["quantized"]), steps


@pytest.mark.skipif(
    Version(knobs.nvidia.ptxas.version) >= Version("13.3"), reason="this ptxas is free of the fault"
)
def test_a_race_with_a_wgmma_is_found():
    ((_, kernels),) = compile_unchecked(90, "quantized-pipelined")
    assert any(kernel["racing_writes"] for kernel in kernels)
