"""The commands of each stage of `make gpu-check`, and the seconds that each may take."""

import math
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

DEFAULT_STAGES = ("check", "bench", "sweep", "pretrain", "tests")
STAGES = (*DEFAULT_STAGES, "tune", "sanitize")
TESTS = "kernels ops storage layers integrations/test_experts_interface.py"


class Step(NamedTuple):
    name: str
    seconds: float
    command: list[str]
    env: dict[str, str] = {}  # noqa: RUF012


def steps_of(stage: str, work: Path, tiny: bool) -> list[Step]:
    """With `tiny`, the kernels run in the PTX emulator, and single steps have no time limit."""
    emulated = "tests.support.emulated 90" if tiny else ""
    shapes = ["tiny"] if tiny else ["qwen3", "fine"]
    rounds = f"--rounds {1 if tiny else 5}"

    def python(name: str, seconds: float, arguments: str, *paths: Path, **env: str) -> Step:
        command = [sys.executable, "-m", *arguments.split(), *map(str, paths)]
        return Step(name, math.inf if tiny else seconds, command, env)

    if stage == "check":
        small = f"{emulated} tests.support.small_check --shapes 5,8,8,2,1"
        return [python("capmoe check", 150, small if tiny else "capmoe check --case-seconds 70")]
    if stage == "bench":
        flags = f"--routers balanced --baselines grouped_mm liger {rounds}"
        tuned = "-tuned" if (work / "tiles.json").exists() else ""
        # Liger's autotuning would use up the time limit.
        return [
            python(
                shape, 70, f"capmoe bench --shapes {shape} {flags} --out",
                work / f"bench-{shape}{tuned}.json", LIGER_FUSED_MOE_AUTOTUNE="0",
            )
            for shape in shapes
        ]  # fmt: skip
    if stage == "sweep":
        size = "--preset tiny --device cpu" if tiny else "--steps 10 --held-out-batches 4"
        flags = f"train.sweep --no-control --seeds 1 --factors 1.0 --variants rerouted {size}"
        ours, theirs = work / "sweep-triton", work / "sweep-torch"
        for folder in (ours, theirs):  # otherwise the sweep would resume
            shutil.rmtree(folder, ignore_errors=True)
        return [
            python("the Triton sweep", 70, f"{emulated} {flags} --backend triton --out", ours),
            python("the torch sweep", 45, f"{flags} --backend torch --out", theirs),
            python("the comparison", 20, "train.compare --tolerance 0.01", ours, theirs),
        ]
    if stage == "pretrain":  # one rank is enough to take FSDP2 and every collective through NCCL
        shutil.rmtree(out := work / "pretrain", ignore_errors=True)
        torchrun = "torch.distributed.run --nproc-per-node=1 --local-addr=127.0.0.1"
        torchrun += " --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
        job = f"{torchrun} examples/pretrain.py --steps 4 --every 2 --out"
        return [python("examples/pretrain.py", 50, job, out)]
    if stage == "tests":
        paths = " ".join(f"tests/{path}" for path in TESTS.split())
        # The full-size tests share a worker and need 30 GB. The other workers need 1.4 GB each.
        flags = "-q -n auto --maxprocesses 8 --dist loadgroup -o faulthandler_timeout=90"
        flags += " -o faulthandler_exit_on_timeout=true " + ("-k same_bits" if tiny else "")
        outcomes = work / "tests.jsonl"
        return [python("pytest", math.inf, f"pytest {paths} {flags} --outcomes", outcomes)]
    if stage == "tune":
        tune = "tests.support.interpreted capmoe" if tiny else "capmoe"
        return [
            python(
                shape, 130, f"{tune} bench --tune --shapes {shape} {rounds} --out",
                work / f"tune-{shape}.json",
            )
            for shape in shapes
        ]  # fmt: skip
    # Without the caching allocator each tensor is its own allocation, so that an overrun shows.
    steps = python(
        "small steps", 100, f"{emulated} tests.support.small_steps",
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )  # fmt: skip
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode",
        "1",
        "--kernel-name",
        "regex=^[a-z_]+_kernel$",
    ]
    sanitized = [
        steps._replace(name=tool, command=[*sanitizer, "--tool", tool, *steps.command])
        for tool in ("memcheck", "racecheck")
    ]
    return [steps] if tiny else sanitized
