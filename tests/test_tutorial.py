"""Runs the code in docs/tutorial.md, and compares what it prints with what the page states."""

import contextlib
import io
import re
import shlex
import sys
from pathlib import Path

import pytest

from capmoe.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text("utf-8")
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)
PERCENTAGE = r"([\d.]+)%"


@pytest.fixture
def saved_files(tmp_path, monkeypatch):
    """Saves each block that starts with a file's name, in a new working directory."""
    files = {match[1]: code for _, code in BLOCKS if (match := re.match(r"# (\w+)\.py\n", code))}
    for module, code in files.items():
        (tmp_path / f"{module}.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for module in files:
        sys.modules.pop(module, None)


def run_blocks(language, run):
    """Run the blocks in one language. Yields the stated and actual output of those that state one.

    A block's stated output is the `text` block that comes next on the page.
    """
    for (kind, code), (next_kind, stated) in zip(BLOCKS, [*BLOCKS[1:], (None, "")], strict=True):
        if kind == language:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                run(code)
            if next_kind == "text":
                yield stated, printed.getvalue()


def assert_same_output(stated, printed):
    """Training magnifies a CPU's rounding errors, so percentages need only be near."""
    assert re.sub(PERCENTAGE, "", stated) == re.sub(PERCENTAGE, "", printed)
    rates = [list(map(float, re.findall(PERCENTAGE, text))) for text in (stated, printed)]
    assert rates[1] == pytest.approx(rates[0], rel=0.5, abs=1.5)


def routing_table(routings):
    """The rows of the page's table: each token's choice, its score, and each routing's result."""

    def result(routing, token):
        expert, slot = routing.experts[token].item(), routing.slots[token].item()
        return "dropped" if slot < 0 else f"expert {expert}, slot {slot}"

    for token in range(len(routings[0].experts)):
        expert, score = routings[0].experts[token].item(), routings[0].scores[token].item()
        results = " | ".join(result(routing, token) for routing in routings)
        yield f"| {token} | expert {expert} | {score:.1f} | {results} |"


@pytest.mark.usefixtures("saved_files")
def test_the_python_blocks_give_the_stated_output_and_routing_table():
    variables = {}
    outputs = list(run_blocks("python", lambda code: exec(code, variables)))
    assert outputs
    for stated, printed in outputs:
        assert_same_output(stated, printed)
    routings = [variables[name] for name in ("by_score", "by_position", "rerouted")]
    assert re.findall(r"^\| \d \|.*", PAGE, re.MULTILINE) == list(routing_table(routings))


@pytest.mark.exhaustive
@pytest.mark.usefixtures("saved_files")
def test_the_sweep_command_gives_the_stated_verdict():
    def run(command):
        assert main(shlex.split(command.removeprefix("capmoe "))) == 0

    def verdict(text):
        match = re.search(r"The cheapest setting.*? at cost [\d.]+\.", " ".join(text.split()))
        assert match, text
        return match[0]

    (output,) = run_blocks("sh", run)
    assert_same_output(*map(verdict, output))
