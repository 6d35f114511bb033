"""The report's figures. They use no pyplot, so they need no display and leave no global state."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from typing import TYPE_CHECKING, Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator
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
LOSS_TITLES = {
    "loss": "as trained",
    "position_order_loss": "in position order",
    "dropless_loss": "dropless",
}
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
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}


@contextmanager
def plot_style() -> Iterator[None]:
    """Figures must be both made and rendered inside this block."""
    with matplotlib.style.context(["default", STYLE]):
        yield


def render(figure: Figure, file_format: str) -> bytes:
    image = io.BytesIO()
    metadata = {"Date": None} if file_format == "svg" else None
    figure.savefig(image, format=file_format, dpi=130, metadata=metadata)
    return image.getvalue()


def image(figure: Figure, description: str) -> str:
    data = base64.b64encode(render(figure, "svg")).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'


def load_image(point: Point, title: str) -> str:
    return f"<h3>{escape(title)}</h3>{image(load_plot(point), f'Load: {title}')}"


def series(frontier: "Frontier") -> dict[str, list[Point]]:
    """The points that each line of a plot joins, by the line's name."""
    lines: dict[str, list[Point]] = {}
    for point in frontier.points:
        kind = "one factor" if point.layer_factors is None else label(point)
        lines.setdefault(point.variant or kind, []).append(point)
    return lines


def frontier_plot(frontier: "Frontier", by_variant: Mapping[str, list[Point]]) -> Figure:
    """The drop rate against cost, and the loss beside it if there is one."""
    has_loss = any(point.loss is not None for point in frontier.points)
    figure, (axes, *beside) = panels(1 + has_loss, height=3.9)
    legend = _against_cost(axes, by_variant, "drop_rate", frontier.max_cost)
    for index, (variant, settings) in enumerate(by_variant.items()):
        limited = [s for s in settings if not s.is_dropless and not diverged(s)]
        if any(s.reroute_rate for s in limited):
            costs, rerouted = [s.cost for s in limited], [s.reroute_rate for s in limited]
            (line,) = axes.plot(costs, rerouted, "--", mfc="white", **variant_style(index))
            legend.append((line, f"{variant}: reroute rate"))
    seeds = [s for row in by_variant.values() for setting in row for s in seeds_of(setting)]
    rates = [rate for seed in seeds for rate in (seed.drop_rate, seed.reroute_rate)]
    rate_axis(axes, [*rates, 2 * frontier.max_drop_rate])
    axes.set_xlabel(COST_LABEL)

    size = frontier.max_cost, frontier.max_drop_rate
    box = Rectangle((0, 0), *size, facecolor=f"{GATE}22", edgecolor=GATE, zorder=0.8)
    axes.add_artist(box)
    legend.append((box, f"gate: ≤ {100 * size[1]:g}% at cost ≤ {size[0]:g}"))
    if (best := frontier.best) is not None:
        (ring,) = axes.plot(best.cost, best.drop_rate, "o", ms=15, mfc="none", mec=GATE, mew=2)
        legend.append((ring, "cheapest that meets it"))
    for axes in beside:
        quantity = "perplexity" if frontier.perplexity else "loss"
        names = {name for _, name in legend}
        entries = _against_cost(axes, by_variant, quantity, frontier.max_cost)
        legend += [(handle, name) for handle, name in entries if name not in names]
        axes.set(xlabel=COST_LABEL, ylabel=f"held-out {quantity}")
    add_legend(figure, legend)
    return figure


def loss_plot(frontier: "Frontier", by_variant: Mapping[str, list[Point]]) -> Figure:
    figure, row = panels(len(LOSS_TITLES), height=3.6, share_y=True)
    for axes, (quantity, title) in zip(row, LOSS_TITLES.items(), strict=True):
        legend = _against_cost(axes, by_variant, quantity, frontier.max_cost)
        limit = axes.axvline(frontier.max_cost, color=GATE, linewidth=1, linestyle="--")
        axes.set_title(title)
    row[0].set_ylabel("held-out loss")
    row[len(row) // 2].set_xlabel(COST_LABEL)
    add_legend(figure, [*legend, (limit, "the cost limit")])
    return figure


def load_plot(point: Point) -> Figure:
    """A panel for each layer of one trained model."""
    figure, grid = panels(len(point.layers), height=2.5)
    for axes, layer in zip(grid, point.layers, strict=True):
        peaks = (layer.pools or layer).peak_load
        experts, loads = np.arange(len(peaks)), np.reshape(layer.load, (len(peaks), -1))
        mean, capacity = loads.sum(1) / layer.calls, loads.shape[1] * layer.capacity / layer.calls
        within = np.minimum(mean, capacity)
        axes.bar(experts, within, color="#93b4e8")
        axes.bar(experts, mean - within, bottom=within, color=DROPPED)
        (peak,) = axes.plot(experts, peaks, "_", color=INK)
        line = axes.axhline(capacity, color=DROPPED, linewidth=1.2, linestyle="--")
        title = f"{layer.name or 'layer'}: C = {layer.capacity / layer.calls:.6g}"
        axes.set(title=title, xlabel="pool" if layer.pools else "expert")
        axes.set_ylim(0, 1.08 * max(*peaks, capacity, 1))
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    for axes in grid[::PANELS_IN_ROW]:
        axes.set_ylabel("assignments a batch")
    mean_load = Rectangle((0, 0), 1, 1, color="#93b4e8")
    add_legend(figure, [(mean_load, "mean load"), (peak, "busiest batch"), (line, "capacity")])
    return figure


def _against_cost(
    axes: Axes, by_variant: Mapping[str, list[Point]], quantity: str, max_cost: float
) -> list[tuple[Artist, str]]:
    """A line for each variant, with a dot for each seed and a band from lowest to highest."""
    legend: list[tuple[Artist, str]] = []
    costs = [max_cost, 1.0]
    for index, (variant, settings) in enumerate(by_variant.items()):
        style = variant_style(index)
        colour = style["color"]
        finite = [s for s in settings if not diverged(s) and getattr(s, quantity) is not None]
        limited = [s for s in finite if not s.is_dropless]
        cost = [s.cost for s in limited]
        seeds = [[getattr(seed, quantity) for seed in seeds_of(s)] for s in limited]
        low, high = list(map(min, seeds)), list(map(max, seeds))
        axes.fill_between(cost, low, high, color=colour, alpha=0.13, linewidth=0)
        axes.plot(cost, seeds, ".", color=colour, alpha=0.55, markersize=5)
        values = [getattr(s, quantity) for s in limited]
        (line,) = axes.plot(cost, values, markersize=6, **style)
        legend.append((line, variant))
        costs += cost
        # Dropless costs E / k, far off the axis, so it is drawn as a horizontal line.
        for dropless in finite[len(limited) :] if quantity != "drop_rate" else ():
            level = axes.axhline(getattr(dropless, quantity), color=colour, linestyle=":")
            legend.append((level, label(dropless)))
    margin = 0.05 * (max(costs) - min(costs)) + 0.01
    axes.set_xlim(min(costs) - margin, max(costs) + margin)
    axes.grid()
    dot = Line2D([], [], color=INK, alpha=0.55, marker=".", linestyle="")
    if any(points[0].seeds for points in by_variant.values()):
        legend.append((dot, "one seed"))
    return legend


def variant_style(index: int) -> dict[str, Any]:
    return {
        "color": VARIANT_COLOURS[index % len(VARIANT_COLOURS)],
        "marker": VARIANT_MARKERS[index % len(VARIANT_MARKERS)],
    }


def rate_axis(axes: Axes, rates: Sequence[float]) -> None:
    # A linear axis would squeeze the drop limit into its lowest pixels, and a log axis has no zero.
    axes.set_yscale("function", functions=(_signed_root, lambda y: y * np.abs(y)))
    top = 1.15 * np.nanmax([*rates, 0.01])
    axes.set_yticks([tick for tick in RATE_TICKS if tick <= top])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:g}%"))
    axes.set(ylim=(-top / 2000, top), ylabel="drop rate (square-root scale)")


def panels(count: int, height: float, share_y: bool = False) -> tuple[Figure, list[Axes]]:
    columns = min(count, PANELS_IN_ROW)
    rows = -(-count // columns)
    figure = Figure(figsize=(WIDTH, height * rows + 0.3), layout="constrained")
    first = figure.add_subplot(rows, columns, 1)
    shared = first if share_y else None
    rest = [figure.add_subplot(rows, columns, i + 1, sharey=shared) for i in range(1, count)]
    return figure, [first, *rest]


def add_legend(figure: Figure, entries: Sequence[tuple[object, str]]) -> None:
    """Each entry is something that was drawn, and its name."""
    handles, names = zip(*entries, strict=True)
    fitting = max(LEGEND_CHARACTERS // (max(map(len, names)) + 6), 1)  # 6 for the handle
    columns = len(entries) if len(entries) <= 5 and sum(map(len, names)) < 80 else min(fitting, 4)
    figure.legend(handles, names, loc="outside upper center", ncols=columns)


def _signed_root(values: ArrayLike) -> np.ndarray:
    return np.sign(values) * np.sqrt(np.abs(values))
