"""A task that trains in milliseconds, for the tests of the engine and the report."""

from dataclasses import replace

import torch
from torch import nn

import capmoe
from capmoe.sweep import Task, store
from capmoe.sweep.engine import Sweep


def loss_of(model, x):
    return (model(x) - x).square().mean()


def train(run):
    reroute = int(run.variant == "rerouted")
    model = nn.Sequential(capmoe.MoE(4, 4, 4, 1, run.capacity_factor, reroute=reroute))
    for _ in run.steps(2):
        gradients = torch.autograd.grad(loss_of(model, torch.randn(32, 4)), model.parameters())
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
    return model


def line_task(**changes):
    held_out = torch.randn(3, 32, 4, generator=torch.Generator().manual_seed(0)).unbind()
    fields = {
        "name": "Line",
        "train": train,
        "held_out": held_out,
        "forward": loss_of,
        "factors": (1.0, 2.0),
        "seeds": 2,
        "settings": {"steps": 2, "shape": (4, 4)},
    }
    return Task(**fields | changes)


def sequence_task():
    held_out = torch.randn(3, 4, 8, 4, generator=torch.Generator().manual_seed(0)).unbind()
    return line_task(held_out=held_out, variants=("plain", "rerouted"), factors=[1.0])


def opened(task, folder):
    with (sweep := Sweep(task, folder)).open():
        return sweep


def finished(task, folder, **options):
    with (sweep := Sweep(task, folder, **options)).open():
        sweep.finish(sweep.grid)
    return sweep


def outcomes(folder):
    """Return each run's measurements and history, without the timings."""
    return {
        run: (replace(record.point, seconds_per_batch=0), record.history)
        for run, record in store.load(folder).records.items()
    }
