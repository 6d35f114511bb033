import json
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import capmoe
from capmoe.cli import main
from capmoe.logs import frontier as log_frontier

EXPERTS, BATCH = 8, 96


def skewed_logits(tokens=4 * BATCH, layers=2):
    noise = torch.randn(tokens, layers, EXPERTS, generator=torch.Generator().manual_seed(0))
    return noise + torch.linspace(1.5, -1.5, EXPERTS)


ROUTES = skewed_logits().topk(2).indices


def from_routes(routes, **options):
    options = {"tokens_per_batch": BATCH, "factors": [1.0]} | options
    return capmoe.frontier_from_log(routes, EXPERTS, **options)


def loads_of(result):
    return [layer.load for layer in result.points[0].layers]


def counts_of(routes):
    return torch.nn.functional.one_hot(routes, EXPERTS).sum(2).unflatten(0, (-1, BATCH)).sum(1)


@pytest.mark.parametrize("factors", [[0.75, 1.0, 1.25, None], None])
def test_each_variant_gives_what_the_layer_does_on_the_second_half(factors):
    logits = skewed_logits(layers=1)
    log = from_routes(logits.topk(2).indices, factors=factors, pools=4, place=True, replicas=1)
    variants = {
        "a buffer for each expert": {},
        "pools": {"pools": 4},
        "placed pools": {"pools": 4, "layout": log.placement[0]},
        "pools with replicas": {"pools": 4, "replicas": 1},
    }
    fields = ["capacity_factor", "cost", "executed_cost", "drop_rate", "slowest_device"]
    fields += ["busiest_pool", "move_rate", "drop_rate_without_replicas"]
    for variant, options in variants.items():
        layer = capmoe.MoE(EXPERTS, 2, EXPERTS, 2, **options)
        layer.gate.weight.data = torch.eye(EXPERTS)
        model = capmoe.frontier(layer, logits[2 * BATCH :, 0].split(BATCH), factors=factors)
        ours = [point for point in log.points if point.variant == variant]
        for point, expected in zip(ours, model.points, strict=True):
            assert [getattr(point, f) for f in fields] == [getattr(expected, f) for f in fields]
            assert point.loss is point.token_drop_rate is point.sent_bytes is None
    assert "no loss" in log.verdict and "later layers' routes" in log.verdict
    assert pickle.loads(pickle.dumps(log)) == log


def test_the_placement_comes_from_the_first_half_alone():
    changed = torch.cat([ROUTES[: 2 * BATCH], (ROUTES[2 * BATCH :] + 3) % EXPERTS])
    first, second = (from_routes(routes, pools=4, place=True) for routes in (ROUTES, changed))
    assert first.placement == second.placement
    assert first.points[2].drop_rate < first.points[1].drop_rate / 2


@pytest.mark.parametrize(("filler", "dtype"), [(0, "u1"), (0, ">u2"), (0, "i4"), (-1, "i1")])
def test_dense_layers_and_padding_are_left_out(filler, dtype):
    routes = np.full((4 * BATCH, 4, 3, 2), filler, dtype)  # three of each four tokens are padding
    routes[:, 1, 1:] = ROUTES
    result = from_routes(routes, pools=2, place=True)
    expected = from_routes(ROUTES, pools=2, place=True)
    assert [p.drop_rate for p in result.points] == [p.drop_rate for p in expected.points]
    assert list(result.points[0].layer_drop_rates) == ["1", "2"]
    assert result.placement == [tuple(range(EXPERTS)), *expected.placement]


def test_collects_choices_count_as_the_layers_did():
    model = torch.nn.Sequential(*(capmoe.MoE(4, 4, EXPERTS, 2, None) for _ in range(2)))
    x = torch.randn(2, BATCH, 4, generator=torch.Generator().manual_seed(0))
    with capmoe.collect(model, torch.arange(BATCH).expand(2, -1) < BATCH // 2) as step:
        model(x)
    assert loads_of(from_routes(step.choices)) == [tuple(m.stats.load.tolist()) for m in model]


@pytest.mark.parametrize("zeros", [np.s_[5], np.s_[:, 1]])
def test_top_1_zeros_are_refused_unless_they_are_said_to_be_real(zeros):
    routes = np.ones((BATCH, 2, 1), np.uint8)
    routes[0, 0] = 0
    assert loads_of(from_routes(routes))[0][0] == 1
    routes[zeros] = 0
    with pytest.raises(ValueError, match="zero_is_expert"):
        from_routes(routes)
    loads = loads_of(from_routes(routes, zero_is_expert=True))
    assert [load[0] for load in loads] == (routes == 0).sum((0, 2)).tolist()


def test_every_format_and_counts_give_the_same(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(ROUTES.numpy()))
    np.savez_compressed(tmp_path / "a.npz", ROUTES.numpy())
    torch.save(ROUTES, tmp_path / "a.pt")
    torch.save({"first": ROUTES[:, 0], "second": ROUTES[:, 1]}, tmp_path / "choices.pt")
    save_file({"routes": ROUTES.to(torch.uint16)}, tmp_path / "a.safetensors")
    expected = from_routes(ROUTES)
    assert loads_of(expected) == list(map(tuple, counts_of(ROUTES).sum(0).tolist()))
    assert all(from_routes(path) == expected for path in tmp_path.iterdir())
    with_idle_call = torch.cat([counts_of(ROUTES), torch.zeros(1, 2, EXPERTS)])
    torch.save({"rank": 0, "logical_count": with_idle_call}, tmp_path / "sglang.pt")
    assert capmoe.frontier_from_log(counts=tmp_path / "sglang.pt", top_k=2, factors=[1]) == expected


def test_the_sample_of_a_long_log_misses_no_period():
    counts = torch.tensor([[[4, 4]], [[8, 0]]]).repeat(2 * log_frontier.MAX_CALLS, 1, 1)
    result = capmoe.frontier_from_log(counts=counts, top_k=1, factors=[1.0])
    assert result.points[0].batches == log_frontier.MAX_CALLS
    assert result.points[0].drop_rate == pytest.approx(0.25, abs=0.03)
    assert "read as 1 layers with top-1" in result.verdict


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_is_run_and_a_broken_file_is_named(tmp_path):
    payload = MakesFolder(tmp_path / "ran")
    torch.save(payload, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([payload]))
    np.savez(tmp_path / "a.npz", np.array([payload]))
    np.savez(tmp_path / "two.npz", ROUTES.numpy(), ROUTES.numpy())
    for suffix in ("pt", "npy", "npz", "safetensors"):
        (tmp_path / f"empty.{suffix}").touch()
    for path in list(tmp_path.iterdir()):
        with pytest.raises(ValueError, match=path.name):
            from_routes(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (ROUTES + 1, "experts 0 to 7"),
        (ROUTES - 1, "experts 0 to 7"),
        (ROUTES * 0 + 3, "experts 0 to 7"),
        (ROUTES.float(), "integers"),
        (ROUTES[:, 0], "tokens, layers, k"),
        (ROUTES[:0], "tokens, layers, k"),
        (ROUTES * 0, "fills 0 batches"),
        (ROUTES[: BATCH - 1], "fills 0 batches"),
        ({"routes": ROUTES}, "several layers"),
    ],
)
def test_bad_routes_are_refused(routes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_routes(routes)


@pytest.mark.parametrize("scale", [-1, 0.01, torch.nan, torch.eye(EXPERTS)[0] * 2])
def test_bad_counts_are_refused(scale):
    with pytest.raises(ValueError, match="whole loads"):
        capmoe.frontier_from_log(counts=counts_of(ROUTES) * scale, top_k=2)


def command(folder, *flags):
    np.save(folder / "counts.npy", counts_of(ROUTES).numpy())
    argv = ["frontier", "--counts", folder / "counts.npy", "--out", folder / "out", *flags]
    return main(list(map(str, argv)))


def test_the_command_writes_the_placement_and_a_full_disk_changes_nothing(tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    assert command(tmp_path, "--top-k", 2, "--pools", 2, "--place", "--factors", 1) == 0
    written = files()
    table = json.loads(written["placement.json"])["physical_to_logical_map"]
    assert list(map(tuple, table)) == from_routes(ROUTES, pools=2, place=True).placement
    monkeypatch.setattr(log_frontier, "write_atomically", full_disk)
    assert command(tmp_path, "--top-k", 2, "--factors", 2) == 2
    assert files() == written


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--num-experts"),
        (["--top-k", 2, "--place"], "need pools"),
        (["--top-k", 2, "--pools", 3], "pools must divide"),
        (["--top-k", 2, "--reroute", 1], "a log cannot go with --reroute"),
    ],
)
def test_bad_flags_are_refused(flags, message, tmp_path, capsys):
    assert command(tmp_path, *flags) == 2
    assert message in capsys.readouterr().err
