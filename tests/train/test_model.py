import pytest
import torch

import capmoe
from capmoe.sweep.tasks.language.model import LanguageModel, ModelConfig
from capmoe.sweep.tasks.language.presets import PRESETS
from capmoe.sweep.tasks.language.task import deterministic, train_model
from tests.support.texts import default_text

TINY = ModelConfig(
    context=8, num_layers=2, num_heads=2, d_model=16, d_hidden=16, num_experts=4, top_k=2
)


def trained(steps, **options):
    torch.manual_seed(0)
    model = LanguageModel(TINY, **options)
    # What follows "a" depends on the byte before it, so only attention can learn this.
    text = torch.tensor(list(b"abacad" * 20), dtype=torch.uint8)
    windows = text.unfold(0, 9, 1)
    batches = windows[torch.randint(len(windows), (steps, 8))].__getitem__
    with deterministic():
        return model, train_model(model, batches, steps=steps, learning_rate=0.03)


def test_training_learns_more_than_the_previous_byte_tells():
    _, losses = trained(80)
    assert losses[0] > 5
    assert losses[-10:].mean() < 0.3  # ln(3) / 2 = 0.55 without context


def test_training_repeats_exactly_and_depends_on_the_layers_options():
    _, losses = trained(3)
    assert torch.equal(losses, trained(3)[1])
    assert not torch.equal(losses, trained(3, balance_weight=1.0)[1])
    assert not torch.equal(losses, trained(3, capacity_factor=0.5)[1])
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_dropless_model_is_causal():
    model, _ = trained(1, capacity_factor=None, backend="torch")
    tokens = torch.randint(256, (2, 8))
    torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :5]))


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_presets_build_and_do_not_loop_over_the_default_text(preset):
    with torch.device("meta"):
        model = LanguageModel(preset.model)
    assert sum(isinstance(m, capmoe.MoE) for m in model.modules()) == preset.model.num_layers
    assert preset.steps * preset.batch_size * preset.model.context < 2 * len(default_text())
