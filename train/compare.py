"""`python -m train.compare`: whether a sweep has the losses that the torch backend gives."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from capmoe.cli.parser import Parser
from capmoe.sweep import store
from capmoe.sweep.store import Results

EXIT_LOSSES_DIFFER = 1
# This suits the tiny preset. docs/sweep.md says how far rounding alone moves the losses.
TOLERANCE = 2e-3


def _check_comparable(ours: Results, reference: Results) -> None:
    for name, results, wanted in (("DIR", ours, "triton"), ("TORCH_DIR", reference, "torch")):
        if (backend := results.settings.get("backend", "auto")) != wanted:
            raise ValueError(f"{name} must be a sweep with --backend {wanted}, got {backend}")
    as_torch = replace(ours, settings=ours.settings | {"backend": "torch"})
    if changes := store.changes(reference, as_torch):
        raise ValueError(f"the sweeps must have the same settings, but {'; '.join(changes)}")
    if not reference.records or not reference.records.keys() <= ours.records.keys():
        raise ValueError("TORCH_DIR must hold a finished run, and DIR every run that it holds")


def _compare(args: argparse.Namespace) -> None:
    if not 0 <= args.tolerance < math.inf:
        raise ValueError(f"--tolerance must be finite and at least 0, got {args.tolerance}")
    ours, reference = store.load(args.triton), store.load(args.torch)
    _check_comparable(ours, reference)
    differing = 0
    for run, record in reference.records.items():
        print(run)
        for name in store.LOSSES:
            loss, expected = getattr(ours.records[run].point, name), getattr(record.point, name)
            difference = abs(loss - expected) / expected
            agrees = difference <= args.tolerance  # false for NaN
            differing += not agrees
            print(
                f"  {name}: triton {loss:.5f}, torch {expected:.5f}, {difference:.1e} apart"
                + ("" if agrees else ": DIFFERS")
            )
    if differing:
        print(f"{differing} of the losses differ by more than {args.tolerance:g}.")
        raise SystemExit(EXIT_LOSSES_DIFFER)
    print(f"The losses agree within {args.tolerance:g}.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="python -m train.compare",
        description="Compare a sweep's held-out losses with the torch backend's, and exit with 1 "
        "if they differ.",
    )
    add = parser.add_argument
    add("triton", type=Path, metavar="DIR", help="a sweep with --backend triton")
    add("torch", type=Path, metavar="TORCH_DIR", help="some or all of it with --backend torch")
    add("--tolerance", type=float, default=TOLERANCE, help="relative (default: %(default)s)")
    parser.set_defaults(command=_compare)
    return parser.run(argv)


if __name__ == "__main__":
    raise SystemExit(main())
