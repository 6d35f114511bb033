"""Runs docs/tutorial.md as its reader would, and compares what it states with what comes out."""

import contextlib
import io
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from capmoe.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text("utf-8")
PERCENTAGE = r"([\d.]+)%"

pytestmark = pytest.mark.xdist_group("tutorial")


class Followed(NamedTuple):
    names: dict
    outputs: list[tuple[str, str]]  # what a `text` block states, and what the code before printed


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder, names, outputs, printed = tmp_path_factory.mktemp("tutorial"), {}, [], io.StringIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
            if language == "text":
                outputs.append((block, printed.getvalue()))
            elif file := re.match(r"# (\w+\.py)\n", block):
                (folder / file[1]).write_text(block)
                patch.syspath_prepend(folder)
            else:
                with contextlib.redirect_stdout(printed := io.StringIO()):
                    if language == "sh":
                        assert main(shlex.split(block.removeprefix("capmoe "))) == 0
                    else:
                        exec(block, names)
    sys.modules.pop("sine")
    return Followed(names, outputs)


def assert_same_but_for_rounding(stated, printed):
    """Training magnifies a CPU's rounding, so percentages need only be near."""
    assert re.sub(PERCENTAGE, "", stated).split() == re.sub(PERCENTAGE, "", printed).split()
    rates = [list(map(float, re.findall(PERCENTAGE, text))) for text in (stated, printed)]
    assert rates[1] == pytest.approx(rates[0], rel=0.5, abs=1.5)


def test_the_outputs_before_training_are_exact(followed):
    *exact, _, _ = followed.outputs
    assert len(exact) == 3
    for stated, printed in exact:
        assert printed == stated


def test_the_table_is_how_the_six_tokens_are_routed(followed):
    def place(routing, token):
        expert, slot = routing.experts[token].item(), routing.slots[token].item()
        return "dropped" if slot < 0 else f"expert {expert}, slot {slot}"

    routings = [followed.names[name] for name in ("by_score", "by_position", "rerouted")]
    rows = []
    for token in range(6):
        wish, score = routings[0].experts[token].item(), routings[0].scores[token].item()
        places = " | ".join(place(routing, token) for routing in routings)
        rows.append(f"| {token} | expert {wish} | {score:.1f} | {places} |")
    assert re.findall(r"^\| \d \|.*", PAGE, re.MULTILINE) == rows


def test_training_drops_what_is_stated(followed):
    assert_same_but_for_rounding(*followed.outputs[-2])


def test_the_sweep_gives_the_stated_verdict(followed):
    def verdict(text):
        found = re.search(r"The cheapest setting.*? at cost [\d.]+\.", " ".join(text.split()))
        assert found, text
        return found[0]

    assert_same_but_for_rounding(*map(verdict, followed.outputs[-1]))
