"""GPUs that the kernels do not support, imitated with CPU tensors."""

import warnings

import pytest
import torch

import capmoe
from capmoe.ops import backend, logits
from tests.support.compare import assert_same_bits, step


@pytest.fixture(
    params=[("Tesla T4", (7, 5), None), ("AMD Instinct MI300X", (9, 4), "7.1")],
    ids=["T4", "ROCm"],
)
def pretend_to_be_on_gpu(request, monkeypatch):
    """A function that makes every tensor claim to be on that GPU, and returns the GPU's name."""
    name, capability, hip = request.param

    def pretend():
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda self: True))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.version, "hip", hip)
        return name

    backend.is_supported_gpu.cache_clear()
    backend._warn_once.cache_clear()
    yield pretend
    backend.is_supported_gpu.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_auto_uses_the_torch_backend_and_warns_once(pretend_to_be_on_gpu, dtype):
    layer, x = capmoe.MoE(8, 8, 4, dtype=dtype), torch.randn(20, 8, dtype=dtype)
    expected = step(layer, x)[0]
    name = pretend_to_be_on_gpu()
    with pytest.warns(UserWarning, match=f"got {name}, so capmoe uses its slower torch") as caught:
        assert_same_bits(step(layer, x)[0], expected)
        capmoe.MoE(8, 8, 2, dtype=dtype)(x)
        capmoe.route(x, 2, 1.0)
    assert len(caught) == 1


def test_the_torch_backend_is_silent_and_triton_raises(pretend_to_be_on_gpu):
    x, name = torch.randn(20, 8, dtype=torch.bfloat16), pretend_to_be_on_gpu()
    with warnings.catch_warnings(action="error"):
        capmoe.MoE(8, 8, 4, backend="torch", dtype=x.dtype)(x)
    with pytest.raises(RuntimeError, match=f"sm_80 or later, got {name}: pass backend='torch'"):
        capmoe.MoE(8, 8, 4, backend="triton", dtype=x.dtype)(x)


def test_choosing_the_backend_does_not_break_a_compiled_graph(pretend_to_be_on_gpu):
    def double_if_torch(x):
        return 2 * x if backend._on_gpu("auto", x.device) == "torch" else x

    torch.compiler.reset()
    compiled = torch.compile(double_if_torch, fullgraph=True, backend="eager")
    pretend_to_be_on_gpu()
    with pytest.warns(UserWarning, match="slower torch backend"):
        assert compiled(torch.ones(1)) == 2


def test_an_fp16_router_works_with_allow_fp16_accumulation(monkeypatch):
    def mm_as_on_cuda(left, right, out_dtype):
        if left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError("out_dtype cannot go with allow_fp16_accumulation")
        return left.to(out_dtype) @ right.to(out_dtype)

    router, x = capmoe.MoE(8, 8, 4, dtype=torch.float16).gate, torch.randn(5, 8).half()
    expected = router(x)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda self: True))
    monkeypatch.setattr(logits, "is_supported_gpu", lambda device: True)
    monkeypatch.setattr(torch, "mm", mm_as_on_cuda)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert_same_bits([router(x)], [expected])
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
