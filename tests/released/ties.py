"""Comparing with stored outputs, some of which depend on how a CPU's rounding breaks a tie.

The fixtures hold tokens that `calibrate` left within rounding of a tie between two experts, and
equal tokens that compete for an expert's last slot.
"""

import contextlib

import torch

from capmoe.layers.model import layers_in

ROUNDING_ERROR = 1e-6  # about ten units in the last place of fp32
ROUNDINGS = 32
SMALLEST_EFFECT_OF_A_TIE = 1e-3


def under_other_roundings(model, run):
    """The results of `run(model)`, with the routers' inputs rounded as other CPUs might."""
    generator = torch.Generator().manual_seed(0)

    def perturb(_, args):
        return args[0] * (1 + ROUNDING_ERROR * torch.randn(args[0].shape, generator=generator))

    with contextlib.ExitStack() as hooks:
        for layer in layers_in(model):
            if layer.has_logits:
                hooks.enter_context(layer.gate.register_forward_pre_hook(perturb))
        return [run(model) for _ in range(ROUNDINGS)]


def assert_close_up_to_ties(actual, stored, alternatives, **tolerances):
    """Compares tensors [..., width], one row for each token.

    A token that a tie reaches may take its row from any of the `alternatives`. No other token may.
    """
    alternatives = torch.stack([actual, *alternatives])
    is_reached = (alternatives - actual).abs().amax((0, -1)) > SMALLEST_EFFECT_OF_A_TIE
    nearest = (alternatives - stored).abs().amax(-1).argmin(0).where(is_reached, 0)
    chosen = alternatives.take_along_dim(nearest[None, ..., None], 0)[0]
    torch.testing.assert_close(chosen, stored, **tolerances)
