"""Converted transformers models, whose experts have their own classes and layouts."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import capmoe
from capmoe.parallel import expert_parallel
from tests.parallel.ranks import on_ranks
from tests.parallel.twins import gradients, line, mine
from tests.support.compare import assert_near
from tests.support.tiny_models import FAMILIES, text_batch, tiny_model

# isort: split
from capmoe.integrations.transformers import apply_settings, convert

# Relative error in norm between two fp32 runs of a whole model.
TOLERANCE = 1e-4


def rows():
    batch = text_batch(padded=True)
    return [{key: value[row : row + 1] for key, value in batch.items()} for row in range(2)]


@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(2)
def test_gradients_equal_the_original_models(family):
    original = tiny_model(family)
    model = expert_parallel(convert(copy.deepcopy(original)), line(), max_tokens=12)
    model.gradient_checkpointing_enable()
    wrapped = DistributedDataParallel(model)
    wrapped(**mine(rows()), use_cache=False).loss.backward()
    for row in rows():
        (original(**row).loss / 2).backward()
    assert_near(gradients(model), gradients(original), TOLERANCE)


@on_ranks(2)
def test_ranks_generate_texts_of_different_lengths():
    original = tiny_model("Qwen3Moe").eval()
    model = convert(expert_parallel(convert(copy.deepcopy(original), 1.0), line()), 0.5)
    prompt, options = mine(rows())["input_ids"], {"max_new_tokens": 2 + 3 * dist.get_rank()}
    expected = original.generate(prompt, **options)
    assert torch.equal(model.generate(prompt, synced_gpus=True, **options), expected)


@on_ranks(2)
def test_one_rank_saves_what_all_have_gathered_of_a_placed_model():
    model = convert(tiny_model("Mixtral")).eval()
    capmoe.place(model, rows(), 2)
    expected = model(**rows()[0]).logits
    state = fully_shard(model, mesh=line()).state_dict()
    state = {key: tensor.full_tensor() for key, tensor in state.items()}
    if dist.get_rank() == 0:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder, state_dict=state)
            loaded = apply_settings(tiny_model("Mixtral").eval(), folder)
        assert_near([loaded(**rows()[0]).logits], [expected], TOLERANCE)
