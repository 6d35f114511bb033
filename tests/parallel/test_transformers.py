"""Converted transformers models, whose experts have their own classes and layouts."""

import copy
import tempfile
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import capmoe
from capmoe.parallel import expert_parallel, sum_stats
from tests.parallel.ranks import TIMEOUT, on_ranks
from tests.parallel.reference import for_this_rank, gradients, mesh_1d
from tests.support.compare import assert_near
from tests.support.tiny_models import FAMILIES, sampled, text_batch, tiny_model

# isort: split
from capmoe.integrations.transformers import apply_settings, convert, load_pretrained, save_adapter

# Relative error in norm between two fp32 runs of a whole model.
TOLERANCE = 1e-4


def rows(padded=True):
    batch = text_batch(padded)
    return [{key: value[row : row + 1] for key, value in batch.items()} for row in range(2)]


@pytest.mark.parametrize("family", sampled(FAMILIES, "DeepseekV3", "GptOss"))
@on_ranks(2)
def test_gradients_equal_the_original_models(family):
    original = tiny_model(family)
    model = expert_parallel(convert(copy.deepcopy(original)), mesh_1d(), max_tokens=12)
    model.gradient_checkpointing_enable()
    wrapped = DistributedDataParallel(model)
    wrapped(**for_this_rank(rows()), use_cache=False).loss.backward()
    for row in rows():
        (original(**row).loss / 2).backward()
    assert_near(gradients(model), gradients(original), TOLERANCE)


@pytest.mark.parametrize("family", sampled(FAMILIES, "GptOss"))
@on_ranks(2)
def test_replicas_at_factor_one_give_the_original_models_gradients(family):
    original = tiny_model(family)
    model = convert(copy.deepcopy(original), 1.0, pools=2, replicas=8)
    wrapped = DistributedDataParallel(expert_parallel(model, mesh_1d(), max_tokens=12))
    unpadded = rows(padded=False)  # under a capacity, padding reaches no expert
    wrapped(**for_this_rank(unpadded), use_cache=False).loss.backward()
    for row in unpadded:
        (original(**row).loss / 2).backward()
    assert sum_stats(capmoe.stats(model)).moved > 0
    assert_near(gradients(model), gradients(original), TOLERANCE)


@on_ranks(2)
def test_ranks_generate_texts_of_different_lengths():
    original = tiny_model("Qwen3Moe").eval()
    model = convert(expert_parallel(convert(copy.deepcopy(original), 1.0), mesh_1d()), 0.5)
    prompt, options = (
        for_this_rank(rows())["input_ids"],
        {"max_new_tokens": 2 + 3 * dist.get_rank()},
    )
    expected = original.generate(prompt, **options)
    assert torch.equal(model.generate(prompt, synced_gpus=True, **options), expected)


@on_ranks(2)
def test_one_rank_saves_what_all_have_gathered_of_a_placed_model():
    model = convert(tiny_model("Mixtral")).eval()
    capmoe.place(model, rows(), 2)
    expected = model(**rows()[0]).logits
    state = fully_shard(model, mesh=mesh_1d()).state_dict()
    state = {key: tensor.full_tensor() for key, tensor in state.items()}
    if dist.get_rank() == 0:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder, state_dict=state)
            loaded = apply_settings(tiny_model("Mixtral").eval(), folder)
        assert_near([loaded(**rows()[0]).logits], [expected], TOLERANCE)


@on_ranks(2)
def test_an_adapter_of_a_model_that_was_placed_and_sharded_fits_its_base_or_is_refused():
    peft = pytest.importorskip("peft")
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as adapter:
        tiny_model("Mixtral").save_pretrained(base)
        folders = [base]
        dist.broadcast_object_list(folders)

        def sharded():
            options = {"capacity_factor": 0.75, "eval_capacity_factor": "same", "pools": 2}
            model = load_pretrained(folders[0], layout=(4, 0, 5, 2, 1, 3), **options)
            return expert_parallel(model, mesh_1d())

        with pytest.raises(ValueError, match="would not fit the base model"):
            config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["mlp.gate"])
            peft.get_peft_model(sharded(), config)
        config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
        save_adapter(model := peft.get_peft_model(sharded(), config).eval(), adapter)
        loaded = load_pretrained(adapter)
        assert loaded.get_base_model().model.layers[0].mlp.layout == (4, 0, 5, 2, 1, 3)
        assert_near([loaded(**rows()[0]).logits], [model(**rows()[0]).logits], TOLERANCE)
        dist.barrier()


@on_ranks(2)
def test_a_sharded_save_may_take_longer_than_a_collective_may():
    model = expert_parallel(convert(tiny_model("Mixtral")), mesh_1d())
    set_timeout = dist.group.WORLD.set_timeout

    def slow_save(_, save_directory, state_dict=None):
        time.sleep(3)

    dist.barrier()
    set_timeout(timedelta(seconds=2))
    try:
        with mock.patch.object(type(model), "save_pretrained", slow_save):
            model.save_pretrained("unused")
        dist.barrier()
    finally:
        set_timeout(timedelta(seconds=TIMEOUT))


@on_ranks(2)
def test_a_sharded_save_that_fails_raises_on_every_rank():
    model = expert_parallel(convert(tiny_model("Mixtral")), mesh_1d())

    def full_disk(_, save_directory, state_dict=None):
        raise OSError("No space left on device")

    with (
        mock.patch.object(type(model), "save_pretrained", full_disk),
        pytest.raises((OSError, RuntimeError), match="No space left"),
    ):
        model.save_pretrained("unused")
