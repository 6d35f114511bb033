"""Every private name of torch that capmoe uses. tests/test_compat.py has a test for each."""

import ctypes
import sys
import weakref
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record", bound=tuple[object, ...])
Group: TypeAlias = "ProcessGroup | tuple[DeviceMesh, int]"
FsdpGroup: TypeAlias = "FSDPParamGroup"
# For each experts module, this caches its FSDP groups, with the number of FSDP modules at the time.
_groups_of: MutableMapping[nn.Module, tuple[int, list[Any]]] = weakref.WeakKeyDictionary()


# This gives the number of the backward pass that this thread is running, or -1 outside of one. A
# forward pass that runs during backward is a checkpoint's recomputation.
backward_number: Callable[[], int] = torch._C._current_graph_task_id
# This reshapes a tensor that nothing else holds, and autograd does not treat the result as a view.
# FSDP2 loses its hook on a view that is then changed in place.
reshaped: Callable[[Tensor, torch.Size], Tensor] = torch.ops.aten._unsafe_view.default


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread creates them."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def running_node() -> Node:
    return torch._C._current_autograd_node()


def leave_note(note: object) -> None:
    """Keep `note` while the running node runs. A backward pass that the node starts sees it too."""
    references = sys.getrefcount(note)
    torch._C._stash_obj_in_tls("capmoe", note)
    if sys.getrefcount(note) == references:  # torch 2.11 releases a reference that it never took
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(note))


def read_note() -> Any:
    return torch._C._get_obj_in_tls("capmoe") if torch._C._is_key_in_tls("capmoe") else None


def saved_tensors_are_hooked() -> bool:
    """True in the forward pass of a checkpoint that is not reentrant."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def was_freed(node: Node) -> bool:
    """Whether backward has run through a Python or compiled node, and freed what it saved."""
    try:
        getattr(node, "_raw_saved_tensors", None)
    except RuntimeError:
        return True
    return False


def in_autograd_function() -> bool:
    """True in a reentrant checkpoint's forward, which unlike no_grad also turns off forward AD."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def ops_are_watched() -> bool:
    """Whether a dispatch mode, a functorch transform, a tracer or a profiler is watching."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo along with capmoe."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def replaced(record: Record, **changes: object) -> Record:
    """Like `_replace`, whose result compiled code cannot return on torch 2.11."""
    named: Any = record
    return type(named)(*[changes.get(name, getattr(named, name)) for name in named._fields])


def compiler_is_loaded() -> bool:
    """If Dynamo is not loaded, nothing has been compiled. Asking it would import it."""
    return "torch._dynamo" in sys.modules


def call_with_side_effects(function: Callable[..., None], *args: object) -> None:
    """Allow `function` to write attributes inside a checkpoint, which Dynamo otherwise refuses."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def refuse_if_made_in_this_trace(value: object, message: str) -> None:
    """Raise if Dynamo created `value` in this trace. An older object is not read or guarded on."""

    def check(context: Any) -> None:
        value, message = (context.get_local(name) for name in ("value", "message"))
        variable = value._i_will_not_complain_if_bc_breaks_VariableTracker()
        if variable.source is None and not value.is_python_constant():
            raise RuntimeError(message.as_python_constant())

    torch._dynamo.comptime.comptime(check)


def assert_without_sync(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def all_reduce(tensor: Tensor, op: str, group: Group) -> Tensor:
    """Returns a new tensor. Unlike the public collective, this one can be compiled."""
    import torch.distributed._functional_collectives as collectives

    return collectives.wait_tensor(collectives.all_reduce(tensor, op, group))


def all_to_all(rows: Tensor, group: Group) -> Tensor:
    """Send each rank an equal share of the rows, with a gradient. It does not wait for them."""
    import torch.distributed._functional_collectives as collectives

    if rows.requires_grad:
        return collectives.all_to_all_single_autograd(rows, None, None, group)
    # In torch 2.11, the differentiable version has no kernel for inference mode.
    return collectives.all_to_all_single(rows, None, None, group)


def waited_for(rows: Tensor) -> Tensor:
    import torch.distributed._functional_collectives as collectives

    return rows.wait() if isinstance(rows, collectives.AsyncCollectiveTensor) else rows


def fsdp_groups_around(experts: nn.Module) -> list["FsdpGroup | None"]:
    """The experts' own FSDP parameter group, and the nearest group of the rest of the model."""
    from torch.distributed._composable_state import _module_state_mapping as states

    if _groups_of.get(experts, (None,))[0] != len(states):
        groups = {module: _fsdp_group(state()) for module, state in list(states.items())}
        subtrees = [list(module.modules()) for module in groups if module is not experts]
        # A module has no group if inner FSDP modules hold all its parameters. Theirs is used then.
        nearest = (
            groups[module]
            for subtree in sorted((subtree for subtree in subtrees if experts in subtree), key=len)
            for module in subtree
            if groups.get(module) and not isinstance(module, type(experts))
        )
        pair = groups.get(experts), next(nearest, None)
        _groups_of[experts] = len(states), [group and weakref.ref(group) for group in pair]
    return [group and group() for group in _groups_of[experts][1]]


def _fsdp_group(state: object) -> "FsdpGroup | None":
    groups = getattr(state, "_fsdp_param_groups", None)  # a list from torch 2.12 on
    return groups[0] if groups else getattr(state, "_fsdp_param_group", None)


def fsdp_reduce_dtype(experts: nn.Module | None) -> torch.dtype | None:
    """The first `reduce_dtype` that is set on, or else around, the experts."""
    groups = filter(None, [] if experts is None else fsdp_groups_around(experts))
    return next(filter(None, (group.mp_policy.reduce_dtype for group in groups)), None)


def fsdp_divisors(group: FsdpGroup) -> tuple[float | None, int]:
    """What `set_gradient_divide_factor` set, and the ranks that the gradients are summed over."""
    return group.gradient_divide_factor, group.mesh_info.mesh.size()


def hide_from_ddp(model: nn.Module, names: list[str]) -> None:
    """Add to the parameters that DistributedDataParallel neither broadcasts nor averages."""
    # The wrapper of torch.compile(model) passes on this list, but puts a prefix on the names.
    compiled = [f"_orig_mod.{name}" for name in names]
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names, *compiled]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, list(dict.fromkeys(ignored))
    )


def has_pre_hooks(module: nn.Module) -> bool:
    """Whether a hook of the module's own, or a replaced `forward`, runs before its code does."""
    return bool(module._forward_pre_hooks) or "forward" in vars(module)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs a hook, its own or a global one, or a replaced `forward`."""
    every_module = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or "forward" in vars(module)
    )
