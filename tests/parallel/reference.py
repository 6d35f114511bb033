"""Small models and meshes, and the comparison of a step on many ranks with one process.

The reference is an unsharded copy of the model, which takes every rank's batch in turn.
"""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import capmoe
from tests.support.compare import TOLERANCE, assert_near

D = 6
EXACT = TOLERANCE[torch.float64]


@functools.cache
def mesh_1d():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("ep",))


@functools.cache
def mesh_2d():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))


def moe(num_experts=8, top_k=2, capacity_factor=1.0, **options):
    options = {"balance_weight": 0.5, "z_weight": 0.1, "dtype": torch.float64, **options}
    return capmoe.MoE(D, 5, num_experts, top_k, capacity_factor, **options)


class Block(nn.Module):
    def __init__(self, dtype=torch.float64, **options):
        super().__init__()
        self.mix = nn.Linear(D, D, dtype=dtype)
        self.mlp = moe(dtype=dtype, **options)

    def forward(self, x):
        return x + self.mlp(self.mix(x).tanh())


class Net(nn.Module):
    def __init__(self, depth=2, checkpointed=False, **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**options) for _ in range(depth))
        self.checkpointed = checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def with_reference(model):
    """The model, and a copy of it that stays unsharded."""
    return model, copy.deepcopy(model)


def batches(sizes=(12, 8, 0, 5), dtype=torch.float64):
    """One batch for each rank. All ranks have the same seed, and so get the same list."""
    return [torch.randn(size, D, dtype=dtype) for size in sizes[: dist.get_world_size()]]


def for_this_rank(per_rank):
    return per_rank[dist.get_rank()]


def full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def backward(model, x, mask=None, scale=1.0):
    """Run a step. Returns the output, and the input's gradient before scaling."""
    x = x.detach().requires_grad_()
    with capmoe.padding_mask(model, mask):
        y = model(x)
    (scale * (y.sin().sum() + capmoe.aux_loss(model))).backward()
    return [y, x.grad / scale]


def backward_on_the_mean(reference, xs, masks=None):
    """Run a step on the mean loss of all ranks' batches. Returns this rank's results."""
    masks = masks or [None] * len(xs)
    return for_this_rank(
        [backward(reference, x, mask, 1 / len(xs)) for x, mask in zip(xs, masks, strict=True)]
    )


def gradients(model):
    return [full_tensor(p.grad) for p in model.parameters() if p.requires_grad]


def average_plain_gradients(model):
    """Average the gradients of the parameters that are not sharded, as DDP would."""
    for parameter in model.parameters():
        if parameter.grad is not None and not isinstance(parameter, DTensor):
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()


def assert_same_step(model, reference, xs, masks=None, *, wrapped=False, tolerance=EXACT):
    model.zero_grad()
    reference.zero_grad()
    actual = backward(model, for_this_rank(xs), masks and for_this_rank(masks))
    if not wrapped:
        average_plain_gradients(model)
    expected = backward_on_the_mean(reference, xs, masks)
    assert_near([*actual, *gradients(model)], [*expected, *gradients(reference)], tolerance)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
