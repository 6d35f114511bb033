"""Blocks that keep their own router."""

import copy
import math

import pytest
import torch

import capmoe
from tests.support.compare import assert_near
from tests.support.tiny_models import OWN_ROUTERS, results, sampled, text_batch, tiny_model

# isort: split
from capmoe.integrations.transformers import convert


@pytest.fixture(params=OWN_ROUTERS)
def model(request):
    return tiny_model(request.param).eval()


@pytest.mark.parametrize("model", sampled(OWN_ROUTERS, "Phimoe"), indirect=True)
def test_dropless_equals_the_original(target, model):
    converted, batch = convert(copy.deepcopy(model), backend=target.backend), text_batch(True)
    assert_near(results(converted, batch), results(model, batch), 1e-4)
    assert capmoe.stats(converted).tokens == 2 * batch["attention_mask"].sum()
    assert capmoe.metrics(converted)["moe/drop_rate"] == 0


def test_each_expert_keeps_its_heaviest_choices(model):
    x, weights = torch.randn(30, 16), torch.rand(30, 2)
    choices = torch.rand(30, 6).topk(2).indices
    kept = torch.zeros_like(weights)
    for expert in range(6):
        best = weights.where(choices == expert, 0).flatten().topk(math.ceil(0.55 * 30 * 2 / 6))
        kept.view(-1)[best.indices] += best.values
    expected = model.model.layers[0].mlp.experts(x, choices, kept)
    ours = (
        convert(model, eval_capacity_factor=0.55).model.layers[0].mlp.experts(x, choices, weights)
    )
    assert_near([ours], [expected], 1e-5)


def test_dropless_keeps_an_expert_that_every_token_chooses_twice(model):
    inputs = torch.randn(9, 16), torch.ones(9, 2, dtype=torch.long), torch.rand(9, 2)
    experts = model.model.layers[0].mlp.experts
    expected = experts(*inputs)
    convert(model)
    assert_near([experts(*inputs)], [expected], 1e-5)


def test_padding_takes_no_slot(model):
    ids = text_batch()["input_ids"][:1]
    alone, dropped = (
        convert(model, eval_capacity_factor=0.5)(ids[:, :8]).logits,
        capmoe.stats(model).dropped,
    )
    padded = model(ids, (torch.arange(12) < 8)[None]).logits
    assert capmoe.stats(model).dropped == dropped > 0
    assert_near([padded[:, :8]], [alone], 1e-4)


def test_frontier_works_and_generation_is_dropless(model):
    batch = text_batch()
    loss, text = model(**batch).loss.item(), model.generate(batch["input_ids"], max_new_tokens=4)
    frontier = capmoe.frontier(convert(model, 0.25), [batch], max_cost=6, per_layer=True)
    assert frontier.points[-1].loss == pytest.approx(loss, rel=1e-4)
    assert torch.equal(model.generate(batch["input_ids"], max_new_tokens=4), text)
    frontier.best.apply(model)
    model(**batch)
    assert capmoe.stats(model).drop_rate == frontier.best.drop_rate <= 0.02


@pytest.mark.usefixtures("either_thread")
def test_gradient_checkpointing_changes_nothing():
    model, batch = convert(tiny_model("HunYuanMoEV1"), 0.75), text_batch(padded=True)
    expected = results(model, batch, use_cache=False)
    model.gradient_checkpointing_enable()
    assert_near(results(model, batch, use_cache=False), expected, 1e-6)


@pytest.mark.parametrize("option", ["reroute", "z_weight", "balance_weight"])
def test_an_option_that_needs_the_logits_is_refused_by_name(model, option):
    before = repr(model)
    with pytest.raises(ValueError, match=f"{option}=1 needs a router's logits"):
        convert(model, 1.0, **{option: 1})
    assert repr(model) == before
    with pytest.raises(ValueError, match=f"{option}=1 needs a router's logits"):
        setattr(convert(model).model.layers[0].mlp.experts.capacity, option, 1)


def test_the_losses_and_calibrating_are_refused_for_lack_of_logits(model):
    model.config.router_aux_loss_coef = 0.01
    convert(model, 1.0).train()(**text_batch())
    with pytest.raises(ValueError, match="logits"):
        capmoe.aux_loss(model)
    with pytest.raises(ValueError, match="logits"):
        capmoe.calibrate(model, [text_batch()])
