"""The layer as an nn.Module: shapes, dtypes, hooks, copies, pickles and bad input."""

import copy
import math
import pickle
import pickletools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import capmoe
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits, step
from tests.support.marks import triton_is_exhaustive


@triton_is_exhaustive
@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 3, 2, 8)])
def test_the_input_can_have_any_leading_shape(target, shape):
    layer, x = capmoe.MoE(8, 8, 4, backend=target.backend), torch.randn(shape)
    mask = torch.ones(shape[:-1], dtype=torch.bool)
    assert torch.equal(layer(x, mask), layer(x.view(-1, 8)).view(shape))


def test_strided_tensors_give_the_results_of_contiguous_ones(target):
    layer = capmoe.MoE(8, 8, 4, backend=target.backend)
    x, mask = torch.randn(16, 12)[::2].T, (torch.rand(24) > 0.3)[::2]
    expected, _ = step(layer, x.contiguous(), mask.contiguous(), torch.ones(12, 8))
    layer.experts.down_proj.data = layer.experts.down_proj.data.mT.contiguous().mT
    assert_same_bits(step(layer, x, mask, torch.ones(()))[0], expected)


@triton_is_exhaustive
def test_the_output_can_be_changed_in_place(target):
    layer, x = capmoe.MoE(8, 8, 4, backend=target.backend), torch.randn(2, 3, 8)
    expected = torch.autograd.grad(layer(x).sum(), layer.gate.weight)
    assert_same_bits(torch.autograd.grad(layer(x).add_(x).sum(), layer.gate.weight), expected)


@triton_is_exhaustive
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lowers_the_experts_but_not_the_router(target, dtype):
    layer, (x, d_out) = capmoe.MoE(32, 16, 4, backend=target.backend), torch.randn(2, 60, 32)
    full, full_routing = step(layer, x, None, d_out)
    with torch.autocast(target.device, dtype):
        mixed, routing = step(layer, x, None, d_out)
        assert layer(x.to(dtype), return_routing=True)[1].scores.dtype == torch.float32
    assert [result.dtype for result in mixed] == [dtype] + [torch.float32] * 5
    assert torch.equal(routing.scores, full_routing.scores)
    assert_near(mixed, full, TOLERANCE[dtype])


def products_and_adds_in_backward(loss, shape):
    """Run backward. Returns the dtype of each matmul, and the number of adds of this shape."""
    products, adds = [], []

    class OpRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "mm" in op.name():
                products.append(args[-1].dtype)
            if op.name().startswith(("aten::add.", "aten::add_.")) and args[0].shape == shape:
                adds.append(op)
            return op(*args, **(kwargs or {}))

    with OpRecorder():
        loss.backward()
    return products, len(adds)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_the_routers_backward_is_two_bf16_products_and_no_add(dtype):
    layer, x = capmoe.MoE(32, 16, 4), torch.randn(60, 32, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = layer(x).sum()
    assert products_and_adds_in_backward(loss, x.shape) == ([torch.bfloat16] * 2, 0)
    assert (x.grad.dtype, layer.gate.weight.grad.dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
def test_a_hook_on_the_router_runs_and_changes_no_result(hook):
    layer, x, seen = capmoe.MoE(8, 8, 4, dtype=torch.float64), torch.randn(20, 8).double(), []
    expected = step(layer, x)[0]
    getattr(layer.gate, hook)(lambda *_: seen.append(None))
    assert_near(step(layer, x)[0], expected, TOLERANCE[torch.float64])
    assert len(seen) == 1


@triton_is_exhaustive
def test_a_bf16_model_keeps_fp32_logits(target):
    layer = capmoe.MoE(2, 8, 2, 1, backend=target.backend, dtype=torch.bfloat16)
    layer.gate.weight.data = torch.tensor([[256, 0], [256, 0.5]]).bfloat16()  # 256.5 rounds to 256
    _, routing = layer(torch.ones(1, 2).bfloat16(), return_routing=True)
    assert routing.experts.item() == 1
    assert routing.scores.item() == pytest.approx(1 / (1 + math.exp(-0.5)))


def test_a_layer_built_on_meta_initialises_like_any_other():
    layer = capmoe.MoE(16, 64, 4, bias=True, device="meta")
    assert layer(torch.empty(5, 16, device="meta")).shape == (5, 16)
    layer.to_empty(device="cpu")
    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    assert_same_bits(layer.parameters(), capmoe.MoE(16, 64, 4, bias=True).parameters())
    assert layer.experts.down_proj.std().item() == pytest.approx((3 * 64) ** -0.5, rel=0.05)


@pytest.mark.parametrize(
    ("options", "experts"),
    [
        ({}, {"gate_up_proj": (4, 10, 3), "down_proj": (4, 3, 5)}),
        (
            {"activation": "relu", "bias": True},
            {
                "up_proj": (4, 5, 3),
                "up_proj_bias": (4, 5),
                "down_proj": (4, 3, 5),
                "down_proj_bias": (4, 3),
            },
        ),
    ],
)
def test_the_state_dict_keeps_its_names_and_shapes(options, experts):
    shapes = {
        key: value.shape for key, value in capmoe.MoE(3, 5, 4, **options).state_dict().items()
    }
    assert shapes == {"gate.weight": (4, 3), **{f"experts.{k}": v for k, v in experts.items()}}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.usefixtures("either_thread")
def test_a_copy_made_during_a_step_has_no_mask_and_no_stats(clone):
    layer, x = capmoe.MoE(8, 8, 4, capacity_factor=0.5), torch.randn(12, 8)
    y = layer(x)
    with capmoe.padding_mask(layer, torch.zeros(12, dtype=torch.bool)):
        copied = clone(layer)
    assert copied.stats is None
    assert torch.equal(copied(x), y)
    assert capmoe.aux_loss(layer).requires_grad


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (torch.ones(4, 16), None, r"d_model = 8 as its last dimension, got shape \(4, 16\)"),
        (torch.ones(4, 8).half(), None, "layer's dtype, torch.float32, got torch.float16"),
        (torch.ones(4, 8, device="meta"), None, "layer's device, cpu, got meta"),
        (torch.ones(4, 8), torch.ones(4), "mask must be bool or 0/1 integers.*float32"),
        (torch.ones(4, 8), torch.tensor([0, 1, -100, 1]), "mask must hold only 0 and 1, got -100"),
        (torch.ones(2, 3, 8), torch.ones(3, 2).bool(), r"shape of x, \(2, 3\), got \(3, 2\)"),
        (torch.ones(4, 8), torch.ones(4, device="meta").bool(), "device of x, cpu, got meta"),
        (torch.ones(2, 8), [1, 0], "mask must be a tensor, got list"),
    ],
)
def test_the_error_for_bad_input_names_it(x, mask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        capmoe.MoE(8, 8, 4)(x, mask)


@pytest.mark.parametrize("call", ["layer", "run_experts", "route"])
def test_an_oversized_call_is_refused_before_anything_is_copied(call):
    layer, x = capmoe.MoE(4096, 8, 4), torch.zeros(1, 1, 4096).expand(2**20, 2**20, 4096)
    mask = torch.ones(1, dtype=torch.int64)
    with pytest.raises(ValueError, match="tokens x top_k must be at most"):
        if call == "layer":
            layer(x, mask.expand(x.shape[:2]))
        elif call == "run_experts":
            layer.run_experts(x, capmoe.route(torch.zeros(1, 4), 2, None))
        else:
            capmoe.route(torch.zeros(4).expand(2**40, 4), 2, None, mask=mask.expand(2**40))


def test_a_pickle_names_no_capmoe_class():
    layer, x = capmoe.MoE(8, 8, 4, shared_hidden=4), torch.randn(6, 8)
    layer.gate = torch.nn.Linear(8, 4)
    capmoe.calibrate(layer, [x])
    plain = capmoe.MoE(8, 8, 4, choice_bias=True)
    stored = pickle.dumps([layer, plain, layer(x, return_routing=True)[1], layer.stats], 2)
    names = {name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert {name for name in names if "capmoe" in name} == {"capmoe _unpickle"}
    assert torch.equal(pickle.loads(stored)[0](x), layer(x))


def test_a_pickle_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("capmoe.core.pickling.VERSION", 99)
        stored = pickle.dumps(capmoe.MoE(8, 8, 4))
    with pytest.raises(ValueError, match="upgrade capmoe"):
        pickle.loads(stored)


@pytest.mark.parametrize("choice_bias", [False, True])
def test_a_layer_still_trains_after_use_under_inference_mode(choice_bias):
    layer, x = capmoe.MoE(8, 8, 4, choice_bias=choice_bias), torch.randn(64, 8)
    with torch.inference_mode():
        capmoe.calibrate(layer, [x]).undo()
        capmoe.calibrate(layer, [x])
        layer.load_state_dict(layer.state_dict())
        layer.capacity_factor = 0.5
        layer(x)
        capmoe.update_choice_bias(layer)
    (layer(x).sum() + capmoe.aux_loss(layer)).backward()
    capmoe.update_choice_bias(layer)
    assert layer.gate.weight.grad.any() and not any(t.is_inference() for t in layer.buffers())


@pytest.mark.parametrize("shape", [(6, 8), (2, 3, 8)])
def test_the_output_is_not_a_view(shape):
    layer, bias = capmoe.MoE(8, 8, 4), torch.ones(8, requires_grad=True)
    with torch.no_grad():
        y = layer(torch.randn(shape))
    y.add_(bias).sum().backward()
    assert (bias.grad == 6).all() and layer(torch.randn(shape)).detach_().grad_fn is None


@pytest.mark.parametrize("assign", [False, True])
def test_every_option_can_be_built_on_meta(assign):
    torch.manual_seed(0)
    expected = capmoe.MoE(8, 8, 4, **EVERY_OPTION)
    layer = capmoe.MoE(8, 8, 4, device="meta", **EVERY_OPTION)
    if assign:
        layer.load_state_dict(copy.deepcopy(expected.state_dict()), assign=True)
    else:
        torch.manual_seed(0)
        layer.to_empty(device="cpu").reset_parameters()
    x = torch.randn(9, 8)
    for model in (layer, expected):
        model(x)
        capmoe.update_choice_bias(model)
    assert_same_bits(layer.state_dict().values(), expected.state_dict().values())
