"""`python -m train.study`: the longer runs behind docs/figures.md."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

import capmoe
from capmoe.cli.parser import Parser
from capmoe.core.files import write_atomically
from capmoe.core.state import one_thread
from capmoe.data.sources import read_tokens
from capmoe.frontiers.points import Point
from capmoe.sweep import Run, store
from capmoe.sweep.engine import Sweep
from capmoe.sweep.tasks.language.model import next_token_loss
from capmoe.sweep.tasks.language.presets import PRESETS
from capmoe.sweep.tasks.language.task import deterministic, language_task
from train.study_report import BatchSizeRow, seed_table, summarise

STEPS = 600
SEEDS = 6
HELD_OUT_BATCHES = 64
# Each setting is a variant and a capacity factor. The first is the control.
SETTINGS = (
    ("balanced", None),
    ("balanced", 1.0),
    ("balanced", 1.1875),
    ("rerouted", 1.0),
    ("biased", 1.1875),
    ("position", 1.1875),
)
# These models are also measured at other batch sizes, on the same held-out text at each.
RESIZED = (("balanced", 1.1875), ("biased", 1.1875), ("rerouted", 1.0))
RESIZED_SEQUENCES = (4, 32, 256)
RESIZED_FACTORS = (1.0, 1.0625, 1.125, 1.25, 1.5)
RESIZED_TOTAL_SEQUENCES = 1024
BATCH_SIZES_FILE = "batch_sizes.json"
# The study's second part uses this model, with half of the steps and half of the seeds.
MANY_EXPERTS = {"num_experts": 64, "d_hidden": 16, "top_k": 8}
MANY_EXPERTS_FOLDER = "many-experts"
MANY_EXPERTS_SETTINGS = (
    ("balanced", 1.1875),
    ("rerouted", 1.0),
    ("calibrated", 1.1875),
    ("calibrated,reroute=2", 1.0),
)


def _runs(seed: int) -> list[Run]:
    return [Run(variant=name, capacity_factor=factor, seed=seed) for name, factor in SETTINGS]


def _at_other_batch_sizes(run: Run, model: nn.Module, windows: Tensor) -> Iterator[BatchSizeRow]:
    for sequences in RESIZED_SEQUENCES:
        batches = windows.split(sequences)
        frontier = capmoe.frontier(model, batches, factors=RESIZED_FACTORS, forward=next_token_loss)
        for point in frontier.points:
            assert point.capacity_factor is not None
            yield BatchSizeRow(
                variant=run.variant,
                seed=run.seed,
                tokens=sequences * (windows.shape[1] - 1),
                capacity_factor=point.capacity_factor,
                cost=point.cost,
                drop_rate=point.drop_rate,
                reroute_rate=point.reroute_rate,
                loss=point.loss,
            )


def _study(args: argparse.Namespace) -> None:
    if args.seeds < 2 or args.steps < 1:
        raise ValueError(
            f"--seeds must be at least 2 and --steps at least 1, got {args.seeds} and {args.steps}"
        )
    with deterministic(), one_thread():
        if args.only != "many-experts":
            _few_experts(args)
        if args.only != "few-experts":
            _many_experts(args)


def _many_experts(args: argparse.Namespace) -> None:
    small, folder = PRESETS["small"], args.out / MANY_EXPERTS_FOLDER
    preset = replace(small, model=replace(small.model, **MANY_EXPERTS), steps=-(-args.steps // 2))
    task = language_task(read_tokens(), preset, torch.device("cpu"))
    runs = [
        Run(variant=name, capacity_factor=factor, seed=seed)
        for name, factor in MANY_EXPERTS_SETTINGS
        for seed in range(args.seeds // 2)
    ]
    sweep = Sweep(task=replace(task, name="64 experts"), folder=folder)
    with sweep.open():
        sweep.finish(runs)
    print(f"\n{seed_table({run: sweep.results.records[run] for run in runs})}")


def _few_experts(args: argparse.Namespace) -> None:
    preset = replace(PRESETS["small"], steps=args.steps, held_out_batches=HELD_OUT_BATCHES)
    task = language_task(read_tokens(), preset, torch.device("cpu"))
    windows = torch.cat(list(task.held_out))[:RESIZED_TOTAL_SEQUENCES]
    path = args.out / BATCH_SIZES_FILE

    def train(run: Run) -> nn.Module:
        model = task.train(run)
        # Models are not kept, so this is saved before the sweep marks the run as finished.
        if (run.variant, run.capacity_factor) in RESIZED:
            rows = json.loads(path.read_bytes()) if path.exists() else []
            rows = [row for row in rows if (row["variant"], row["seed"]) != (run.variant, run.seed)]
            rows += _at_other_batch_sizes(run, model, windows)
            write_atomically(path, json.dumps(rows).encode() + b"\n")
        return model

    sweep = Sweep(task=replace(task, name="Capacity study", train=train), folder=args.out)
    with sweep.open():
        sweep.finish([run for seed in range(args.seeds) for run in _runs(seed)])
    print(report(args.out, args.seeds))


def report(folder: Path, seeds: int) -> str:
    """The tables of a finished study."""
    records = store.load(folder).records
    settings = [
        Point.pool(runs[0].variant, [records[run].point for run in runs])
        for runs in zip(*map(_runs, range(seeds)), strict=True)
    ]
    rows = json.loads((folder / BATCH_SIZES_FILE).read_bytes())
    return summarise(settings, [row for row in rows if row["seed"] < seeds])


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="python -m train.study",
        description="Compare capacity settings with a dropless control, over several seeds.",
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="where results go, and resume from")
    add("--seeds", type=int, default=SEEDS, metavar="N", help="default: %(default)s")
    add("--steps", type=int, default=STEPS, metavar="N", help="default: %(default)s")
    add("--only", choices=("few-experts", "many-experts"), help="one part of the study")
    parser.set_defaults(command=_study)
    return parser.run(argv)


if __name__ == "__main__":
    raise SystemExit(main())
