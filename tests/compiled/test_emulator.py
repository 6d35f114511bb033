"""The emulator must notice planted faults, many of which leave the numbers right."""

import re
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

import capmoe
from capmoe.kernels import grouped_linear
from capmoe.kernels.device import Gpu, current_gpu
from tests.support.compare import TOLERANCE, assert_near
from tests.support.emulator import Fault, emulate


@triton.jit
def reverse_kernel(x_ptr, spare_ptr, out_ptr, BARRIER: tl.constexpr):
    places = tl.arange(0, 128)
    tl.store(spare_ptr + places, tl.load(x_ptr + places))
    if BARRIER:
        tl.debug_barrier()
    tl.store(out_ptr + places, tl.load(spare_ptr + 127 - places))


@triton.jit
def copy_kernel(pointers, read_step, write_step):
    places = tl.arange(0, 128)
    values = tl.load(pointers[0] + tl.program_id(0) * read_step + places)
    tl.store(pointers[1] + tl.program_id(0) * write_step + places, values)


def reverse(barrier=True):
    x, spare, out = torch.randn(3, 128)
    reverse_kernel[(1,)](x, spare, out, barrier)
    assert torch.equal(out, x.flip(0))


def route():
    capmoe.route(torch.randn(200, 8), 2, 1.0, backend="triton")


def project():
    """One pipelined matmul, with several tiles for each persistent program."""
    x, weight = torch.randn(300, 384).bfloat16(), torch.randn(1, 512, 384).bfloat16()
    y = grouped_linear(x, weight, None, torch.tensor([0, 300], dtype=torch.int32), False)
    assert_near([y], [x.double() @ weight[0].double().T], TOLERANCE[y.dtype])


def replacing(kernel, pattern, replacement=""):
    def edit(name, ptx):
        if name != kernel:
            return ptx
        assert re.search(pattern, ptx), f"{kernel} no longer has {pattern}"
        return re.sub(pattern, replacement, ptx)

    return edit


@pytest.mark.parametrize("case", [reverse, route, project])
def test_nothing_planted_is_no_fault(gpu, case):
    case()
    assert gpu.launches


def test_a_kernel_that_lacks_a_barrier(gpu):
    with pytest.raises(Fault, match="read after another warp's write"):
        reverse(barrier=False)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(?s)bar\.sync\s+0;(.*)", r"\1", "another warp's"),
        (r".*st\.shared.*", "", "never written"),
    ],
    ids=["no first barrier", "no shared stores"],
)
def test_a_fault_in_a_sort(gpu, pattern, replacement, message):
    gpu.edit = replacing("sort_kernel", pattern, replacement)
    with pytest.raises(Fault, match=message):
        route()


BULK_WAIT = r"cp\.async\.bulk\.wait_group"
MATMUL_FAULTS = {
    "no barrier after a TMA store's wait": (
        90, rf"({BULK_WAIT}\.read\s+0;\s*)bar\.sync\s+0;", r"\1", "another warp's read",
    ),
    "a wgmma wait that is a group short": (
        90, r"(wgmma\.wait_group\.sync\.aligned) 1", r"\1 2", "still reads",
    ),
    "no mbarrier wait": (90, r".*(try_wait|bra\.uni waitLoop).*", "", "not waited for"),
    "no proxy fence": (90, r"fence\.proxy.*;", "", "no fence.proxy.async"),
    "no last wait for a TMA store": (90, rf"(?s)(.*){BULK_WAIT}\S*\s+0;", r"\1", "exit before"),
    "an mbarrier that expects too much": (90, r"(expect_tx.*), \d+;", r"\1, 99999;", "hang"),
    "no wait for cp.async": (80, r"cp\.async\.wait_group.*;", "", "not waited for"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("arch", "pattern", "replacement", "message"), MATMUL_FAULTS.values(), ids=MATMUL_FAULTS
)
def test_a_fault_in_a_pipelined_matmul(gpu, pattern, replacement, message):
    gpu.edit = replacing("project_kernel", pattern, replacement)
    with pytest.raises(Fault, match=message):
        project()


def test_an_overrun_of_a_view_within_its_storage(gpu):
    x, out = torch.randn(2, 256)
    copy_kernel[(2,)]((x, out), 128, 128)
    assert torch.equal(out, x)
    with pytest.raises(Fault, match="out of bounds"):
        copy_kernel[(2,)]((x, out[:255]), 128, 128)


def test_programs_that_race(gpu):
    x = torch.randn(384)
    with pytest.raises(Fault, match="write after another program's write"):
        copy_kernel[(2,)]((x, torch.zeros(128)), 128, 0)
    with pytest.raises(Fault, match="another program's"):
        copy_kernel[(2,)]((x, x[128:]), 128, 128)


def test_a_misaligned_access(gpu):
    gpu.edit = replacing("reverse_kernel", r"(ld\.global.*) \+ 0 \]", r"\1 + 2 ]")
    with pytest.raises(Fault, match="misaligned"):
        reverse()


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"\bret;", "nanosleep.u32 1; ret;"), (r"\bmov\.u32", "mov.sat.u32"), ("%tid.x", "%clock")],
    ids=["instruction", "modifier", "register"],
)
def test_what_it_does_not_know_is_an_error(gpu, pattern, replacement):
    gpu.edit = replacing("reverse_kernel", pattern, replacement)
    with pytest.raises(NotImplementedError, match="unknown"):
        reverse()


def test_architectures_alternate_and_leave_nothing_behind():
    def state():
        return JITFunction.run, triton.runtime.driver._active, triton.knobs.cache.dir

    before, targets = state(), []
    for arch, multiprocessors in ((80, 2), (90, 3), (80, 5)):
        with emulate(arch, multiprocessors) as gpu:
            gpu.edit = lambda name, ptx: targets.extend(re.findall(r"\.target (\w+)", ptx)) or ptx
            reverse()
            assert current_gpu() == Gpu(arch, multiprocessors)
        assert state() == before
    assert targets == ["sm_80", "sm_90a", "sm_80"]


def test_a_module_runs_on_the_emulated_gpu(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(
        "import sys; from capmoe.kernels.device import current_gpu\n"
        "print(__name__, current_gpu().arch, *sys.argv[1:])"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    command = [sys.executable, "-m", "tests.support.emulated", "80", "probe", "--flag"]
    assert subprocess.check_output(command, text=True) == "__main__ 80 --flag\n"
