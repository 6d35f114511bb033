"""The language model's sweep on several ranks."""

import contextlib
import csv
import io
import math
import uuid
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from capmoe.data import corpus
from capmoe.data.tokens import Tokens
from capmoe.sweep import Run
from capmoe.sweep.ranks import Ranks
from capmoe.sweep.tasks.language.presets import PRESETS
from capmoe.sweep.tasks.language.task import language_task
from tests.parallel.ranks import on_ranks, torchrun
from tests.parallel.reference import for_this_rank, gathered
from tests.support.compare import assert_near
from tests.support.texts import default_text
from train.sweep import main

QUICK = "--no-control --device cpu --steps 5 --seeds 1 --factors 1.1875 --variants balanced"
TINY = "--preset tiny --context 8"
TEXT = b"".join(b"%d squared is %d. " % (n, n * n) for n in range(3000))


def trained(batch_size, mesh=None):
    preset = replace(PRESETS["small"], steps=3, batch_size=batch_size)
    with mock.patch.object(corpus, "CHUNK_TOKENS", 1):  # otherwise batch size affects the split
        task = language_task(Tokens.of_bytes([TEXT]), preset, torch.device("cpu"), mesh)
    torch.manual_seed(0)
    # With no drops and no auxiliary loss, it does not matter how a batch is divided.
    model = task.train(Run(variant="unbalanced", capacity_factor=None, seed=0))
    return list(model.parameters())


@pytest.mark.parametrize("expert_ranks", [1, 2])
@on_ranks(2, exhaustive=[4])
def test_ranks_train_the_model_that_one_process_would_on_all_their_batches(expert_ranks):
    torch.set_default_dtype(torch.float64)
    try:
        shape = (dist.get_world_size() // expert_ranks, expert_ranks)
        distributed = trained(1, init_device_mesh("cpu", shape, mesh_dim_names=("dp", "ep")))
        single_process = trained(dist.get_world_size())
    finally:
        torch.set_default_dtype(torch.float32)
    assert_near(distributed, single_process, 1e-5)  # the loss is taken in fp32


def sweep(folder, *flags):
    """Run the sweep, and return each rank's exit status and output."""
    out = folder / str(dist.get_rank())
    argv = [
        *QUICK.split(),
        *TINY.split(),
        "--text",
        str(folder / "book.txt"),
        "--out",
        str(out),
        *flags,
    ]
    printed = io.StringIO()
    # These ranks are already running, so they stand for the group that torchrun's would form.
    prefix, size = gathered(uuid.uuid4().hex)[0], dist.get_world_size()
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    joined = contextlib.nullcontext(Ranks(dist.get_rank(), size, size, store))
    with (
        mock.patch("capmoe.cli.sweep.join_ranks", return_value=joined),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        status = main(argv)
    return gathered((status, printed.getvalue()))


@on_ranks(2)
def test_rank_0_alone_reports_resumes_and_refuses(tmp_path):
    if dist.get_rank() == 0:
        (tmp_path / "book.txt").write_bytes(TEXT)
    dist.barrier()
    (status, printed), other = sweep(tmp_path, "--choice-bias")
    assert (status, other) == (0, (0, "")) and "[2/2] biased" in printed
    assert (tmp_path / "0" / "report.html").exists() and not (tmp_path / "1").exists()

    (status, printed), other = sweep(tmp_path)
    assert (status, other) == (0, (0, "")) and "1 already finished" in printed

    (status, printed), other = sweep(tmp_path, "--expert-parallel", "2")
    assert (status, other) == (2, (0, "")) and "expert_parallel was 1, now 2" in printed

    for status, printed in sweep(tmp_path, "--expert-parallel", "2", "--experts", "3"):
        assert status == 2 and "must divide the model's 3 experts" in printed

    for status, printed in sweep(tmp_path, "--steps", for_this_rank(["5", "6"])):
        assert status == 2 and "than rank 0: steps was 5, now 6" in printed


@on_ranks(2)
def test_the_replicated_variant_has_a_pool_for_each_rank(tmp_path):
    if dist.get_rank() == 0:
        (tmp_path / "book.txt").write_bytes(TEXT)
    dist.barrier()
    flags = ("--expert-parallel", "2", "--variants", "replicated")
    for status, printed in sweep(tmp_path, *flags, "--pools", "4"):
        assert status == 2 and "pools must equal the 2 ranks" in printed
    (status, printed), _ = sweep(tmp_path, *flags)
    assert status == 0 and "seed 0: drops 0.00%" in printed.partition("] replicated")[2]


@pytest.mark.exhaustive
def test_an_expert_parallel_sweep_runs_under_torchrun(tmp_path):
    (tmp_path / "book.txt").write_bytes(default_text()[:60_000])
    flags = ["--text", tmp_path / "book.txt", "--out", tmp_path / "out", "--expert-parallel", "2"]
    assert torchrun(2, "-m", "train.sweep", *QUICK.split(), *flags).count("Wrote") == 1
    (row,) = csv.DictReader((tmp_path / "out" / "frontier.csv").read_text().splitlines())
    assert (row["capacity"], row["cost"]) == ("608", "1.1875")
    assert float(row["loss"]) < math.log(256) - 1
