"""What `frontier` and a sweep give."""

import os
from dataclasses import dataclass
from pathlib import Path

from capmoe.frontiers.gate import Findings
from capmoe.frontiers.report import check_not_a_sweeps
from capmoe.frontiers.table import layer_text_table, text_table


@dataclass(frozen=True, kw_only=True, repr=False)
class Frontier(Findings):
    """Measured points and the gate. Printing it gives a table and the verdict."""

    def write(self, folder: str | os.PathLike[str], title: str = "Capacity frontier") -> list[Path]:
        """Write frontier.csv, layers.csv, frontier.png and report.html, and return their paths."""
        from capmoe.frontiers.report.page import write_report  # matplotlib is slow to load

        check_not_a_sweeps(Path(folder))
        return write_report(self, Path(folder), title)

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [text_table(self), layer_text_table(self), self.verdict]))
