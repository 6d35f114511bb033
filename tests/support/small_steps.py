"""Small training steps that reach every kernel and both ways of loading, for a sanitizer."""

import torch

import capmoe
from tests.support.compare import step

if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        for tokens, sizes, dtype in [
            (1100, (136, 136, 3, 2, 0.3), torch.bfloat16),
            (5, (72, 40, 13, 3, 1.0), torch.bfloat16),
            (70, (33, 17, 5, 2, 1.0), torch.float32),
        ]:
            router = {"reroute": 1, "score": "sigmoid", "choice_bias": True} if tokens == 70 else {}
            layer = capmoe.MoE(
                *sizes, bias=True, z_weight=0.1, backend="triton", dtype=dtype, **router
            )
            x = torch.randn(tokens, sizes[0], dtype=dtype)
            results, _ = step(layer, x, torch.arange(tokens) > 0)
            assert all(result.isfinite().all() for result in results)
            print(f"{tokens} tokens, {sizes}, {dtype}: finite")
