"""The report's figures. They use no pyplot, so they need no display and leave no global state."""

import base64
import io
from contextlib import AbstractContextManager
from html import escape
from typing import TYPE_CHECKING, Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from capmoe.frontiers.points import Point, diverged, label, seeds_of

if TYPE_CHECKING:
    from capmoe.frontiers.result import Frontier

WIDTH = 10.0  # inches
LEGEND_CHARACTERS = 120  # this many fit across a figure
PANELS_IN_ROW = 4
INK, GATE, DROPPED = "#1f2937", "#15803d", "#dc2626"
VARIANT_COLOURS = ("#2563eb", "#ea7317", "#9333ea", "#0d9488", "#be185d", "#6b7280")
VARIANT_MARKERS = "osD^v"
RATE_TICKS = (0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1)
COST_LABEL = "cost (buffer FLOPs over those at factor 1.0)"
STYLE = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "capmoe",  # the same results give the same file
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}


def plot_style() -> AbstractContextManager[None]:
    """Figures must be both made and rendered inside this block."""
    return matplotlib.style.context(["default", STYLE])


def render(figure: Figure, file_format: str) -> bytes:
    image = io.BytesIO()
    metadata = {"Date": None} if file_format == "svg" else None
    figure.savefig(image, format=file_format, dpi=130, metadata=metadata)
    return image.getvalue()


def image(figure: Figure, title: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(render(figure, 'svg')).decode()}"
    return f'<h3>{escape(title)}</h3><img alt="{escape(title)}" src="{source}">'


def frontier_plot(frontier: "Frontier") -> Figure:
    """The drop rate against cost, and the loss beside it if there is one."""
    quantities = ["drop_rate"]
    if any(point.loss is not None for point in frontier.points):
        quantities.append("perplexity" if frontier.perplexity else "loss")
    series: dict[str, list[Point]] = {}  # the points that each line joins
    finite = [point for point in frontier.points if not diverged(point)]
    for point in finite:
        kind = "one factor" if point.layer_factors is None else label(point)
        series.setdefault(point.variant or kind, []).append(point)

    figure, row = panels(len(quantities), height=3.9)
    costs = [1.0, frontier.max_cost, *(point.cost for point in finite if not point.is_dropless)]
    margin = 0.05 * (max(costs) - min(costs)) + 0.01
    for axes, quantity in zip(row, quantities, strict=True):
        for index, (name, points) in enumerate(series.items()):
            _against_cost(axes, points, quantity, index, name)
        axes.set(xlabel=COST_LABEL, ylabel=f"held-out {quantity}")
        axes.set_xlim(min(costs) - margin, max(costs) + margin)
    rates = [max(seed.drop_rate, seed.reroute_rate) for p in finite for seed in seeds_of(p)]
    rate_axis(row[0], max([*rates, 2 * frontier.max_drop_rate]))

    size = frontier.max_cost, frontier.max_drop_rate
    name = f"gate: ≤ {100 * size[1]:g}% at cost ≤ {size[0]:g}"
    row[0].add_artist(Rectangle((0, 0), *size, fc=f"{GATE}22", ec=GATE, zorder=0.8, label=name))
    if (best := frontier.best) is not None:
        name = "cheapest that meets it"
        row[0].plot(best.cost, best.drop_rate, "o", ms=15, mfc="none", mec=GATE, mew=2, label=name)
    return with_legend(figure)


def _against_cost(axes: Axes, points: list[Point], quantity: str, index: int, name: str) -> None:
    """A line through the points, with a dot for each seed and a band from lowest to highest."""
    points = [point for point in points if getattr(point, quantity) is not None]
    limited, style = [point for point in points if not point.is_dropless], line_style(index, name)
    colour, cost = style["color"], [point.cost for point in limited]
    seeds = [[getattr(seed, quantity) for seed in seeds_of(point)] for point in limited]
    low, high = list(map(min, seeds)), list(map(max, seeds))
    axes.fill_between(cost, low, high, color=colour, alpha=0.13, linewidth=0)
    axes.plot(cost, seeds, ".", color=colour, alpha=0.55, markersize=5)
    axes.plot(cost, [getattr(point, quantity) for point in limited], **style)
    if quantity != "drop_rate":
        # Dropless costs E / k, far off the axis, so it is drawn as a horizontal line.
        for dropless in points[len(limited) :]:
            style = line_style(index, label(dropless)) | {"marker": "", "linestyle": ":"}
            axes.axhline(getattr(dropless, quantity), **style)
    elif any(rerouted := [point.reroute_rate for point in limited]):
        axes.plot(cost, rerouted, "--", mfc="white", **line_style(index, f"{name}: reroute rate"))


def load_plot(point: Point) -> Figure:
    """A panel for each layer of one trained model."""
    figure, grid = panels(len(point.layers), height=2.5)
    for axes, layer in zip(grid, point.layers, strict=True):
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
    for axes in grid[::PANELS_IN_ROW]:
        axes.set_ylabel("assignments a batch")
    return with_legend(figure)


def line_style(index: int, name: str) -> dict[str, Any]:
    return {
        "color": VARIANT_COLOURS[index % len(VARIANT_COLOURS)],
        "marker": VARIANT_MARKERS[index % len(VARIANT_MARKERS)],
        "label": f" {name}",  # a legend leaves out labels that start with an underscore
    }


def rate_axis(axes: Axes, highest: float) -> None:
    # A linear axis would squeeze the drop limit into its lowest pixels, and a log axis has no zero.
    axes.set_yscale("function", functions=(_signed_root, lambda y: y * np.abs(y)))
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


def _signed_root(values: ArrayLike) -> np.ndarray:
    return np.sign(values) * np.sqrt(np.abs(values))
