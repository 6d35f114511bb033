"""Every family that the manual lists, if the installed transformers has it."""

import copy
import re
from pathlib import Path

import pytest
import torch

import capmoe
from tests.support.architectures import build, inputs_of, is_installed, run, worst_error
from tests.support.compare import assert_near
from tests.support.tiny_models import sampled, transformers

# isort: split
from capmoe.core.activations import ACTIVATIONS
from capmoe.integrations.transformers import convert, load_mapped
from capmoe.layers.model import layers_in

MANUAL = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text("utf-8")
FUSED, OWN, REFUSED = (
    re.search(rf"^\| {kind} \| (.*) \|$", MANUAL, re.MULTILINE)[1].split(", ")
    for kind in ("fused", "their own", "refused")
)
KINDS_OF_BLOCK = (
    "granitemoe",  # a softmax router that is named `router`
    "qwen3_next",  # a gated shared expert
    "glm4_moe",  # a sigmoid router with a bias and groups
    "minimax_m2",  # a bias that the block holds
    "gemma4",  # its own router, beside experts that have no block
    "longcat_flash",  # its own router, which also scores identity experts
    "deepseek_v4",  # its own router, with a hash table and a clamped SwiGLU
    "nemotron_h",  # its own router, with experts that are not gated
)
pytestmark = pytest.mark.filterwarnings("ignore")


def built(name):
    if not (is_installed(name) if name in REFUSED else is_installed(name, "@use_experts_impl")):
        pytest.skip("this transformers lacks it, or its ExpertsInterface does")
    with torch.device("cpu"):
        return build(name)


@pytest.mark.parametrize("name", sampled(FUSED + OWN, *KINDS_OF_BLOCK))
def test_dropless_is_the_original_and_a_capacity_drops(name):
    model = built(name)
    ours = convert(copy.deepcopy(model))
    error, where = worst_error(run(ours), run(model))
    assert error < 1e-3, where
    assert list(ours.state_dict()) == list(model.state_dict())
    if transformers.__version__.startswith("5.27."):  # the manual lists that version's families
        kept = [key for key, _ in ours.named_modules() if key.endswith("experts.capacity")]
        assert bool(kept) == (name in OWN)
    if hasattr(model.config, "output_router_logits"):
        asked = inputs_of(model) | {"output_router_logits": True, "attention_mask": None}
        expected, actual = (getattr(m(**asked), "router_logits", None) for m in (model, ours))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert all(
        tensor.isfinite().all() for tensor in run(convert(ours, eval_capacity_factor=0.5)).values()
    )
    assert capmoe.stats(ours).drop_rate > 0.3


@pytest.mark.parametrize(
    "name", sampled(FUSED + OWN, "longcat_flash", "deepseek_v4", "ernie4_5_moe")
)
def test_an_export_keeps_the_outputs(name):
    model, generator = convert(built(name)), torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():  # as built, these are the same for all experts
        if re.search("correction_bias|expert_bias|balancing_biases|per_expert_scale", key):
            tensor += 0.02 * torch.randn(tensor.shape, generator=generator)
    with torch.no_grad():
        expected = model(**inputs_of(model))[0]
        capmoe.place(model, [inputs_of(model)] * 2, 4)
        model.load_state_dict(capmoe.renumbered_state_dict(model))
        assert_near([model(**inputs_of(model))[0]], [expected], 1e-4)


@pytest.mark.parametrize("name", sampled(REFUSED, "jetmoe", "llama4"))
def test_a_refused_family_is_told_that_the_experts_interface_cannot_help(name):
    model = built(name)
    before = repr(model)
    with pytest.raises(ValueError, match="experts_implementation='capmoe' does nothing for it"):
        convert(model)
    assert repr(model) == before


STORAGE = (Path(__file__).parents[2] / "docs" / "storage.md").read_text("utf-8")
NOT_PLAIN = re.search(r"own activation or layout are refused: (.*?)\.", STORAGE, re.DOTALL)[1]


@pytest.mark.parametrize("name", sampled(FUSED, "granitemoe", "minimax_m2"))
def test_load_mapped_gives_the_original(name, tmp_path):
    pytest.importorskip("capmoe.storage")
    model = built(name)
    model.save_pretrained(tmp_path)
    layers = layers_in(convert(copy.deepcopy(model)))
    if any(not layer.has_logits or layer.activation not in ACTIVATIONS for layer in layers):
        assert name in re.findall(r"\w+", NOT_PLAIN) or not transformers.__version__.startswith(
            "5.27."
        )
        with pytest.raises(ValueError, match="of its own"):
            load_mapped(tmp_path)
        return
    loaded = load_mapped(tmp_path), type(model).from_pretrained(tmp_path)
    with torch.no_grad():
        ours, theirs = (m(**inputs_of(model))[0] for m in loaded)
    assert worst_error({"output": ours}, {"output": theirs})[0] < 1e-3
