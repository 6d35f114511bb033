"""A frontier as files: CSV tables, a plot, and one HTML page."""

from pathlib import Path

FILES = ("frontier.csv", "layers.csv", "frontier.png", "report.html")
RESULTS_FILE = "results.json"  # which only a sweep writes


def check_not_a_sweeps(folder: Path) -> None:
    if (folder / RESULTS_FILE).exists() and (folder / FILES[0]).exists():
        raise ValueError(
            f"{folder} holds a sweep's report, which this would replace: choose another"
        )
