"""Flags that several commands take."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch

from capmoe.cli.parser import need_extra
from capmoe.data.shards import TOKEN_DTYPES
from capmoe.frontiers.result import MAX_COST, MAX_DROP_RATE, Limits


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def count_adder(group: argparse._ActionsContainer) -> Callable[..., argparse.Action]:
    return partial(group.add_argument, type=count, metavar="N")


def _factor(text: str) -> float | None:
    try:
        return None if text == "dropless" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be numbers above 0 or 'dropless', separated by spaces, got {text!r}"
        ) from None


def add_gate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--factors",
        type=_factor,
        nargs="+",
        action="extend",
        metavar="F",
        help="capacity factors, or 'dropless'",
    )
    for flag, default, metavar, what in (
        ("--max-drop-rate", MAX_DROP_RATE, "RATE", "the drop rate"),
        ("--max-cost", MAX_COST, "COST", "cost"),
        ("--max-loss-increase", None, "LOSS", "the loss over a dropless model's"),
    ):
        summary = f"the limit on {what} (default: %(default)s)"
        add(flag, type=float, default=default, metavar=metavar, help=summary)


def gate_of(args: argparse.Namespace) -> Limits:
    return Limits(**{limit.name: getattr(args, limit.name) for limit in fields(Limits)})


def add_data(group: argparse._ActionsContainer) -> list[argparse.Action]:
    add = group.add_argument
    return [
        add(
            "--text",
            type=Path,
            nargs="*",
            action="extend",
            metavar="PATH",
            help="text, JSON, CSV, Parquet or Arrow, compressed or not; token shards; or folders "
            "of them. With no path, the source of Python's standard library",
        ),
        add(
            "--field", metavar="NAME", help="the text's field or column in records (default: text)"
        ),
        add("--token-dtype", choices=TOKEN_DTYPES, help="of the ids in shards with no header"),
    ]


def need_storage() -> None:
    if sys.platform == "win32":
        raise ValueError("experts cannot be served from a file on Windows: use WSL")
    need_extra("storage", "gguf", "numba", "safetensors")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")


def add_loading(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="to compute in")


def device_of(args: argparse.Namespace) -> torch.device:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch finds none; use --device cpu")
    return torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
