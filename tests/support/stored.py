"""Helpers that write files of experts, and read them back with the `gguf` package."""

import numpy as np
import pytest
import torch

import capmoe

gguf = pytest.importorskip("gguf")
pytest.importorskip("numba")
Type = gguf.GGMLQuantizationType
ON_TRITON = ["Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q8_0"]
ON_CPU = [*ON_TRITON, "Q4_0", "IQ4_XS", "MXFP4"]
SCALE_BYTES = {"Q4_K": (0, 4), "Q5_K": (0, 4), "Q6_K": (208, 210), "Q3_K": (108, 110)}


def random_blocks(kind, *shape):
    """Return packed rows of random bits, except that their fp16 scales are small."""
    rng, (block, size) = np.random.default_rng(sum(shape)), gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (np.prod(shape) // block, size), np.uint8)
    start, end = SCALE_BYTES.get(kind, (0, 2))
    scales = rng.normal(0, 2e-4, (len(blocks), (end - start) // 2)).astype(np.float16)
    blocks[:, start:end] = scales.view(np.uint8)
    if kind == "MXFP4":  # its scale is a one-byte exponent
        blocks[:, 0] = rng.integers(115, 122, len(blocks))
    return blocks.reshape(*shape[:-1], -1)


def dequantize(packed, kind):
    return torch.from_numpy(gguf.dequantize(np.asarray(packed), Type[kind]).copy())


def write_gguf(path, architecture, tensors, **settings):
    """`tensors` maps names to an array, or to (packed rows, type)."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({"tokenizer.ggml.tokens": ["a", "b"]} | settings).items():
        name = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(name, value, kind)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def dequantized_layer(path, number, top_k, **options):
    """Build an ordinary layer with the weights that `gguf` reads from the file."""
    prefix = f"blk.{number}.ffn_"
    weights = {
        tensor.name.removeprefix(prefix).removesuffix(".weight"): dequantize(
            tensor.data, tensor.tensor_type.name
        )
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name.startswith(prefix)
    }
    state = {
        "gate.weight": weights["gate_inp"],
        "experts.gate_up_proj": torch.cat([weights["gate_exps"], weights["up_exps"]], 1),
        "experts.down_proj": weights["down_exps"],
    }
    if "up_shexp" in weights:
        options["shared_hidden"] = len(weights["up_shexp"])
        for kind in ("gate", "up", "down"):
            state[f"shared_expert.{kind}_proj.weight"] = weights[f"{kind}_shexp"]
    if "gate_inp_shexp" in weights:
        options["shared_gate"] = True
        state["shared_expert_gate.weight"] = weights["gate_inp_shexp"].view(1, -1)
    experts, d, h = weights["down_exps"].shape
    layer = capmoe.MoE(d, h, experts, top_k, None, **options)
    layer.load_state_dict(state)
    return layer.requires_grad_(False)
