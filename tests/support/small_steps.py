"""Small steps that reach every kernel and both ways of loading, for a sanitizer."""

import torch

import capmoe
from capmoe.kernels import multiply_quantized
from tests.support.compare import step

# The weights and the bytes in a block of each type.
BLOCKS = {
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
    "Q5_0": (32, 22),
    "Q8_0": (32, 34),
}


def layer_steps():
    for tokens, sizes, dtype in [
        (1100, (136, 136, 3, 2, 0.3), torch.bfloat16),
        (200, (64, 192, 2, 1, 1.0), torch.bfloat16),  # a tile's last piece is outside the matrix
        (5, (72, 40, 13, 3, 1.0), torch.bfloat16),
        (70, (33, 17, 5, 2, 1.0), torch.float32),
    ]:
        router = {"reroute": 1, "score": "sigmoid", "choice_bias": True} if tokens == 70 else {}
        layer = capmoe.MoE(*sizes, bias=True, z_weight=0.1, backend="triton", dtype=dtype, **router)
        x = torch.randn(tokens, sizes[0], dtype=dtype)
        results, _ = step(layer, x, torch.arange(tokens) > 0)
        layer.capacity_factor = None
        with torch.no_grad():  # a decoding step
            results.append(layer.eval()(x[:9]))
        assert all(result.isfinite().all() for result in results)
        print(f"{tokens} tokens, {sizes}, {dtype}: finite")


def quantized_products():
    for kind, (weights, size) in BLOCKS.items():
        columns = 256 + weights
        # Bytes below 32 make small, finite fp16 scales, wherever a block keeps them.
        packed = torch.randint(32, (70, columns // weights * size), dtype=torch.uint8)
        for tokens in (1, 70):  # one for each of the two kernels
            x = torch.randn(tokens, columns, dtype=torch.bfloat16)
            assert multiply_quantized(x, packed, kind).isfinite().all()
        print(f"{kind}: finite")


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        layer_steps()
        quantized_products()
