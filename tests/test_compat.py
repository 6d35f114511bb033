"""Each wrapper in `capmoe._compat` still works, though it uses a private name of torch."""

import gc
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import capmoe
from capmoe import _compat


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_forward):
        in_forward()
        ctx.save_for_backward(x)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad, None


class Plain:
    pass


def leaf():
    return torch.ones((), requires_grad=True)


def in_backward(function, **options):
    seen, y = [], leaf().sin()
    y.grad_fn.register_hook(lambda *_: seen.append(function()))
    y.backward(**options)
    return seen[0], y.grad_fn


def test_backward_number():
    first, second = (in_backward(_compat.backward_number)[0] for _ in range(2))
    assert _compat.backward_number() < 0 <= first < second


@pytest.mark.parametrize("retain", [False, True])
def test_backward_keeps_graph(retain):
    assert in_backward(_compat.backward_keeps_graph, retain_graph=retain)[0] is retain


def test_next_node_number_and_node_number():
    x, before = leaf(), _compat.next_node_number()
    assert before == _compat.node_number(x.sin().grad_fn) == _compat.next_node_number() - 1


def test_running_node():
    running, node = in_backward(_compat.running_node)
    assert running is node


def test_a_note_lasts_as_long_as_its_node_runs_and_reaches_an_inner_backward():
    @torch.enable_grad()
    def outer():
        _compat.leave_note(note := nn.Identity())
        return weakref.ref(note), in_backward(_compat.read_note)[0] is note

    note, was_read = in_backward(outer)[0]
    gc.collect()
    assert was_read and note() is None and _compat.read_note() is None


def test_saved_tensors_are_hooked():
    assert not _compat.saved_tensors_are_hooked()
    assert checkpoint(_compat.saved_tensors_are_hooked, use_reentrant=False)


def test_was_freed():
    y = Double.apply(leaf(), lambda: None)
    assert not _compat.was_freed(y.grad_fn)
    y.backward()
    assert _compat.was_freed(y.grad_fn)


def test_in_autograd_function():
    seen = []
    Double.apply(leaf(), lambda: seen.append(_compat.in_autograd_function()))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(_compat.in_autograd_function())
    assert seen == [True, False, False, False]


def test_ops_are_watched():
    seen = [_compat.ops_are_watched()]
    for watcher in (TorchDispatchMode, torch.autograd.profiler.profile):
        with watcher():
            seen.append(_compat.ops_are_watched())
    torch.vmap(lambda x: seen.append(_compat.ops_are_watched()) or x)(torch.ones(1))
    assert seen == [False, True, True, True]


@_compat.constant_when_compiled
def is_traced():
    return torch.compiler.is_dynamo_compiling()


def test_constant_when_compiled():
    compiled = torch.compile(lambda x: x + is_traced(), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(())) == 0


def test_call_with_side_effects():
    seen = []

    def append(value):
        seen.append(value)

    def block(x):
        _compat.call_with_side_effects(append, 1)
        return x.sin()

    def forward(x):
        return checkpoint(block, x, use_reentrant=False)

    torch.compile(forward, backend="aot_eager", fullgraph=True)(leaf()).backward()
    assert seen == [1]


def test_refuse_if_made_in_this_trace():
    def check(x, value):
        _compat.refuse_if_made_in_this_trace(value or Plain(), "made here")
        _compat.refuse_if_made_in_this_trace(None, "a constant")
        return x + 1

    compiled = torch.compile(check, backend="eager", fullgraph=True)
    assert compiled(torch.ones(()), Plain()) == 2
    with pytest.raises(Exception, match="made here"):
        compiled(torch.ones(()), None)


def test_reshaped():
    y = _compat.reshaped(leaf() * torch.ones(4), (2, 2))
    assert y.shape == (2, 2) and y._base is None


def test_assert_without_sync():
    _compat.assert_without_sync(torch.tensor(True), "too many")
    with pytest.raises(RuntimeError, match="too many"):
        _compat.assert_without_sync(torch.tensor(False), "too many")


def test_replaced():
    options = capmoe.MoE(8, 8, 4).routing.resolve()

    def changed(x):
        return x + 1, _compat.replaced(options, top_k=1)

    result = torch.compile(changed, backend="eager", fullgraph=True)(leaf())[1]
    assert result == options._replace(top_k=1) and result.top_k == 1


def test_compiler_is_loaded():
    torch.compile(torch.sin, backend="eager")(leaf())
    assert _compat.compiler_is_loaded()


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_all_reduce_and_all_to_all(world):
    rows = torch.arange(3.0, requires_grad=True)
    assert _compat.all_reduce(rows.detach(), "max", world).tolist() == [0, 1, 2]
    _compat.all_to_all(rows, world).square().sum().backward()
    assert rows.grad.tolist() == [0, 2, 4]


def test_waited_for(world):
    rows = _compat.waited_for(_compat.all_to_all(torch.arange(3.0), world))
    assert type(rows) is torch.Tensor and rows.tolist() == [0, 1, 2]


def test_fsdp_groups_and_divisors(world):
    model, mesh = nn.Sequential(nn.Linear(2, 2)), dist.device_mesh.init_device_mesh("cpu", (1,))
    policy = dist.fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float16)
    assert _compat.fsdp_groups_around(model[0]) == [None, None]
    fully_shard(model[0], mesh=mesh, mp_policy=policy).set_gradient_divide_factor(3.0)
    inner, outer = _compat.fsdp_groups_around(fully_shard(model, mesh=mesh)[0])
    assert _compat.fsdp_divisors(inner) == (3.0, 1) and outer is None
    assert _compat.fsdp_reduce_dtype(model[0]) == torch.float16


def test_hide_from_ddp(world):
    model = nn.Linear(2, 2)
    _compat.hide_from_ddp(model, ["bias"])
    assert "bias" in nn.parallel.DistributedDataParallel(model).parameters_to_ignore


def test_has_pre_hooks():
    module = nn.Identity()
    with module.register_forward_hook(print):
        assert not _compat.has_pre_hooks(module)
    with module.register_forward_pre_hook(print):
        assert _compat.has_pre_hooks(module)


def test_has_hooks():
    module = nn.Identity()
    for register in (module.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda *_: None):
            assert _compat.has_hooks(module)
        assert not _compat.has_hooks(module)


def test_no_other_module_names_a_private_part_of_torch():
    sources = [p for p in Path(capmoe.__file__).parent.rglob("*.py") if p.name != "_compat.py"]
    private = re.compile(r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*")
    assert {name for path in sources for name in private.findall(path.read_text())} == set()
