"""A model on many ranks, against its twin in one process that takes every rank's batch."""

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
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("ep",))


@functools.cache
def square():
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


def pair(model):
    return model, copy.deepcopy(model)


def batches(sizes=(12, 8, 0, 5), dtype=torch.float64):
    """One for each rank, and the same list on all of them."""
    return [torch.randn(size, D, dtype=dtype) for size in sizes[: dist.get_world_size()]]


def mine(each):
    return each[dist.get_rank()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def backward(model, x, mask=None, scale=1.0):
    """The output, and the input's gradient before scaling."""
    x = x.detach().requires_grad_()
    with capmoe.padding_mask(model, mask):
        y = model(x)
    (scale * (y.sin().sum() + capmoe.aux_loss(model))).backward()
    return [y, x.grad / scale]


def backward_on_the_mean(twin, xs, masks=None):
    masks = masks or [None] * len(xs)
    return mine([backward(twin, x, mask, 1 / len(xs)) for x, mask in zip(xs, masks, strict=True)])


def gradients(model):
    return [whole(p.grad) for p in model.parameters() if p.requires_grad]


def average_plain_gradients(model):
    """What DDP would do."""
    for parameter in model.parameters():
        if parameter.grad is not None and not isinstance(parameter, DTensor):
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()


def assert_same_step(model, twin, xs, masks=None, *, wrapped=False, tolerance=EXACT):
    model.zero_grad()
    twin.zero_grad()
    ours = backward(model, mine(xs), masks and mine(masks))
    if not wrapped:
        average_plain_gradients(model)
    theirs = backward_on_the_mean(twin, xs, masks)
    assert_near([*ours, *gradients(model)], [*theirs, *gradients(twin)], tolerance)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
