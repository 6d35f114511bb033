"""The report's figures. They use no pyplot, so they need no display and leave no global state."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from capmoe.sweep.gate import Frontier, diverged
from capmoe.sweep.points import Point, Setting, label
from capmoe.sweep.store import TokenMap

WIDTH = 10.0  # inches
PANELS_IN_ROW = 4
INK, GATE, DROPPED = "#1f2937", "#15803d", "#dc2626"
VARIANT_COLOURS = ("#2563eb", "#ea7317", "#9333ea", "#0d9488", "#be185d", "#6b7280")
VARIANT_MARKERS = "osD^v"
# No red among them: it marks dropped tokens.
EXPERT_COLOURS = ("#47a", "#6ce", "#283", "#cb4", "#a7c", "#999", "#328", "#8ca")
RATE_TICKS = (0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1)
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
    """Figures must be both made and rendered inside it."""
    with matplotlib.style.context(["default", STYLE]):
        yield


def render(figure: Figure, file_format: str) -> bytes:
    image = io.BytesIO()
    metadata = {"Date": None} if file_format == "svg" else None
    figure.savefig(image, format=file_format, dpi=130, metadata=metadata)
    return image.getvalue()


def frontier_plot(frontier: Frontier, by_variant: Mapping[str, list[Setting]]) -> Figure:
    figure, axes, legend = _against_cost(by_variant, "drop_rate", frontier.max_cost)
    # A linear axis would squeeze the gate into its lowest pixels, and a log axis has no zero.
    axes.set_yscale("function", functions=(_signed_root, lambda y: y * np.abs(y)))
    rates = [s.drop_rate for row in by_variant.values() for p in row for s in p.seeds]
    top = 1.15 * np.nanmax([*rates, 2 * frontier.max_drop_rate, 0.01])
    axes.set_yticks([tick for tick in RATE_TICKS if tick <= top])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:g}%"))
    axes.set(ylim=(-top / 2000, top), ylabel="assignments dropped (square-root scale)")

    size = frontier.max_cost, frontier.max_drop_rate
    gate = Rectangle((0, 0), *size, facecolor=f"{GATE}22", edgecolor=GATE, zorder=0.8)
    axes.add_artist(gate)
    legend.append((gate, f"gate: ≤ {100 * size[1]:g}% at cost ≤ {size[0]:g}"))
    if (best := frontier.best) is not None:
        (ring,) = axes.plot(best.cost, best.drop_rate, "o", ms=15, mfc="none", mec=GATE, mew=2)
        legend.append((ring, "cheapest that meets it"))
    _add_legend(figure, legend)
    return figure


def loss_plot(frontier: Frontier, by_variant: Mapping[str, list[Setting]]) -> Figure:
    figure, axes, legend = _against_cost(by_variant, "loss", frontier.max_cost)
    axes.set_ylabel("held-out loss")
    limit = axes.axvline(frontier.max_cost, color=GATE, linewidth=1, linestyle="--")
    _add_legend(figure, [*legend, (limit, "the gate's cost limit")])
    return figure


def load_plot(point: Point) -> Figure:
    """A panel for each layer of one trained model."""
    figure, panels = _panels(len(point.layers), height=2.5)
    for axes, layer in zip(panels, point.layers, strict=True):
        experts = np.arange(len(layer.load))
        mean, capacity = np.array(layer.load) / layer.calls, layer.capacity / layer.calls
        within = np.minimum(mean, capacity)
        axes.bar(experts, within, color="#93b4e8")
        axes.bar(experts, mean - within, bottom=within, color=DROPPED)
        (peak,) = axes.plot(experts, layer.peak_load, "_", color=INK)
        line = axes.axhline(capacity, color=DROPPED, linewidth=1.2, linestyle="--")
        axes.set(title=f"{layer.name or 'layer'}: C = {capacity:.6g}", xlabel="expert")
        axes.set_ylim(0, 1.08 * max(*layer.peak_load, capacity, 1))
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    for axes in panels[::PANELS_IN_ROW]:
        axes.set_ylabel("assignments a batch")
    mean_load = Rectangle((0, 0), 1, 1, color="#93b4e8")
    _add_legend(figure, [(mean_load, "mean load"), (peak, "busiest batch"), (line, "capacity")])
    return figure


def map_plot(maps: Sequence[tuple[Setting, TokenMap]]) -> Figure:
    figure, panels = _panels(len(maps), height=2.6)
    for axes, (setting, tokens) in zip(panels, maps, strict=True):
        x, y, dropped = np.array(tokens.x), np.array(tokens.y), np.array(tokens.dropped)
        colours = np.take(EXPERT_COLOURS, tokens.expert, mode="wrap")
        axes.scatter(x[~dropped], y[~dropped], c=colours[~dropped], s=11, linewidths=0)
        axes.scatter(x[dropped], y[dropped], c=DROPPED, s=16, marker="x", linewidths=0.9)
        title = f"{label(setting)}\n{dropped.sum()} of {len(dropped)} dropped"
        axes.set(title=title, xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#e5e7eb")
    return figure


def _against_cost(
    by_variant: Mapping[str, list[Setting]], quantity: str, max_cost: float
) -> tuple[Figure, Axes, list[tuple[Any, str]]]:
    """A line for each variant, with a dot for each seed and a band from lowest to highest."""
    figure = Figure(figsize=(WIDTH, 4.2), layout="constrained")
    axes = figure.add_subplot()
    legend: list[tuple[Any, str]] = []
    costs = [max_cost, 1.0]
    for index, (variant, settings) in enumerate(by_variant.items()):
        colour = VARIANT_COLOURS[index % len(VARIANT_COLOURS)]
        marker = VARIANT_MARKERS[index % len(VARIANT_MARKERS)]
        sound = [s for s in settings if not diverged(s) and getattr(s, quantity) is not None]
        limited = [s for s in sound if s.capacity_factor is not None]
        cost = [s.cost for s in limited]
        seeds = [[getattr(seed, quantity) for seed in s.seeds] for s in limited]
        low, high = list(map(min, seeds)), list(map(max, seeds))
        axes.fill_between(cost, low, high, color=colour, alpha=0.13, linewidth=0)
        axes.plot(cost, seeds, ".", color=colour, alpha=0.55, markersize=5)
        values = [getattr(s, quantity) for s in limited]
        (line,) = axes.plot(cost, values, marker=marker, color=colour, markersize=6)
        legend.append((line, variant))
        costs += cost
        # Dropless costs E / k, far off the axis, so it is a level to compare with.
        for dropless in sound[len(limited) :] if quantity == "loss" else ():
            level = axes.axhline(getattr(dropless, quantity), color=colour, linestyle=":")
            legend.append((level, label(dropless)))
    margin = 0.05 * (max(costs) - min(costs)) + 0.01
    axes.set_xlim(min(costs) - margin, max(costs) + margin)
    axes.set_xlabel("cost (buffer FLOPs over those at factor 1.0)")
    axes.grid()
    legend.append((Line2D([], [], color=INK, alpha=0.55, marker=".", linestyle=""), "one seed"))
    return figure, axes, legend


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, PANELS_IN_ROW)
    rows = -(-count // columns)
    figure = Figure(figsize=(WIDTH, height * rows + 0.3), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _add_legend(figure: Figure, entries: list[tuple[Any, str]]) -> None:
    handles, names = zip(*entries, strict=True)
    figure.legend(handles, names, loc="outside upper center", ncols=min(len(entries), 5))


def _signed_root(values: Any) -> Any:
    return np.sign(values) * np.sqrt(np.abs(values))
