"""Which bytes are read into the page cache, and what `report` says about them."""

import gc
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import capmoe
from tests.support import stored  # noqa: F401, as it skips without the storage extra

# isort: split
from capmoe.storage import ExpertFile, export, pager
from capmoe.storage.mapping import Span

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts with Linux's /proc")
E, D, H = 16, 256, 512
EXPERT_BYTES = 3 * D * H * 4


def device_bytes():
    return pager.system_counters()["device_bytes"]


def evict(file):
    for mapped in file.catalog.files:
        Span(mapped, 0, mapped.size).evict()


def resident(file, number):
    """Return the resident bytes of each expert that has any."""
    sizes = [
        sum(matrix.span.resident_bytes() for matrix in expert.values())
        for expert in file.catalog.layers[number].routed
    ]
    return {expert: size for expert, size in enumerate(sizes) if size}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Write two layers in which the token `token_for(a, b)` chooses experts a and b."""
    model = nn.Sequential(*(capmoe.MoE(D, H, E) for _ in range(2)))
    for layer in model:
        layer.gate.weight.data = torch.eye(E, D)
    path = tmp_path_factory.mktemp("pool") / "experts.gguf"
    export(model, path, routed="F32")
    return path


@pytest.fixture
def cold(written):
    file = ExpertFile(written)
    evict(file)
    if Span(file.catalog.files[0], 0, written.stat().st_size).resident_bytes():
        gc.collect()  # pages that an earlier test still has mapped cannot be dropped
        evict(file)
    if resident(file, 0) or device_bytes() is None:
        pytest.skip("needs a temporary folder on a disk, and counts of its reads")
    return written


def token_for(*experts):
    return torch.eye(D)[list(experts)].sum(0, keepdim=True)


def test_opening_reads_no_expert(cold):
    file = ExpertFile(cold)
    file.layer(0), file.layer(1)
    assert "resident now: 0 bytes" in str(file)
    assert resident(file, 0) == resident(file, 1) == {}


def test_a_pass_reads_only_the_chosen_experts_and_only_once(cold):
    file = ExpertFile(cold)
    layer = file.layer(0)
    layer(token_for(0, 1))  # this loads all the code that a pass needs
    evict(file)
    file.report(reset=True)
    layer(token_for(3, 9))
    assert resident(file, 0) == {3: EXPERT_BYTES, 9: EXPERT_BYTES} and not resident(file, 1)
    report = file.report()
    assert (report.hit_rate, report.needed_bytes) == (0, 2 * EXPERT_BYTES)
    assert 2 * EXPERT_BYTES <= report.device_bytes < 2.5 * EXPERT_BYTES
    layer(token_for(3, 4))
    assert file.report().hit_rate == 0.25
    assert "hit rate: 25.0%" in str(file.report())


def test_one_hint_loads_a_span_larger_than_any_readahead_window_and_no_more(cold):
    mapped = ExpertFile(cold).catalog.files[0]
    span = Span(mapped, 2**20, 22 * 2**20)
    before = device_bytes()
    span.hint()
    assert device_bytes() - before >= span.size
    around = Span(mapped, 0, span.start), Span(mapped, 23 * 2**20, 8 * 2**20)
    assert sum(span.resident_bytes() for span in around) < 2**18  # this allows for the header


def test_predict_prefetches_the_next_layers_experts(cold):
    file = ExpertFile(cold, predict=True)
    model = nn.Sequential(*(capmoe.MoE(D, H, E, 2, None, device="meta") for _ in range(2)))
    file.attach(model)
    model[0](token_for(3, 9))
    file._pager._prefetch.result()
    assert file.report().device_bytes >= 4 * EXPERT_BYTES
    model[1](token_for(3, 9))
    assert set(resident(file, 1)) == {3, 9}


def test_a_stalled_prefetch_blocks_nothing(cold, monkeypatch):
    file, release, calls = ExpertFile(cold), threading.Event(), []
    monkeypatch.setattr(pager, "_hint", lambda spans: calls.append(release.wait(60)))
    for _ in range(3):
        file._pager.prefetch([])
    assert not calls
    release.set()
    file._pager._prefetch.result()
    assert calls == [True]


def test_the_mapping_is_not_left_as_madv_random(written):
    mapped = ExpertFile(written).catalog.files[0]
    mapping = Path("/proc/self/smaps").read_text().split(f"{mapped.bytes.data_ptr():x}-")[1]
    assert "rr" not in mapping.split("VmFlags:")[1].splitlines()[0].split()


def test_serving_works_after_a_fork_and_after_the_main_thread_ends(tmp_path):
    code = """
import os, sys, threading, torch, capmoe
from capmoe.storage import ExpertFile, export
torch.set_num_threads(2)
export(capmoe.MoE(32, 32, 2), sys.argv[1], routed="Q8_0")
file, x = ExpertFile(sys.argv[1]), torch.randn(1, 32)
file.catalog.files[0].shows_residency = False  # so that every pass gives hints
layer = file.layer(0)
expected = layer(x)
if os.fork() == 0:
    torch.set_num_threads(1)
    print("child", torch.equal(layer(x), expected), flush=True)
    os._exit(0)
os.wait()
def late():
    threading.main_thread().join()
    print("late", torch.equal(layer(x), expected))
threading.Thread(target=late).start()
"""
    command = [sys.executable, "-c", code, tmp_path / "experts.gguf"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[2]
    )
    assert done.stdout.split() == ["child", "True", "late", "True"], done.stderr


def test_without_hints_the_results_are_the_same(cold):
    x = torch.randn(5, D)
    assert torch.equal(ExpertFile(cold, hints=False).layer(0)(x), ExpertFile(cold).layer(0)(x))


def test_process_memory_does_not_grow_with_the_experts_used(written):
    def anonymous_bytes():
        return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])

    ExpertFile(written).layer(0)(token_for(0, 1))
    before, file = anonymous_bytes(), ExpertFile(written)
    for layer in (layers := [file.layer(0), file.layer(1)]):
        for first in range(0, E, 2):
            layer(token_for(first, first + 1))
    assert file.report().needed_bytes == len(layers) * E * EXPERT_BYTES
    assert anonymous_bytes() - before < 3 * EXPERT_BYTES


def test_thrashing_warns_once_and_first_reads_do_not(cold, monkeypatch, recwarn):
    monkeypatch.setattr(pager, "WINDOW", 4)
    file = ExpertFile(cold)
    layer = file.layer(0)
    for first in (0, 2, 4, 6, 0, 2):
        layer(token_for(first, first + 1))
    assert not file.report().thrashing and not recwarn.list
    for _ in range(4):
        evict(file)
        layer(token_for(0, 1))
    assert ["thrashing" in str(warning.message) for warning in recwarn] == [True]
    assert file.report().thrashing


def test_the_report_shows_missing_counters_as_not_available(written, monkeypatch):
    monkeypatch.setattr(pager, "Path", lambda path: written.with_name("absent"))
    file = ExpertFile(written)
    file.catalog.files[0].shows_residency = False
    file.layer(0)(token_for(0, 1))
    report = file.report()
    assert (report.hit_rate, report.device_bytes, report.reclaim_ratio) == (None, None, None)
    assert str(report).count("not available on this platform") == 3


@pytest.mark.parametrize(("scanned", "freed", "shown"), [(0, 0, "0/0"), (30, 20, "ratio: 1.50")])
def test_the_reclaim_ratio(written, monkeypatch, scanned, freed, shown):
    counters = dict.fromkeys(pager.system_counters(), 100)
    monkeypatch.setattr(pager, "system_counters", counters.copy)
    file = ExpertFile(written)
    counters.update(pages_scanned=100 + scanned, pages_freed=100 + freed)
    assert shown in str(file.report())
