"""`make gpu-check`: run the checks that need a GPU within a time limit, the most valuable first.

This script imports only the standard library, so nothing that goes wrong on the GPU can stop it.
"""

import argparse
import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from scripts.gpu_stages import DEFAULT_STAGES, STAGES, Step, steps_of
from scripts.gpu_summary import OPTIONAL, summary, verdict_of_tests

ROOT = Path(__file__).parents[1]
ARCHIVE, VERDICTS = "gpu-check.tar.gz", "verdicts.json"
WEIGHT_SUFFIXES = (".pt", ".distcp")  # these files are too large for the archive
TRACEBACK_SECONDS = 4  # an aborted command has this long to print its traceback
ARCHIVE_SECONDS = 10  # this much of the time limit is kept for writing the archive


def run_command(command: list[str], seconds: float, log: Path, env: dict[str, str]) -> int | None:
    """Return the exit status, or None on a timeout. No process of the command is left running."""
    with log.open("a") as file:
        print("$", *command, file=file, flush=True)
        process = subprocess.Popen(
            command, stdout=file, stderr=file, cwd=ROOT, env=env, start_new_session=True
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        # Python prints its stacks when it is aborted, even while it waits for a hung kernel.
        os.killpg(process.pid, signal.SIGABRT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(TRACEBACK_SECONDS)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_stage(
    name: str, steps: list[Step], work: Path, deadline: float, env: dict[str, str]
) -> str:
    """Run a stage's steps and return its verdict. A step that fails does not stop the next."""
    log, problems = work / f"{name}.log", list[str]()
    for earlier in (log, work / f"{name}.jsonl"):
        earlier.unlink(missing_ok=True)
    for step in steps:
        seconds = min(step.seconds, deadline - time.monotonic())
        if seconds < 1:
            return "; ".join([*problems, f"FAILED: no time was left for {step.name}"])
        try:
            status = run_command(step.command, seconds, log, env | _tiles_env(work) | step.env)
        except OSError as error:
            problems.append(f"FAILED: cannot run {step.name}: {error}")
            continue
        if name == "tests":
            return verdict_of_tests(work / "tests.jsonl", status)
        if status != 0:
            how = f"ran past {seconds:.0f} s" if status is None else f"ended with status {status}"
            problems.append(f"FAILED: {step.name} {how}")
    return "; ".join(problems) or "passed"


def _tiles_env(work: Path) -> dict[str, str]:
    """Select the portable tiles if only they passed the check, and otherwise any tuned ones."""
    check = work / "check.log"
    portable = check.exists() and "set CAPMOE_TILES=portable" in check.read_text(errors="replace")
    return {"CAPMOE_TILES": "portable" if portable else str(work / "tiles.json")}


def _install_missing(wheels: Path, site: Path, env: dict[str, str]) -> None:
    def normalized(name: str) -> str:
        return re.sub(r"[-_.]+", "_", name).lower()

    present = {normalized(package.name or "") for package in metadata.distributions()}
    needed = [
        str(w) for w in wheels.glob("*.whl") if normalized(w.name.split("-")[0]) not in present
    ]
    if needed:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps"]
        if run_command([*pip, "--target", str(site), *needed], 30, site / "pip.log", env) != 0:
            print((site / "pip.log").read_text(errors="replace"))
    # The examples import capmoe, which need not be installed.
    paths = [str(site), str(ROOT), env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _missing_packages(site: Path) -> list[str]:
    paths = [str(site), *sys.path]
    return [name for name in OPTIONAL if PathFinder.find_spec(name, paths) is None]


def _save(work: Path, verdicts: dict[str, str], missing: list[str], out: Path) -> None:
    (work / VERDICTS).write_text(json.dumps(verdicts, indent=1))
    for folder in (work, out):
        (folder / "summary.md").write_text(summary(work, verdicts, missing))
    with tarfile.open(draft := out / f".{ARCHIVE}", "w:gz") as archive:
        archive.add(
            work, ".", filter=lambda file: None if file.name.endswith(WEIGHT_SUFFIXES) else file
        )
    draft.replace(out / ARCHIVE)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=DEFAULT_STAGES)
    parser.add_argument("--limit", type=float, default=540, help="seconds for everything")
    parser.add_argument("--earlier", type=Path, help="an archive to add to")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels")
    parser.add_argument("--tiny", action="store_true", help="do a dry run on an emulated GPU")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.limit - TRACEBACK_SECONDS - ARCHIVE_SECONDS
    if args.earlier and not (args.earlier.is_file() and tarfile.is_tarfile(args.earlier)):
        parser.error(f"FROM must be the archive of an earlier check, got {args.earlier}")
    args.out.mkdir(parents=True, exist_ok=True)
    env = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "COLUMNS": "100"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as site:
        work, verdicts = Path(folder), dict[str, str]()
        if args.earlier:
            with tarfile.open(args.earlier) as archive:
                archive.extractall(work, filter="data")
            verdicts = json.loads((work / VERDICTS).read_bytes())
        if (old := args.out / ARCHIVE).exists():
            old.rename(old.with_name(f"earlier-{old.stat().st_mtime_ns}.tar.gz"))
        _install_missing(args.wheels, Path(site), env)
        missing = _missing_packages(Path(site))
        try:
            for name in args.stages:
                verdicts[name], started = "FAILED: it was interrupted", time.monotonic()
                _save(work, verdicts, missing, args.out)
                verdict = run_stage(name, steps_of(name, work, args.tiny), work, deadline, env)
                verdicts[name] = f"{verdict} ({time.monotonic() - started:.0f} s)"
                print(f"{name}: {verdicts[name]}", flush=True)
        finally:
            _save(work, verdicts, missing, args.out)
    print(f"\n{(args.out / 'summary.md').read_text()}\nEverything is in {args.out / ARCHIVE}")
    return int(not all(verdicts[name].startswith("passed") for name in args.stages))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an aborted command would dump gigabytes
    sys.exit(main())
