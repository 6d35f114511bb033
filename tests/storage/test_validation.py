"""A file is either read correctly or refused. It never gives wrong weights."""

import contextlib
import fcntl
import json
import random
import runpy
import shutil
import struct
import sys

import numpy as np
import pytest
import torch
from torch import nn

import capmoe
from capmoe.cli import main
from tests.support.compare import assert_near, assert_same_bits
from tests.support.stored import dequantized_layer, gguf, write_gguf

# isort: split
from safetensors.torch import save, save_file

from capmoe.storage import ExpertFile, export

OPTIONS = {"top_k": 2, "activation": "swiglu", "normalize_gates": True}
X = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


def layer_of(seed):
    torch.manual_seed(seed)
    return capmoe.MoE(32, 32, 4, 2, None).eval().requires_grad_(False)


def llama_cpp_tensors(*numbers):
    rng = np.random.default_rng(0)
    shapes = {"gate_inp": (4, 32)} | {f"{p}_exps": (4, 32, 32) for p in ("gate", "up", "down")}
    return {
        f"blk.{number}.ffn_{name}.weight": rng.normal(0, 0.2, shape).astype("f")
        for number in numbers
        for name, shape in shapes.items()
    }


def with_header(raw, change):
    (size,) = struct.unpack("<Q", raw[:8])
    header = change(raw[8 : 8 + size])
    return struct.pack("<Q", len(header)) + header + raw[8 + size :]


def overlapping(header):
    entries = json.loads(header)
    entry = entries["experts.down_proj"]
    entry["data_offsets"] = [at + 64 for at in entry["data_offsets"]]
    return json.dumps(entries).encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: with_header(raw, overlapping),
        lambda raw: raw[:1000] + bytes(4) + raw[1000:],
        lambda raw: raw.replace(b"\n", b"\r\n"),
        lambda raw: raw[:-1],
    ],
)
def test_a_damaged_safetensors_file_is_refused(tmp_path, damage):
    (tmp_path / "model.safetensors").write_bytes(damage(save(layer_of(0).state_dict())))
    with pytest.raises(ValueError, match=r"model\.safetensors is .* truncated or damaged"):
        ExpertFile(tmp_path)


@pytest.mark.parametrize("spaces", range(4))
def test_a_header_need_not_be_padded(tmp_path, spaces):
    raw = with_header(save(layer_of(0).state_dict()), lambda text: text.rstrip() + b" " * spaces)
    (tmp_path / "model.safetensors").write_bytes(raw)
    assert_near([ExpertFile(tmp_path).layer(0, **OPTIONS)(X)], [layer_of(0)(X)], 1e-6)


def test_the_index_decides_which_shard_a_tensor_comes_from(tmp_path):
    state, key = layer_of(0).state_dict(), "experts.down_proj"
    save_file({key: state[key]}, tmp_path / "a")
    save_file(state | {key: -state[key]}, tmp_path / "b")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(state, "b") | {key: "a"}}))
    assert_near([ExpertFile(tmp_path).layer(0, **OPTIONS)(X)], [layer_of(0)(X)], 1e-6)
    index.write_text(json.dumps({"weight_map": dict.fromkeys(state, "a")}))
    with pytest.raises(ValueError, match="is missing, though the index puts it there"):
        ExpertFile(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".index.json", b"{}"),
        (".index.json", b'{"weight_map": []}'),
        (".index.json", b'{"weight_map": {"a": 1}}'),
        (".index.json", b"[" * 100_000),
        ("", b'{"a":{"dtype":"F32","shape":[1],"data_offsets":[0,Infinity]}}'),
        ("", b"[" * 100_000),
    ],
    ids=range(6),
)
def test_inspect_names_a_malformed_file_in_one_line(tmp_path, capsys, name, content):
    head = b"" if name else struct.pack("<Q", len(content))
    (tmp_path / f"model.safetensors{name}").write_bytes(head + content)
    assert main(["inspect", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"model.safetensors{name} is " in line


@pytest.mark.parametrize("inserted", [1, 4, 32, 16384])
def test_a_gguf_file_with_inserted_bytes_is_refused(path, inserted):
    export(layer_of(0), path, routed="Q8_0")
    raw = path.read_bytes()
    path.write_bytes(raw[:40000] + bytes(inserted) + raw[40000:])
    with pytest.raises(ValueError, match="bytes after its last tensor"):
        ExpertFile(path)


def test_unusual_but_valid_gguf_headers_open(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_expert_used_count(2)
    writer.add_custom_alignment(8)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_array("strings", [["a"], ["b", "c"]])
    writer.add_key_value("latin-1", b"caf\xe9", gguf.GGUFValueType.STRING)
    odd = {"rank 5": np.ones((1, 2, 1, 1, 3), "f"), "empty": np.ones((0, 3), "f")}
    for name, tensor in (odd | llama_cpp_tensors(0) | {"scalar": np.ones((), "f")}).items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_near([ExpertFile(path).layer(0)(X)], [dequantized_layer(path, 0, 2)(X)], 1e-6)


def test_the_older_layout_with_a_tensor_for_each_expert(path):
    tensors = llama_cpp_tensors(0)
    write_gguf(path.with_name("stacked"), "llama", tensors, expert_used_count=2)
    for part in ("gate", "up", "down"):
        stack = tensors.pop(f"blk.0.ffn_{part}_exps.weight")
        tensors |= {f"blk.0.ffn_{part}.{number}.weight": m for number, m in enumerate(stack)}
    write_gguf(path, "llama", tensors, expert_used_count=2)
    assert_same_bits(*([ExpertFile(p).layer(0)(X)] for p in (path, path.with_name("stacked"))))


@pytest.mark.parametrize("architecture", ["glm4moe", "qwen3moe"])
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"weights_scale": 2.5, "gating_func": 2}, {"gate_scale": 2.5, "score": "sigmoid"}),
        ({"gating_func": 3}, {"normalize_gates": True}),
        ({"group_count": 2, "group_used_count": 1}, {"num_groups": 2, "top_groups": 1}),
        ({"group_count": 2}, {}),
        ({"used_count": [1, 3], "weights_scale": 0.0}, {"top_k": 3}),
    ],
)
def test_every_stated_routing_key_is_used(path, architecture, keys, options):
    keys = {f"expert_{k}": v for k, v in ({"used_count": 2, "weights_norm": False} | keys).items()}
    write_gguf(path, architecture, llama_cpp_tensors(0, 1), **keys)
    expected = dequantized_layer(path, 1, **{"top_k": 2, "normalize_gates": False} | options)
    assert_near([ExpertFile(path).layer(1, activation="swiglu")(X)], [expected(X)], 1e-6)


@pytest.mark.parametrize(
    "keys",
    [
        {"expert_gating_func": 4},
        {"expert_group_scale": 0.5},
        {"swiglu_clamp_exp": [7.0]},
        {"expert_count": 5},
    ],
    ids=str,
)
def test_a_key_that_cannot_be_honoured_is_refused(path, keys):
    write_gguf(path, "deepseek2", llama_cpp_tensors(0), **keys)
    with pytest.raises(ValueError, match=f"{min(keys)} = .* capmoe cannot honour"):
        ExpertFile(path).layer(0, **OPTIONS)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_a_file_that_is_overwritten_in_place_is_refused(path, kind):
    export(layer_of(0), path, routed=kind)
    export(layer_of(1), path.with_name("new"), routed=kind)
    file = ExpertFile(path)
    layer = file.layer(0)
    layer(X)
    shutil.copyfile(path.with_name("new"), path)
    for call in (lambda: layer(X), lambda: file.layer(0)):
        with pytest.raises(ValueError, match="has been written to since it was opened"):
            call()


def model_of(names, seeds):
    model = nn.Module()
    for name, seed in zip(names, seeds, strict=False):
        owner = model
        for part in name.split(".")[:-1]:
            owner = owner._modules.setdefault(part, nn.Module())
        owner.add_module(name.split(".")[-1], layer_of(seed))
    return model


@pytest.mark.filterwarnings("ignore:the model does not use")
@pytest.mark.parametrize(
    ("stored", "names", "seeds"),
    [
        ("m.l.1.moe m.l.2.moe", "l.1.mlp l.2.mlp", [0, 1]),
        ("a.l.1.moe m.l.1.moe m.l.2.moe", "m.l.1.mlp m.l.2.mlp", [1, 2]),
        ("s.0.b.0 s.0.b.1 s.1.b.0", "s.0.b.1 s.1.b.0", [1, 2]),
        ("l.0.attn l.0.mlp", "m.l.0.mlp", [1]),
        ("a.l.1.moe m.l.1.moe", "l.1.mlp", None),
        ("a.l.0.moe m.l.1.moe", "m.l.0.mlp m.l.1.mlp", None),
        ("m.l.0.moe m.l.1.moe", "a.l.0.mlp b.l.0.mlp", None),
    ],
)
def test_a_layer_gets_its_own_experts_or_an_error(tmp_path, stored, names, seeds):
    save_file(model_of(stored.split(), range(9)).state_dict(), tmp_path / "model.safetensors")
    model = model_of(names.split(), [9, 9])
    if seeds is None:
        with pytest.raises(ValueError, match="cannot tell which of its layers"):
            ExpertFile(tmp_path).attach(model)
        return
    ExpertFile(tmp_path).attach(model)
    outputs = [model.get_submodule(name)(X) for name in names.split()]
    assert_near(outputs, [layer_of(seed)(X) for seed in seeds], 1e-6)


def test_an_export_removes_abandoned_drafts_and_no_others(tmp_path):
    names = [".m[1].gguf.1.tmp", ".m[1].gguf.2.tmp", ".m1.gguf.3.tmp", ".m[1].gguf.mine.tmp"]
    for name in names:
        (tmp_path / name).touch()
    with (tmp_path / names[1]).open("wb") as running:
        fcntl.flock(running, fcntl.LOCK_EX)
        export(layer_of(0), tmp_path / "m[1].gguf", routed="F32")
    assert {file.name for file in tmp_path.iterdir()} == {*names[1:], "m[1].gguf"}


def test_importing_on_windows_raises(monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(ImportError, match="not supported on Windows"),
    ):
        patch.setattr(sys, "platform", "win32")
        runpy.run_path(capmoe.storage.__file__)


def damaged(raw, header, rng):
    raw, at = bytearray(raw), rng.randrange(header)
    how = rng.choice(["bit", "byte", "number", "cut", "insert", "remove"])
    if how in ("bit", "byte"):
        raw[at] ^= 1 << rng.randrange(8) if how == "bit" else rng.randrange(256)
    elif how == "number":
        raw[at : at + 8] = struct.pack("<Q", rng.choice([0, 1, 9, 2**31, 2**32, 2**63, 2**64 - 1]))
    else:
        at = rng.choice([at, rng.randrange(len(raw))])
        end = {"cut": len(raw), "insert": at, "remove": at + rng.randint(1, 64)}[how]
        raw[at:end] = rng.randbytes(rng.randint(1, 64)) if how == "insert" else b""
    return bytes(raw)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rounds", [150, pytest.param(6000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("form", ["llama.cpp", "export", "safetensors"])
def test_fuzzed_headers_give_the_same_weights_or_a_clear_error(path, form, rounds):
    if form == "llama.cpp":
        write_gguf(
            path, "llama", llama_cpp_tensors(0), expert_used_count=2, expert_weights_scale=1.0
        )
    elif form == "export":
        export(layer_of(0), path, routed="F32")
    else:
        save_file(layer_of(0).state_dict(), path)
    options = OPTIONS | {"gate_scale": 1.0}  # no reader can tell that a stated value has changed
    raw, expected = path.read_bytes(), ExpertFile(path).layer(0, **options)(X)
    rng, opened = random.Random(rounds), 0
    for _ in range(rounds):
        path.unlink()
        path.write_bytes(damaged(raw, 700 if form == "export" else 460, rng))
        with contextlib.suppress(ValueError):
            file = ExpertFile(path)
            y = file.layer(file.layers[0], **options)(X)
            assert str(file) and (torch.equal(y, expected) or only_data_differs(path, raw, file))
            opened += 1
    assert 0 < opened < rounds / 2


def only_data_differs(path, raw, file):
    first = min(tensor.span.start for tensor in file.catalog.tensors.values())
    return path.stat().st_size == len(raw) and path.read_bytes()[first:] != raw[first:]
