"""The report's figures. They use no pyplot, so they need no display and leave no global state."""

import base64
import io
from html import escape
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from capmoe.frontiers.points import Point, diverged, label

if TYPE_CHECKING:
    from capmoe.frontiers.result import Frontier

WIDTH = 10.0  # inches
LEGEND_CHARACTERS = 120  # this many fit across a figure
PANELS_IN_ROW = 4
INK, WITHIN, DROPPED = "#1f2937", "#15803d", "#dc2626"
VARIANT_COLOURS = ("#2563eb", "#ea7317", "#9333ea", "#0d9488", "#be185d", "#6b7280")
VARIANT_MARKERS = "osD^v"
RATE_TICKS = (0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1)
# Figures must be both made and rendered in a `matplotlib.style.context` of these styles.
STYLES: list[str | dict[str, Any]] = ["default", "seaborn-v0_8-whitegrid", {"axes.titlesize": 10}]
# A $ in a name is a dollar sign, text stays text, and the same results give the same file.
STYLES += [{"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "capmoe"}]


def render(figure: Figure, file_format: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=file_format, dpi=130, metadata={"Date": None})
    return image.getvalue()


def image(figure: Figure, title: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(render(figure, 'svg')).decode()}"
    return f'<h3>{escape(title)}</h3><img alt="{escape(title)}" src="{source}">'


def frontier_plot(frontier: "Frontier") -> Figure:
    """The drop rate against cost, and the loss beside it if there is one."""
    quantities = {"drop_rate": "drop rate"}
    if any(point.seeds and point.loss_increase is not None for point in frontier.points):
        # Seeds differ by more than settings do, so each is compared with its own control.
        quantities["loss_increase"] = "held-out loss minus the control's"
    elif any(point.loss is not None for point in frontier.points):
        name = "perplexity" if frontier.perplexity else "loss"
        quantities[name] = f"held-out {name}"
    series: dict[str, list[Point]] = {}  # the points that each line joins
    for point in filterfalse(diverged, frontier.points):
        kind = "one factor" if point.layer_factors is None else label(point)
        series.setdefault(point.variant or kind, []).append(point)

    figure, row = panels(len(quantities), height=3.9)
    cost, rate = frontier.max_cost, frontier.max_drop_rate
    for axes, (quantity, title) in zip(row, quantities.items(), strict=True):
        axes.update_datalim([(1, 0), (cost, 0)], updatey=False)
        axes.set(xlabel="cost (buffer FLOPs over those at factor 1.0)", ylabel=title)
        for index, (name, points) in enumerate(series.items()):
            _against_cost(axes, points, quantity, index, name)
    rate_axis(row[0], max(row[0].dataLim.y1, 2 * rate))

    name = f"limits: ≤ {100 * rate:g}% at cost ≤ {cost:g}"
    row[0].add_artist(Rectangle((0, 0), cost, rate, fc=f"{WITHIN}22", ec=WITHIN, label=name))
    if (best := frontier.best) is not None:
        name = "cheapest within them"
        row[0].plot(best.cost, best.drop_rate, "o", ms=15, mfc="none", mec=WITHIN, label=name)
    return with_legend(figure)


def _against_cost(axes: Axes, points: list[Point], quantity: str, index: int, name: str) -> None:
    """A line through the points, with a dot for each seed."""
    points = [point for point in points if getattr(point, quantity) is not None]
    limited, style = [point for point in points if not point.is_dropless], line_style(index, name)
    colour, cost = style["color"], [point.cost for point in limited]
    seeds = [[getattr(seed, quantity) for seed in point.seeds] for point in limited]
    axes.plot(cost, seeds, ".", color=colour, alpha=0.55, markersize=5)
    axes.plot(cost, [getattr(point, quantity) for point in limited], **style)
    if quantity != "drop_rate":
        # Dropless costs E / k, far off the axis, so it is drawn as a horizontal line.
        for dropless in points[len(limited) :]:
            name, colour = ("control", INK) if dropless.seeds else (label(dropless), colour)
            axes.axhline(getattr(dropless, quantity), color=colour, linestyle=":", label=name)
        return
    if any(rerouted := [point.reroute_rate for point in limited]):
        axes.plot(cost, rerouted, "--", mfc="white", **line_style(index, f"{name}: reroute rate"))
    training = np.array([point.training_drop_rate for point in limited], dtype=float)
    if np.isfinite(training).any():
        axes.plot(cost, training, "x", color=colour, label="end of training")


def load_plot(point: Point) -> Figure:
    """A row of panels, for the layers of one trained model that drop the most."""
    layers = sorted(point.layers, key=lambda layer: -layer.dropped)[:PANELS_IN_ROW]
    figure, row = panels(len(layers), height=2.5)
    for axes, layer in zip(row, layers, strict=True):
        peaks = (layer.pools or layer).peak_load
        experts, loads = np.arange(len(peaks)), np.reshape(layer.load, (len(peaks), -1))
        # Results of 0.3.0 lack the pools' loads, and their pools hold consecutive experts.
        mean = np.array((layer.pools or layer).load or loads.sum(1)) / layer.calls
        capacity = loads.shape[1] * layer.capacity / layer.calls
        within = np.minimum(mean, capacity)
        axes.bar(experts, within, color="#93b4e8", label="mean load")
        axes.bar(experts, mean - within, bottom=within, color=DROPPED)
        axes.plot(experts, peaks, "_", color=INK, label="busiest batch")
        axes.axhline(capacity, color=DROPPED, linewidth=1.2, linestyle="--", label="capacity")
        title = f"{layer.name or 'layer'}: C = {layer.capacity / layer.calls:.6g}"
        axes.set(title=title, xlabel="pool" if layer.pools else "expert")
        axes.set_ylim(0, 1.08 * max(*peaks, capacity, 1))
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    row[0].set_ylabel("assignments a batch")
    return with_legend(figure)


def line_style(index: int, name: str) -> dict[str, Any]:
    return {
        "color": VARIANT_COLOURS[index % len(VARIANT_COLOURS)],
        "marker": VARIANT_MARKERS[index % len(VARIANT_MARKERS)],
        "label": f" {name}",  # a legend leaves out labels that start with an underscore
    }


def rate_axis(axes: Axes, highest: float) -> None:
    # A linear axis would squeeze the drop limit into its lowest pixels, and a log axis has no zero.
    axes.set_yscale(
        "function", functions=(lambda y: np.sign(y) * np.abs(y) ** 0.5, lambda y: y * np.abs(y))
    )
    top = 1.15 * max(0.01, highest)
    axes.set_yticks([tick for tick in RATE_TICKS if tick <= top])
    axes.yaxis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
    axes.set(ylim=(-top / 2000, top), ylabel="drop rate (square-root scale)")


def panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, PANELS_IN_ROW)
    rows = -(-count // columns)
    figure = Figure(figsize=(WIDTH, height * rows + 0.3), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def with_legend(figure: Figure) -> Figure:
    """Add one legend above the panels, with each of their labels once."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        entries |= dict(zip(names, handles, strict=True))
    fitting = max(LEGEND_CHARACTERS // (max(map(len, entries)) + 6), 1)  # 6 for the handle
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=min(fitting, 4))
    return figure
