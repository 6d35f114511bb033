"""Quantized layers on a CPU, checked against ordinary layers with the same weights."""

import copy

import numpy as np
import pytest
import torch

import capmoe
from capmoe.core.activations import ACTIVATIONS
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near
from tests.support.stored import (
    ON_CPU,
    Type,
    dequantize,
    dequantized_layer,
    gguf,
    random_blocks,
    write_gguf,
)

# isort: split
from capmoe.storage import ExpertFile, export
from capmoe.storage.mapping import READABLE

F32 = TOLERANCE[torch.float32]


def pair(folder, **options):
    """Return a layer whose weights Q8_0 holds exactly, and a copy that is served from a file."""
    torch.manual_seed(0)
    options = {"top_k": 3, "shared_hidden": 96} | options
    layer = capmoe.MoE(32, 64, 8, capacity_factor=None, device="cpu", **options)
    for name, weight in layer.requires_grad_(False).eval().named_parameters():
        if "proj" in name and "bias" not in name:
            weight.copy_(dequantize(gguf.quantize(weight.numpy(), Type.Q8_0), "Q8_0"))
    export(layer, folder / "experts.gguf", routed="Q8_0")
    mapped = copy.deepcopy(layer)
    ExpertFile(folder / "experts.gguf").attach(mapped)
    return layer, mapped


@pytest.mark.parametrize(
    "options",
    [
        *({"activation": name, "bias": True} for name in ACTIVATIONS),
        {"top_k": 1, "shared_hidden": None},
        {"normalize_gates": False, "shared_gate": True},
        {"score": "sigmoid", "gate_scale": 2.5},
        {"score": "sigmoid", "normalize_gates": False},
        EVERY_OPTION | {"shared_hidden": 32},
    ],
    ids=str,
)
def test_outputs_and_loads_equal_the_ordinary_layers(tmp_path, options):
    layer, mapped = pair(tmp_path, **options)
    for tokens in (0, 1, 3, 40):
        x = 3 * torch.randn(tokens, 32)
        assert_near([mapped(x), mapped(x, return_routing=True)[0]], [layer(x)] * 2, F32)
        with capmoe.collect(mapped) as step:
            mapped(x)
        assert torch.equal(step.stats.load, layer.stats.load)
        assert capmoe.aux_loss(mapped) == capmoe.aux_loss(layer)


def test_ties_padding_a_capacity_and_nan(tmp_path):
    layer, mapped = pair(tmp_path)
    for module in (layer, mapped):
        module.gate.weight[1:5] = module.gate.weight[5]
    x, mask = torch.randn(30, 32), torch.arange(30) % 4 > 0
    assert_near([mapped(x)], [layer(x)], F32)
    with capmoe.padding_mask(mapped, mask):
        assert_near([mapped(x)], [layer(x, mask)], F32)
    x[7, 0] = torch.nan
    torch.testing.assert_close(mapped(x), layer(x), equal_nan=True)
    layer.eval_capacity_factor = mapped.eval_capacity_factor = 0.75
    torch.testing.assert_close(mapped(x), layer(x), equal_nan=True)
    assert mapped.stats.dropped == layer.stats.dropped > 0


@pytest.mark.parametrize("part", ["gate", "experts", "shared_expert", "shared_expert.up_proj"])
def test_the_fast_path_skips_no_hook(tmp_path, part):
    layer, mapped = pair(tmp_path)
    for module in (layer, mapped):
        module.get_submodule(part).register_forward_hook(lambda *call: -call[2])
    x = torch.randn(2, 32)
    assert_near([mapped(x)], [layer(x)], F32)


def test_a_shared_expert_with_a_clamp_is_not_fused(tmp_path):
    layer, _ = pair(tmp_path)
    base = type(layer.shared_expert)
    clamped = {"forward": lambda self, x: base.forward(self, x).clamp(max=7)}
    layer.shared_expert.__class__ = type("Clamped", (base,), clamped)
    x = 30 * torch.randn(2, 32)
    expected = layer(x)
    ExpertFile(tmp_path / "experts.gguf").attach(layer)
    assert_near([layer(x)], [expected], F32)


def test_the_thread_count_does_not_change_the_result(tmp_path):
    (_, mapped), x, before = pair(tmp_path), torch.randn(20, 32), torch.get_num_threads()
    routing, results = mapped(x, return_routing=True)[1], []
    for threads in (1, 2, before):
        torch.set_num_threads(threads)
        results.append(mapped.run_experts(x, routing))
    assert torch.equal(results[0], results[1])


SAMPLE = ("Q6_K", "MXFP4", "Q3_K", "IQ4_NL")  # the first two have a kernel, and the others do not


def unpackable(kind):
    try:
        return gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), "B"), kind) is not None
    except NotImplementedError:
        return False


def test_the_readable_types_are_those_that_gguf_unpacks():
    assert {kind.name for kind in Type if unpackable(kind)} == READABLE


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind.name, marks=[] if kind.name in SAMPLE else [pytest.mark.exhaustive])
        for kind in Type
        if unpackable(kind) and kind.name[0] not in "FB"
    ],
)
def test_every_type_that_gguf_unpacks(tmp_path, kind, recwarn):
    packed = random_blocks(kind, 2, 256, 256)
    # Each type keeps its scales in another place, so blocks with large weights are zeroed.
    blocks = packed.reshape(-1, gguf.GGML_QUANT_SIZES[Type[kind]][1])
    with np.errstate(all="ignore"):
        blocks[~(dequantize(blocks, kind).abs().amax(1) < 10).numpy()] = 0
    tensors = {"gate_inp": np.eye(2, 256, dtype="f"), "down_exps": (packed, kind)}
    tensors |= dict.fromkeys(("gate_exps", "up_exps"), (random_blocks("Q4_K", 2, 256, 256), "Q4_K"))
    tensors = {f"blk.{n}.ffn_{name}.weight": v for name, v in tensors.items() for n in (0, 1)}
    write_gguf(tmp_path / "m.gguf", "llama", tensors, expert_used_count=2)
    file, x = ExpertFile(tmp_path / "m.gguf"), torch.randn(3, 256)
    for number in file.layers:
        expected = dequantized_layer(file.path, number, 2)(x)
        assert expected.any()
        assert_near([file.layer(number, device="cpu")(x)], [expected], F32)
    notices = [w for w in recwarn if f"{kind} has no kernel" in str(w.message)]
    assert len(notices) == (kind not in ON_CPU)
