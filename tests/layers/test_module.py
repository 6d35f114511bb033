"""The layer as an nn.Module: shapes, dtypes, copies, options, statistics and errors."""

import copy
import math
import pickle
import pickletools
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import capmoe
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits, step


@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 3, 2, 8)])
def test_any_leading_shape(target, shape):
    layer, x = capmoe.MoE(8, 8, 4, backend=target.backend), torch.randn(shape)
    mask = torch.ones(shape[:-1], dtype=torch.bool)
    assert torch.equal(layer(x, mask), layer(x.view(-1, 8)).view(shape))


def test_strided_tensors(target):
    layer = capmoe.MoE(8, 8, 4, backend=target.backend)
    x, mask = torch.randn(16, 12)[::2].T, (torch.rand(24) > 0.3)[::2]
    expected, _ = step(layer, x.contiguous(), mask.contiguous(), torch.ones(12, 8))
    layer.experts.down_proj.data = layer.experts.down_proj.data.mT.contiguous().mT
    assert_same_bits(step(layer, x, mask, torch.ones(()))[0], expected)


def test_the_output_can_be_changed_in_place(target):
    layer, x = capmoe.MoE(8, 8, 4, backend=target.backend), torch.randn(2, 3, 8)
    expected = torch.autograd.grad(layer(x).sum(), layer.gate.weight)
    assert_same_bits(torch.autograd.grad(layer(x).add_(x).sum(), layer.gate.weight), expected)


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
    """The dtype of each matmul, and how many adds of tensors of this shape there are."""
    products, adds = [], []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "mm" in op.name():
                products.append(args[-1].dtype)
            if op.name().startswith(("aten::add.", "aten::add_.")) and args[0].shape == shape:
                adds.append(op)
            return op(*args, **(kwargs or {}))

    with Watcher():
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


@pytest.mark.parametrize("weight_on_the_left", [False, True])
def test_a_few_tokens_are_right_on_either_makers_cpu(weight_on_the_left, monkeypatch):
    monkeypatch.setattr("capmoe.reference.experts.WEIGHT_ON_THE_LEFT", weight_on_the_left)
    layer, x = capmoe.MoE(32, 16, 8, 2, 0.75, recompute=True), torch.randn(7, 32)
    results = step(layer, x)[0]
    assert_same_bits(step(layer, x)[0], results)
    assert_near(results, step(layer.double(), x.double())[0], TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    "options", [{}, EVERY_OPTION, {"top_k": 1, "dtype": torch.bfloat16}], ids=str
)
def test_decoding_on_a_cpu_gives_the_bits_and_counts_of_a_call_with_gradients(options):
    layer = capmoe.MoE(32, 16, 8, **options).eval()
    x = torch.randn(2, 3, 32, dtype=layer.gate.weight.dtype)
    expected = [layer(x), *capmoe.metrics(layer).values()]
    with torch.no_grad():
        assert_same_bits([layer(x), *capmoe.metrics(layer).values()], expected)


def test_a_bf16_model_keeps_fp32_logits(target):
    layer = capmoe.MoE(2, 8, 2, 1, backend=target.backend, dtype=torch.bfloat16)
    layer.gate.weight.data = torch.tensor([[256, 0], [256, 0.5]]).bfloat16()  # 256.5 rounds to 256
    _, routing = layer(torch.ones(1, 2).bfloat16(), return_routing=True)
    assert routing.experts.item() == 1
    assert routing.scores.item() == pytest.approx(1 / (1 + math.exp(-0.5)))


def test_built_on_meta_then_initialised():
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
def test_copies_in_the_middle_of_a_step(clone):
    layer, x = capmoe.MoE(8, 8, 4, capacity_factor=0.5), torch.randn(12, 8)
    y = layer(x)
    with capmoe.padding_mask(layer, torch.zeros(12, dtype=torch.bool)):
        twin = clone(layer)
    assert twin.stats is None
    assert torch.equal(twin(x), y)
    assert capmoe.aux_loss(layer).requires_grad


def test_repr_shows_sizes_and_what_is_not_default():
    text = repr(capmoe.MoE(8, 16, 4, priority="position"))
    assert "d_model=8, d_hidden=16, num_experts=4, top_k=2, capacity_factor=1.25" in text
    assert "priority='position'" in text
    assert "min_capacity" not in text


def test_factors_can_change_between_calls():
    layer, x = capmoe.MoE(8, 8, 8, 1, 1.0), torch.randn(256, 8)

    def capacity():
        return layer(x, return_routing=True)[1].capacity

    assert capacity() == 32
    layer.capacity_factor = 0.5
    assert capacity() == 16
    layer.eval_capacity_factor = None
    assert capacity() == 16
    layer.eval()
    assert capacity() == 256
    layer.eval_capacity_factor, layer.min_capacity = "same", 20
    assert capacity() == 20
    with pytest.raises(ValueError, match="capacity_factor"):
        layer.capacity_factor = -1
    assert layer.capacity_factor == 0.5


def test_decoding_warns_once():
    layer = capmoe.MoE(8, 8, 8, eval_capacity_factor="same")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(torch.randn(4, 8))
        layer.eval()
        layer(torch.randn(1, 8))
        layer(torch.randn(512, 8))
        assert not caught
        layer(torch.randn(4, 8))
        layer(torch.randn(4, 8))
    assert ["eval_capacity_factor=None" in str(warning.message) for warning in caught] == [True]


def test_stats_count_what_the_routing_shows(target):
    layer, mask = capmoe.MoE(8, 4, 4, 2, 0.5, backend=target.backend), torch.arange(50) < 40
    _, routing = layer(torch.randn(50, 8), mask, return_routing=True)
    stats, lost = layer.stats, routing.slots[mask] < 0
    assert (stats.tokens, stats.assignments, stats.capacity) == (40, 80, 10)
    assert (stats.dropped, stats.dropped_tokens) == (lost.sum(), lost.all(1).sum())
    assert 0 < stats.token_drop_rate == lost.all(1).sum().item() / 40 < stats.drop_rate
    assert stats.drop_rate == lost.sum().item() / 80
    assert torch.equal(stats.load, routing.load)
    assert stats.cost == 0.5
    assert stats.executed_flops == (~lost).sum() * 6 * 8 * 4


def test_cost_is_counted_after_the_ceiling():
    layer = capmoe.MoE(8, 8, 8, 1, 1.2)
    layer(torch.randn(256, 8))
    assert layer.stats.cost == 39 / 32
    assert layer.stats.drop_rate == layer.stats.token_drop_rate


def test_stats_add_as_ratios_of_sums():
    model = nn.Sequential(capmoe.MoE(8, 8, 4, 1, 0.5), capmoe.MoE(8, 24, 2, 2, 1.0))
    with pytest.raises(RuntimeError, match="forward pass"):
        capmoe.stats(model)
    model(torch.randn(64, 8))
    total = capmoe.stats(model)
    assert total.assignments == total.load.sum() == 64 + 128
    assert total.drop_rate == model[0].stats.dropped.item() / 192
    assert total.cost == (32 * 8 + 128 * 24) / (64 * 8 + 128 * 24)
    assert sum([total, total]).dropped == 2 * total.dropped


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"d_model": 0}, "d_model must be at least 1, got 0"),
        ({"d_hidden": 2.5}, "d_hidden must be an integer, got 2.5"),
        ({"num_experts": 2000}, "num_experts must be between 1 and 1024, got 2000"),
        ({"top_k": 5}, r"top_k must be at most num_experts \(4\), got 5"),
        ({"capacity_factor": math.nan}, "capacity_factor must be positive.*got nan"),
        ({"eval_capacity_factor": 0}, "eval_capacity_factor must be positive.*got 0"),
        ({"eval_capacity_factor": "none"}, "'same', a number or None, got 'none'"),
        ({"activation": "silu"}, "activation must be one of 'swiglu'.*got 'silu'"),
        ({"priority": "first"}, "priority must be one of 'score', 'position', got 'first'"),
        ({"backend": "cuda"}, "backend must be one of .* got 'cuda'"),
        ({"min_capacity": -1}, "min_capacity must be between 0 and .* got -1"),
        ({"normalize_gates": "yes"}, "normalize_gates must be one of None, True, False"),
        ({"balance_weight": -1}, "balance_weight must be finite and at least 0, got -1"),
        ({"reroute": True}, "reroute must be an integer, got True"),
        ({"reroute": 33}, "reroute must be between 0 and 32, got 33"),
        ({"score": "tanh"}, "score must be one of 'softmax', 'sigmoid', got 'tanh'"),
        ({"gate_scale": 0}, "gate_scale must be finite and above 0, got 0"),
        ({"num_groups": 3, "top_groups": 1}, r"num_groups must divide num_experts \(4\), got 3"),
        ({"num_groups": 2}, "top_groups must be given with num_groups=2"),
        ({"top_groups": 2}, "top_groups must be between 1 and 1, got 2"),
        ({"num_groups": 4, "top_groups": 1}, r"at least top_k \(2\) experts, got 1 of 1"),
        ({"shared_hidden": 0}, "shared_hidden must be at least 1, got 0"),
        ({"shared_gate": True}, "shared_gate=True needs a shared expert"),
        ({"choice_bias": 0.001}, "choice_bias must be one of True, False, got 0.001"),
        ({"dtype": torch.int8}, "dtype must be one of .* got torch.int8"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        capmoe.MoE(**{"d_model": 8, "d_hidden": 8, "num_experts": 4, **options})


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
def test_bad_input_is_named(x, mask, message):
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


def test_a_pickle_names_no_class_of_ours():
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
