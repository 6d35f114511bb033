"""Running a training step, and comparing its results."""

import torch

import capmoe

# Each tolerance is a relative error in norm against fp64, of about three roundings of the dtype.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 3e-6,
    torch.float16: 1.5e-3,
    torch.bfloat16: 1.2e-2,
}


def step(layer, x, mask=None, d_out=None):
    """Returns [y, auxiliary loss, the gradients of x and of each parameter], and the routing."""
    x = x.detach().requires_grad_()
    y, routing = layer(x, mask, return_routing=True)
    aux = capmoe.aux_loss(layer)
    loss = (y.square() if d_out is None else y * d_out).sum() + aux
    return [y, aux, *torch.autograd.grad(loss, [x, *layer.parameters()])], routing


def assert_near(actual, expected, tolerance):
    for index, (tensor, reference) in enumerate(zip(actual, expected, strict=True)):
        assert tensor.shape == reference.shape
        error, size = (tensor.double() - reference.double()).norm(), reference.double().norm()
        assert error <= tolerance * size, f"tensor {index}: relative error {error / size:.3g}"


def assert_same_bits(actual, expected):
    for index, (tensor, reference) in enumerate(zip(actual, expected, strict=True)):
        assert torch.equal(tensor, reference), f"tensor {index} differs"


def assert_equals_the_reference(layer, x):
    layer.backend = "triton"
    actual, routing = step(layer, x)
    layer.backend = "torch"
    expected, expected_routing = step(layer, x)
    assert torch.equal(routing.slots >= 0, expected_routing.slots >= 0)
    assert_near(actual, expected, TOLERANCE[x.dtype])
