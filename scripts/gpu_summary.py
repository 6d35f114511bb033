"""A one-page summary of `make gpu-check`, to paste into an issue."""

import json
from collections.abc import Iterator
from pathlib import Path

MAX_LOG_LINES = 24
# This maps each optional package to what is left out without it.
OPTIONAL = {
    "liger_kernel": "Liger was not timed",
    "gguf": "the tests of stored experts did not run",
}


def _outcomes(path: Path) -> list[dict[str, str]]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def verdict_of_tests(path: Path, status: int | None) -> str:
    """The tests are meant to run until the time is up, so a timeout alone is not a failure."""
    outcomes = _outcomes(path)
    passed, failed, uncollected = (
        [test for test in outcomes if test["outcome"] == kind]
        for kind in ("passed", "failed", "not collected")
    )
    uncollected = [test for test in uncollected if "could not import 'gguf'" not in test["detail"]]
    counts = f"{len(passed)} passed and {len(failed)} failed"
    counts += " before the time was up" if status is None else ""
    if uncollected:
        return (
            f"FAILED: {uncollected[0]['test']} ran no test ({uncollected[0]['detail']}); {counts}"
        )
    return f"FAILED: {counts}" if failed or status or not passed else f"passed: {counts}"


def _code_block(lines: list[str]) -> list[str]:
    return ["```", *(line[:140] for line in lines), "```", ""] if lines else []


def _lines(log: Path) -> list[str]:
    text = log.read_text(errors="replace") if log.exists() else ""
    return [line for line in text.splitlines() if line.strip() and not line.startswith("$ ")]


def _benchmark(path: Path) -> Iterator[str]:
    stored = json.loads(path.read_bytes())
    yield f"{path.stem}, on {stored['environment'].get('gpu', 'a CPU')}; Liger is not tuned"
    for case in stored["cases"]:
        if case["pass"] == "forward" or case["factor"] is not None:
            continue
        ours, results = case["results"]["capmoe"], case["results"].items()
        others = [f"{other} {row['ratio']:.2f}x" for other, row in results if other != "capmoe"]
        others += [f"{other} not timed" for other in case["not_timed"]]
        speed = f"{ours['median_ms']:.2f} ms, {ours['tflops']:.3g} TFLOP/s"
        yield f"  {case['what']}: {speed}; time over capmoe's: {', '.join(others)}"
        for (kernel, ms), floor in zip(
            case.get("kernels", ()), case.get("floors", ()), strict=True
        ):
            if floor:
                yield f"    {kernel:20} {ms:7.3f} ms, floor {floor:7.3f}"


def summary(work: Path, verdicts: dict[str, str], missing: list[str]) -> str:
    lines = ["# make gpu-check", "", "| stage | verdict |", "|---|---|"]
    lines += [*(f"| {stage} | {verdict} |" for stage, verdict in verdicts.items()), ""]
    lines += [f"**{name} is not installed**, so {OPTIONAL[name]}.\n" for name in missing]
    check = _lines(work / "check.log")
    lines += _code_block(
        check if len(check) <= MAX_LOG_LINES else check[:3] + check[3 - MAX_LOG_LINES :]
    )
    for path in sorted(work.glob("bench-*.json")):
        lines += _code_block(list(_benchmark(path)))
    lines += _code_block([line for line in _lines(work / "sweep.log") if " apart" in line])
    lines += _code_block(
        [line for line in _lines(work / "pretrain.log") if line.startswith("step ")]
    )
    failed = [test for test in _outcomes(work / "tests.jsonl") if test["outcome"] == "failed"]
    lines += _code_block([f"FAILED {test['test']}" for test in failed[:8]])
    for stage, verdict in verdicts.items():
        if stage not in ("check", "tests") and not verdict.startswith("passed"):
            lines += _code_block([f"The end of {stage}.log:", *_lines(work / f"{stage}.log")[-6:]])
    return "\n".join(lines)
