"""The sweep on each backend, and the comparison of their losses."""

import json
import shutil

import pytest

from capmoe.sweep import store
from tests.support.texts import default_text
from train import compare, sweep

TINY = "--no-control --preset tiny --seeds 1 --factors 1.0 --variants rerouted"


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_bytes(default_text()[:30_000])
    return path


def run_sweep(book, out, backend):
    flags = ["--text", str(book), "--out", str(out), "--backend", backend, "--device", "cpu"]
    return sweep.main([*TINY.split(), *flags])


def compared(*arguments):
    try:
        return compare.main([*map(str, arguments)])
    except SystemExit as stop:
        return stop.code


@pytest.fixture(scope="module")
def reference(book, tmp_path_factory):
    out = tmp_path_factory.mktemp("torch")
    assert run_sweep(book, out, "torch") == 0
    return out


@pytest.fixture
def edited(reference, tmp_path):
    """A copy of the reference that claims to be Triton's, with changes to its settings or run."""

    def copy(settings=(), **run):
        stored = json.loads((reference / store.RESULTS_FILE).read_text())
        stored["settings"] |= {"backend": "triton", **dict(settings)}
        stored["runs"][0] |= run
        del stored["checksum"]
        (tmp_path / store.RESULTS_FILE).write_text(json.dumps(stored))
        return tmp_path

    return copy


@pytest.mark.interpreter
def test_the_triton_backend_gives_the_torch_backends_losses(kernels, book, reference, tmp_path):
    assert run_sweep(book, tmp_path, "triton") == 0
    assert compared(tmp_path, reference) == 0


@pytest.mark.exhaustive
@pytest.mark.interpreter
def test_a_wrong_gradient_in_the_triton_backend_is_a_difference(
    kernels, book, reference, tmp_path, monkeypatch
):
    import capmoe.kernels

    def without_a_piece(*arguments, stage=capmoe.kernels.experts_backward):
        grads = stage(*arguments)
        grads[2][..., -20:] = 0  # of the up projection
        return grads

    monkeypatch.setattr(capmoe.kernels, "experts_backward", without_a_piece)
    assert run_sweep(book, tmp_path, "triton") == 0
    assert compared(tmp_path, reference) == 1


@pytest.mark.parametrize("name", store.LOSSES)
def test_each_loss_is_held_to_the_tolerance(reference, edited, capsys, name):
    (record,) = store.load(reference).records.values()
    lower = edited(**{name: 0.99 * getattr(record.point, name)})
    assert compared(lower, reference, "--tolerance", 0.011) == 0
    assert compared(lower, reference, "--tolerance", 0.009) == 1
    assert capsys.readouterr().out.count("DIFFERS") == 1
    assert compared(edited(**{name: "nan"}), reference, "--tolerance", 1) == 1


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"settings": {"backend": "torch"}}, [], "DIR must be a sweep with --backend triton"),
        ({"settings": {"steps": 4}}, [], "steps was 3, now 4"),
        ({"seed": 1}, [], "DIR every run that it holds"),
        ({}, ["--tolerance", "inf"], "--tolerance must be finite"),
    ],
)
def test_what_cannot_be_compared_is_bad_input(reference, edited, capsys, changes, flags, message):
    assert compared(edited(**changes), reference, *flags) == 2
    assert message in capsys.readouterr().err


def test_a_sweep_does_not_resume_on_another_backend(book, reference, tmp_path, capsys):
    shutil.copy(reference / store.RESULTS_FILE, tmp_path)
    assert run_sweep(book, tmp_path, "auto") == 2
    assert "(backend was 'torch', now None)" in capsys.readouterr().err


def test_a_backend_that_cannot_run_is_refused_before_training(book, tmp_path, monkeypatch, capsys):
    def refuse(device):
        raise RuntimeError("needs a GPU")

    monkeypatch.setattr(pytest.importorskip("capmoe.kernels"), "check_runs_on", refuse)
    assert run_sweep(book, tmp_path / "out", "triton") == 2
    assert "--backend triton cannot run here: needs a GPU" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
