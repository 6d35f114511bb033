import base64
import csv
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch

from capmoe import Frontier
from capmoe.frontiers.points import Point, PositionCounts
from capmoe.frontiers.report import write_report
from capmoe.sweep.report import position_rates, sections
from tests.sweep.line_task import finished, line_task, sequence_task

MARKUP = '<script src="x">&amp;'
VARIANTS = ("=1+1", MARKUP, r"_$\nocommand$, ü")


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text, self.figures = set(), [], "", []
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "img":
            svg = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.figures.append("".join(ElementTree.fromstring(svg).itertext()))

    def handle_data(self, data):
        self.text += data


def report(task, folder):
    sweep = finished(task, folder)
    frontier = Frontier(points=sweep.settings())
    write_report(frontier, folder, task.name, sections(sweep, frontier))
    with (folder / "frontier.csv").open(encoding="utf-8", newline="") as file:
        return sweep, list(csv.DictReader(file)), Page(folder)


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    task = line_task(
        name=MARKUP,
        variants=VARIANTS,
        factors=(1, None),
        settings={MARKUP: [MARKUP]},
        token_map=lambda model, x: (x[:, :2], model[0](x, return_routing=True)[1]),
    )
    return report(task, tmp_path_factory.mktemp("report"))


def test_the_csv_has_a_row_for_each_setting_at_full_precision(markup_report):
    sweep, rows, _ = markup_report
    assert [(row["capacity_factor"], row["capacity"]) for row in rows[:2]] == [
        ("1.0", "8"),
        ("dropless", "32"),
    ]
    for row, setting in zip(rows, sweep.settings(), strict=True):
        for name in ("cost", "drop_rate", "token_drop_rate", "loss", "loss_std", "executed_cost"):
            assert float(row[name]) == getattr(setting, name)


def test_rerouting_three_losses_and_positions_are_reported(tmp_path):
    sweep, rows, page = report(sequence_task(), tmp_path)
    terminal = str(Frontier(points=sweep.settings())).splitlines()
    for row, line, setting in zip(rows, terminal[1:], sweep.settings(), strict=False):
        assert float(row["reroute_rate"]) == setting.reroute_rate
        assert (setting.reroute_rate > 0) == (setting.variant == "rerouted")
        rerouted = f"{setting.reroute_rate:.2%}" if setting.reroute_rate else ""
        assert f"{setting.drop_rate:.2%}{rerouted}{setting.worst_drop_rate:.2%}" in page.text
        for name in ("loss", "position_order_loss", "dropless_loss"):
            mean = sum(getattr(seed, name) for seed in setting.seeds) / 2
            assert float(row[name]) == mean
            assert f"{mean:.4f}" in page.text
            assert f"{mean:.4f}" in line or name != "loss"
    assert len(terminal[0]) <= 100
    drops, *_, positions = page.figures
    assert "rerouted: reroute rate" in drops and "plain: reroute rate" not in drops
    assert "position in the sequence" in positions and "rerouted, factor 1.0" in positions


def test_the_page_leads_with_a_short_table_and_defines_every_column(markup_report):
    html = (markup_report[0].folder / "report.html").read_text("utf-8")
    assert html.index('class="verdict') < html.index("<table>") < html.index("<img")
    leading, more = (re.findall("<th>(.*?)</th>", part) for part in html.split("<table>")[1:3])
    assert leading == ["variant", "factor", "cost", "drop", "worst drop", "loss", "loss rise"]
    assert "in order" in more and "<td>control</td>" in html
    assert {*leading, *more} <= set(re.findall("<dt>(.*?)</dt>", html))


@pytest.mark.filterwarnings("error")
def test_variants_that_have_only_counts_are_reported_side_by_side(markup_report, tmp_path):
    (counts,) = markup_report[0].settings()[0].seeds[0].layers
    counts = replace(counts, dropped_tokens=None, dropped_weight=None)

    def point(variant, step):
        layers = tuple(replace(counts, name=f"L{n}", dropped=n * step) for n in range(6))
        unknown = {"loss": None, "seconds_per_batch": None}
        return Point(variant=variant, capacity_factor=1.0, layers=layers, batches=3, **unknown)

    assert (counts + counts).dropped_tokens is None
    frontier = Frontier(points=(point("experts", 2), point("pools", 0)))
    lines = [line.split() for line in str(frontier).splitlines()]
    assert lines[0] == ["variant", "factor", "cost", "drop", "limits"]
    assert len(lines) == 5
    assert frontier.verdict.endswith("is pools, factor 1.0, which drops 0.00% at cost 1.")
    frontier.write(tmp_path)
    page = Page(tmp_path)
    assert "L36.25%0.00%" in page.text
    assert "token drop" not in page.text and "None" not in page.text
    assert re.findall(r"L(\d):", page.figures[1]) == list("5432")


def test_positions_are_pooled_over_seeds_and_bins_as_ratios_of_sums(markup_report):
    seed = markup_report[0].settings()[0].seeds[0]

    def counts(assignments, dropped):
        counts = PositionCounts(assignments=assignments, dropped=dropped, position_order_dropped=())
        return replace(seed, by_position=counts)

    # 128 positions make bins of two, and only padding reaches beyond the third.
    long = counts((3, 1, 4) + (0,) * 125, (0, 1, 1) + (0,) * 125)
    positions, rates = position_rates(Point.pool("a", [long, counts((4,), (3,))]), "dropped")
    assert (positions.tolist(), rates.tolist()) == ([1 / 8, 2], [4 / 8, 1 / 4])


def test_markup_and_formulas_in_names_are_escaped(markup_report):
    _, rows, page = markup_report
    assert [row["variant"] for row in rows[::2]] == ["'=1+1", *VARIANTS[1:]]
    assert "script" not in page.tags
    for variant in VARIANTS:
        assert variant in page.text
        assert variant in page.figures[0]


def test_the_page_embeds_every_figure(markup_report):
    sweep, _, page = markup_report
    assert all(link.startswith("data:") for link in page.links)
    drops, *rest = page.figures
    assert "limits: ≤ 2% at cost ≤ 1.2" in drops
    assert "held-out loss minus the control's" in drops
    assert ["C = 8" in figure for figure in rest] == [True] * 3 + [False] * 3
    dropped = sum(sweep.results.records[sweep.grid[0]].token_map.dropped)
    assert dropped > 0 and f"{dropped} of 32 dropped" in rest[3]


@pytest.mark.filterwarnings("error")
def test_a_task_with_no_loss_one_seed_and_no_limit(tmp_path):
    _, (row,), page = report(line_task(forward=None, seeds=1, factors=[None]), tmp_path)
    assert row["loss"] == row["loss_std"] == ""
    assert "held-out loss" not in page.figures[0]


@pytest.mark.filterwarnings("error")
def test_a_sweep_in_which_every_run_diverged(tmp_path):
    _, rows, page = report(line_task(held_out=[torch.full((8, 4), torch.nan)]), tmp_path)
    assert {row["meets_gate"] for row in rows} == {"False"}
    assert "not finite" in page.text
