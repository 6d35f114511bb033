"""Writing and reading files, and refusing bad ones."""

import copy
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import capmoe
from capmoe.cli import main
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near
from tests.support.stored import dequantized_layer, gguf, random_blocks, write_gguf

# isort: split
from capmoe.storage import ExpertFile, export

F32 = TOLERANCE[torch.float32]


def small_model(**options):
    torch.manual_seed(0)
    return nn.Sequential(*(capmoe.MoE(32, 64, 4, 2, None, **options) for _ in range(2))).eval()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "experts.gguf"


def test_export_uses_llama_cpps_names_default_types_and_page_alignment(target, path):
    model = nn.ModuleDict({"7": capmoe.MoE(256, 256, 3, shared_hidden=32, shared_gate=True)})
    export(model, path)
    tensors = gguf.GGUFReader(path).tensors
    assert {tensor.name: tensor.tensor_type.name for tensor in tensors} == {
        "blk.7.ffn_gate_inp.weight": "F32",
        "blk.7.ffn_gate_inp_shexp.weight": "F32",
        **{f"blk.7.ffn_{kind}_exps.weight": "Q4_K" for kind in ("gate", "up", "down")},
        **{f"blk.7.ffn_{kind}_shexp.weight": "Q8_0" for kind in ("gate", "up", "down")},
    }
    assert all(tensor.data_offset % 16384 == 0 for tensor in tensors)
    layer = ExpertFile(path).layer(7, backend=target.backend)
    for x in (torch.randn(1, 256), torch.randn(12, 256)):
        assert_near([layer(x)], [dequantized_layer(path, 7, 2)(x)], F32)
        assert_near([layer(x)], [model["7"](x)], 0.15)


@pytest.mark.parametrize(
    "options",
    [{"activation": "relu"}, {"activation": "geglu", "bias": True, **EVERY_OPTION}],
    ids=["plain", "every option"],
)
def test_unquantized_experts_give_the_models_outputs(target, path, options):
    model = small_model(backend=target.backend, **options)
    for bias in model.buffers():
        bias.normal_(std=0.1)
    x, mask = torch.randn(2, 9, 32), torch.rand(2, 9) > 0.2
    export(model, path, routed="F32", shared="F32")
    file = ExpertFile(path, predict=True)
    assert file.layers == (0, 1)
    limited = {"capacity_factor": 0.6, "min_capacity": 1}
    limited |= {name: options[name] for name in options.keys() & {"reroute", "pools"}}
    alone = file.layer(1, backend=target.backend, **limited).train()
    model[1].capacity_factor = 0.6
    assert_near([alone(x, mask)], [model[1].train()(x, mask)], F32)
    assert alone.stats.dropped == model[1].stats.dropped > 0

    with torch.device("meta"):
        empty = small_model(backend=target.backend, **options)
    file.attach(empty)
    file.attach(empty)  # a model that is already mapped can take a file again
    model[1].capacity_factor = None
    assert_near([copy.deepcopy(empty)(x)], [model(x)], F32)
    assert sum(parameter.numel() for parameter in empty.parameters()) <= 2 * 5 * 32


def test_quantized_experts_with_biases_for_few_rows_and_many(path):
    layer, x = small_model(bias=True, shared_hidden=32)[0], torch.randn(9, 32)
    export(layer, path, routed="Q8_0")
    mapped = ExpertFile(path).layer(0)
    together = mapped(x)
    assert mapped.stats.load.min() <= 4 < mapped.stats.load.max()
    assert_near([together], [torch.cat([mapped(token[None]) for token in x])], F32)
    assert_near([together], [layer(x)], 0.01)


def test_16_bit_layers_and_autocast(path):
    model, x = small_model(shared_hidden=32), torch.randn(5, 32)
    export(model, path, routed="Q8_0")
    expected, file = model[0](x.bfloat16().float()), ExpertFile(path)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = file.layer(0)(x)
    for y in (mixed, file.layer(0, dtype=torch.bfloat16)(x.bfloat16())):
        assert y.dtype == torch.bfloat16
        assert_near([y], [expected], 0.02)
    assert file.layer(0)(x[:0]).shape == (0, 32)


def test_a_file_of_format_1_still_opens():
    """`export` wrote the file from small_model(bias=True, **EVERY_OPTION)[:1], as Q8_0."""
    folder = Path(__file__).parent
    layer = ExpertFile(folder / "format_1.gguf").layer(0)
    x, expected = torch.from_numpy(np.load(folder / "format_1.npy"))
    assert_near([layer(x)], [expected], F32)


def test_export_warns_once_for_each_kind_of_fallback(path):
    with warnings.catch_warnings(record=True, action="default") as caught:
        export(nn.Sequential(*(capmoe.MoE(96, 50, 2) for _ in range(2))), path)
    assert [str(warning.message) for warning in caught] == [
        f"rows of {columns} do not fill Q4_K's blocks of 256, so they are stored as {kind}"
        for columns, kind in ((96, "Q5_0"), (50, "F16"))
    ]


def test_export_is_atomic_and_does_not_disturb_open_layers(path):
    model, x = small_model(), torch.randn(3, 32)
    export(model, path, routed="F32")
    before, layer = path.read_bytes(), ExpertFile(path).layer(0)
    expected = layer(x)
    model[1].experts.down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(
        ValueError, match=r"experts.gguf: blk.1.ffn_down_exps.weight must be finite"
    ):
        export(model, path, routed="Q8_0")
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    export(model[0], path, routed="Q8_0")
    assert torch.equal(layer(x), expected)


def mixed_tensors():
    rng = np.random.default_rng(0)
    return {
        "token_embd.weight": (np.zeros((1, 176), np.uint8), "Q5_K"),
        "blk.0.ffn_gate_inp.weight": rng.normal(size=(4, 256)).astype(np.float32),
        "blk.0.ffn_gate_inp_shexp.weight": rng.normal(0, 0.1, size=256).astype(np.float32),
        "blk.0.ffn_gate_exps.weight": (random_blocks("Q4_K", 4, 96, 256), "Q4_K"),
        "blk.0.ffn_up_exps.weight": (random_blocks("Q6_K", 4, 96, 256), "Q6_K"),
        "blk.0.ffn_down_exps.weight": (random_blocks("Q5_0", 4, 256, 96), "Q5_0"),
        "blk.0.ffn_gate_shexp.weight": (random_blocks("Q8_0", 20, 256), "Q8_0"),
        "blk.0.ffn_up_shexp.weight": (random_blocks("Q4_K", 20, 256), "Q4_K"),
        "blk.0.ffn_down_shexp.weight": rng.normal(size=(256, 20)).astype(np.float16),
    }


@pytest.mark.parametrize(("architecture", "normalize"), [("qwen2moe", False), ("llama", True)])
def test_a_file_of_mixed_types(path, architecture, normalize):
    write_gguf(path, architecture, mixed_tensors(), expert_used_count=2)
    expected = dequantized_layer(path, 0, 2, normalize_gates=normalize)
    for x in (0.1 * torch.randn(1, 256), 0.1 * torch.randn(40, 256)):
        assert_near([ExpertFile(path).layer(0)(x)], [expected(x)], F32)


def test_a_file_in_splits(tmp_path, path):
    tensors, x = list(mixed_tensors().items()), torch.randn(2, 256)
    write_gguf(path, "olmoe", dict(tensors), expert_used_count=2)
    splits = [tmp_path / f"model-0000{at}-of-00002.gguf" for at in (1, 2)]
    write_gguf(splits[0], "olmoe", dict(tensors[:4]), expert_used_count=2)
    write_gguf(splits[1], "olmoe", dict(tensors[4:]))
    assert torch.equal(ExpertFile(splits[1]).layer(0)(x), ExpertFile(path).layer(0)(x))


def test_an_unknown_architecture_is_not_guessed(path):
    write_gguf(path, "other", mixed_tensors(), expert_used_count=2)
    with pytest.raises(ValueError, match="pass activation, normalize_gates"):
        ExpertFile(path).layer(0)
    assert ExpertFile(path).layer(0, activation="geglu", normalize_gates=True).top_k == 2


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's llama-quantize")
def test_a_file_that_llama_cpp_quantized(tmp_path, path):
    rng, d, tensors = np.random.default_rng(0), 256, {}
    for number, (h, shared) in enumerate([(96, 40), (256, 256), (96, 96)]):
        shapes = {"gate_inp": (4, d), "gate_inp_shexp": (d,), "down_exps": (4, d, h)}
        shapes |= {"gate_exps": (4, h, d), "up_exps": (4, h, d), "down_shexp": (d, shared)}
        for name, shape in (shapes | {"gate_shexp": (shared, d), "up_shexp": (shared, d)}).items():
            tensors[f"blk.{number}.ffn_{name}.weight"] = rng.normal(0, 0.05, shape).astype("f")
        tensors[f"blk.{number}.attn_v.weight"] = rng.normal(0, 0.05, (d, d)).astype("f")
    tensors = {name.replace("blk.1.", "blk.3."): value for name, value in tensors.items()} | tensors
    settings = {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-6}
    write_gguf(
        tmp_path / "f32.gguf", "qwen2moe", tensors, block_count=4, context_length=64,
        embedding_length=d, feed_forward_length=d, expert_count=4, expert_used_count=2, **settings,
    )  # fmt: skip
    subprocess.run(["llama-quantize", tmp_path / "f32.gguf", path, "Q4_K_M", "1"], check=True)
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert types == {"Q4_K", "Q6_K", "Q5_0", "Q8_0", "F16", "F32"}
    for number in range(4):
        ours = ExpertFile(path).layer(number)
        for x in (torch.randn(1, d), torch.randn(30, d)):
            same = dequantized_layer(path, number, 2, normalize_gates=False)
            assert_near([ours(x)], [same(x)], F32)
            assert_near([ours(x)], [ExpertFile(tmp_path / "f32.gguf").layer(number)(x)], 0.2)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("up_exps", None, "is missing"),
        ("gate_inp", None, "is missing"),
        ("down_shexp", None, "is missing"),
        ("up_exps", np.zeros((4, 64, 256), "f"), r"has shape \[4, 64, 256\], where \[4, 96, 256\]"),
        ("down_exps", np.zeros((256, 96), "f"), "has shape .* 3 dimensions are needed"),
        ("up_exps", np.zeros((4, 96, 256), np.int8), "has type I8, which gguf cannot unpack"),
    ],
)
def test_opening_refuses_a_bad_tensor_by_name(path, name, tensor, message):
    tensors = mixed_tensors() | {f"blk.0.ffn_{name}.weight": tensor}
    write_gguf(path, "qwen2moe", {k: value for k, value in tensors.items() if value is not None})
    with pytest.raises(ValueError, match=rf"experts.gguf: blk.0.ffn_{name}.weight {message}"):
        ExpertFile(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs", "is neither a GGUF nor a safetensors file"),
        (b"\2\0\0\0\0\0\0\0[]", "is neither a GGUF nor a safetensors file"),
        (b"\2\0\0\0\0\0\0\0{}", "holds no experts"),
        (b"GGUF\3\0\0\0" + b"\xff" * 40, "has a truncated or damaged GGUF header"),
        (b"GGUF\0\0\0\3" + bytes(40), "has a .* header: it is big-endian"),
        (b"GGUF\1\0\0\0" + bytes(40), "has a .* header: its version is 1"),
    ],
)
def test_a_file_of_another_format_is_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"experts.gguf {message}"):
        ExpertFile(path)


def test_a_tensor_that_is_stored_twice_is_refused(path):
    write_gguf(path, "olmoe", mixed_tensors())
    path.write_bytes(path.read_bytes().replace(b"ffn_down_exps", b"ffn_gate_exps"))
    with pytest.raises(ValueError, match=r"ffn_gate_exps\.weight is stored twice"):
        ExpertFile(path)


def test_a_layer_cannot_have_a_function_as_its_activation(path):
    export(small_model(activation="relu"), path, routed="F32")
    with pytest.raises(ValueError, match="an activation of its own"):
        ExpertFile(path).layer(0, activation=torch.tanh, gated=False)


def test_a_later_format_is_refused(path):
    write_gguf(path, "capmoe", mixed_tensors(), format_version=2)
    with pytest.raises(ValueError, match="format version 2, and this capmoe reads 1"):
        ExpertFile(path)


def test_truncation_is_an_error_at_any_point_and_after_opening(path):
    export(small_model(), path, routed="F32")
    layer, size = ExpertFile(path).layer(1), path.stat().st_size
    os.truncate(path, size - 20000)
    for call in (lambda: ExpertFile(path), lambda: layer(torch.randn(64, 32))):
        with pytest.raises(ValueError, match=r"gguf is truncated: blk.1.ffn_down_exps.weight ends"):
            call()
    for length in (size // 2, 16384, *range(1000, 0, -37)):
        os.truncate(path, length)
        with pytest.raises(ValueError, match=r"experts.gguf .*truncated"):
            ExpertFile(path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: capmoe.MoE(32, 48, 4), r"blk.1.ffn_down_exps.weight has shape \[32, 64\]"),
        (lambda: capmoe.MoE(32, 64, 5), r"blk.1.ffn_gate_inp.weight has shape \[4, 32\]"),
        (lambda: capmoe.MoE(32, 64, 4, shared_hidden=8), "shared expert, and the file has none"),
        (lambda: capmoe.MoE(32, 64, 4, bias=True), "down_proj_bias, and the file has none"),
        (lambda: capmoe.MoE(32, 64, 4, activation="geglu"), "is for swiglu, and 1 uses geglu"),
        (
            lambda: nn.Sequential(*[nn.Identity()] * 5, capmoe.MoE(32, 64, 4)),
            r"which of its layers is 1\.5",
        ),
    ],
)
def test_attach_refuses_a_mismatched_model_and_leaves_it_unchanged(path, other, message):
    model = small_model()
    export(model, path, routed="F32")
    model[1] = other()
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        ExpertFile(path).attach(model)
    assert repr(model) == before


def test_a_part_of_the_model_does_not_get_another_parts_experts(path):
    model = nn.ModuleDict({"encoder": small_model(), "decoder": small_model()})
    export(model, path, routed="F32")
    for part in (model["encoder"], model["encoder"][1]):
        with pytest.raises(
            ValueError, match=r"cannot tell which of its layers is .* attach the whole"
        ):
            ExpertFile(path).attach(part)
    model["encoder"], model["decoder"][1].top_k = nn.Identity(), 3
    with pytest.warns(UserWarning) as caught:
        ExpertFile(path).attach(model)
    assert "does not use layers [2, 3]" in str(caught[0].message)
    assert "top_k is 2 in the file and 3 in the model" in str(caught[1].message)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"top_k"', b'"top_j"', "routing options that cannot be used.*top_j"),
        (b'"top_k": 2', b'"top_k": 9', "routing options that cannot be used: top_k"),
        (b'{"activation"', b'["activation"', r"capmoe\.blk\.0\.options is damaged"),
        ((49152).to_bytes(8, "little"), (49153).to_bytes(8, "little"), "is at 49153, not 49152"),
    ],
)
def test_a_damaged_header_is_refused(path, old, new, message):
    export(small_model()[0], path, routed="F32")
    head, _, tail = path.read_bytes()[:4096].rpartition(old)
    path.write_bytes(head + new + tail + path.read_bytes()[4096:])
    with pytest.raises(ValueError, match=f"experts.gguf.*{message}"):
        ExpertFile(path)


def test_unknown_tensors_unknown_scores_and_missing_splits_are_refused(path):
    write_gguf(path, "olmoe", mixed_tensors() | {"blk.0.ffn_up_exps.scale": np.ones(4, "f")})
    with pytest.raises(ValueError, match=r"ffn_up_exps\.scale is part of an MoE layer"):
        ExpertFile(path)
    biased = mixed_tensors() | {"blk.0.exp_probs_b.bias": np.ones(4, "f")}
    write_gguf(path, "deepseek2", biased, expert_used_count=2)
    with pytest.raises(ValueError, match="pass score"):
        ExpertFile(path).layer(0)
    write_gguf(path, "split", mixed_tensors(), count=2)
    with pytest.raises(ValueError, match="is one of 2 splits"):
        ExpertFile(path)


def test_a_call_that_needs_gradients_is_refused(path):
    export(small_model(), path, routed="F32")
    layer, x = ExpertFile(path).layer(0), torch.randn(3, 32, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"gguf: blk.0.ffn_up_exps.weight .*torch.no_grad"):
        layer(x)
    with torch.no_grad():
        assert layer(x).shape == x.shape


def test_inspect_reports_the_shared_experts_share_of_the_bytes(path, capsys):
    """The layer has 256 routed experts in Q4_K, top-8, and one shared expert in Q8_0."""
    rows = {"Q4_K": 144 * 256 * 3, "Q8_0": 272 * 256 * 3}
    tensors = {"blk.0.ffn_gate_inp.weight": np.zeros((256, 256), "f")}
    for kind in ("gate", "up", "down"):
        tensors[f"blk.0.ffn_{kind}_exps.weight"] = (np.zeros((256, 256, 144), np.uint8), "Q4_K")
        tensors[f"blk.0.ffn_{kind}_shexp.weight"] = (np.zeros((256, 272), np.uint8), "Q8_0")
    write_gguf(path, "deepseek2", tensors, expert_used_count=8)
    assert main(["inspect", str(path)]) == 0
    total, read = 256 * rows["Q4_K"] + rows["Q8_0"], 8 * rows["Q4_K"] + rows["Q8_0"]
    shown = capsys.readouterr().out
    for expected in (
        f"experts: {total:,} bytes",
        "routed, Q4_K: 28,311,552 bytes, 4.500 bits",
        "shared, Q8_0: 208,896 bytes, 8.500 bits a weight, 0.73%",
        f"read for each token: {read:,} bytes",
        "resident now: ",
    ):
        assert expected in shown
    assert main(["inspect", str(path.with_name("absent"))]) == 2
    assert capsys.readouterr().err.count("\n") == 1
