"""Sharded experts under the Trainer, `save_pretrained` and PEFT."""

import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import capmoe
from capmoe.parallel import expert_parallel, sum_stats
from tests.parallel.ranks import on_ranks, torchrun
from tests.parallel.reference import mesh_1d
from tests.support.compare import assert_near, assert_same_bits
from tests.support.tiny_models import tiny_model, transformers
from tests.support.trainers import trainer_of

# isort: split
from capmoe.integrations.transformers import convert, prepare_trainer, saving


def saved(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict().values()


def train_on_this_rank(folder):
    dist.init_process_group("gloo")

    def trainer(name, sharded=True):
        model = convert(tiny_model("DeepseekV3"), 1.25)
        if sharded:
            expert_parallel(model, mesh_1d())
        return trainer_of(model, f"{folder}/{name}", 8, ddp_backend="gloo", adam_epsilon=1e-3)

    replicated = prepare_trainer(trainer("replicated", sharded=False))
    replicated.train()
    whole = sum_stats(capmoe.stats(replicated.model)).drop_rate
    assert replicated.state.log_history[-2]["moe/drop_rate"] == whole
    assert whole != capmoe.stats(replicated.model).drop_rate
    prepare_trainer(trainer("whole")).train()
    resumed, load, experts = trainer("resumed"), torch.optim.Optimizer.load_state_dict, []

    def noting_the_experts_held(optimizer, saved):
        moments = [state["exp_avg"] for state in saved["state"].values()]
        experts.extend(len(getattr(m, "_local_tensor", m)) for m in moments if m.dim() == 3)
        load(optimizer, saved)

    with mock.patch.object(torch.optim.Optimizer, "load_state_dict", noting_the_experts_held):
        prepare_trainer(resumed).train(f"{folder}/whole/checkpoint-2")
    assert set(experts) == {3}  # of 6
    unprepared = trainer("unprepared")
    if dist.get_rank() == 0:
        with (
            mock.patch.object(saving, "RANK_TIMEOUT", timedelta(seconds=1)),
            pytest.raises(RuntimeError, match=r"prepare_trainer\(trainer\)"),
        ):
            unprepared.save_model()
        Path(folder, "refused").touch()
    else:
        while not Path(folder, "refused").exists():
            time.sleep(0.1)
        dist.barrier()  # this completes the barrier at which rank 0 timed out
    dist.destroy_process_group()
    time.sleep(0.1)  # gloo aborts if Python exits while its threads still release the last tensors


@pytest.mark.exhaustive
def test_the_trainer_writes_whole_checkpoints_and_resumes(tmp_path):
    torchrun(2, "-m", __name__, tmp_path)
    replicated, whole, resumed = (
        saved(tmp_path / name / "checkpoint-4") for name in ("replicated", "whole", "resumed")
    )
    assert_same_bits(resumed, whole)
    assert_near(whole, replicated, 1e-4)


@on_ranks(2)
def test_save_pretrained_writes_every_expert(tmp_path):
    expert_parallel(convert(tiny_model("Mixtral")), mesh_1d()).save_pretrained(tmp_path)
    assert_same_bits(saved(tmp_path), tiny_model("Mixtral").state_dict().values())


@on_ranks(2)
def test_lora_on_sharded_experts_is_refused_in_both_orders():
    import peft

    def adapted(model):
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
        return peft.get_peft_model(model, config)

    with pytest.raises((ValueError, TypeError), match="adapter"):
        adapted(expert_parallel(convert(tiny_model("Qwen3Moe")), mesh_1d()))
    with pytest.raises((ValueError, TypeError), match="adapter"):
        expert_parallel(adapted(convert(tiny_model("Qwen3Moe"))), mesh_1d())


if __name__ == "__main__":
    train_on_this_rank(sys.argv[1])
