"""`capmoe frontier`."""

import argparse
import random
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import capmoe
from capmoe.cli import flags
from capmoe.cli.parser import need_extra
from capmoe.frontiers.measure import check_factors
from capmoe.frontiers.points import is_harmful, label
from capmoe.frontiers.report import FILES, check_not_a_sweeps
from capmoe.frontiers.result import Frontier
from capmoe.frontiers.search import as_it_is
from capmoe.layers.model import layers_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PLACING_BATCHES = 5
HARMS = "harms the model: give --max-loss-increase to find one that does not, or --save-harmful"
SEARCH_FLAGS = ("factors", "reroute", "per_layer", "calibrate", "pools", "replicas")
LOG_FLAGS = ("routes", "counts", "num_experts", "top_k", "zero_is_expert")
SHARED_FLAGS = ("tokens_per_batch", "pools", "place", "replicas", "max_drop_rate", "max_cost")


def add_frontier(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("model", nargs="?", metavar="MODEL", help="a folder, a name on the hub, or a GGUF file")
    source("--routes", type=Path, metavar="FILE", help="logged expert ids [tokens, layers, k]")
    source("--counts", type=Path, metavar="FILE", help="logged loads [calls, layers, experts]")
    add("--out", type=Path, required=True, metavar="DIR", help="for the report and the settings")
    flags.add_data(parser)
    add_size = flags.count_adder(parser)
    add_size("--num-experts", help="in each layer, for --routes")
    add_size("--top-k", help="the experts that a token chooses, for --counts")
    add("--zero-is-expert", action="store_true", help="in top-1 --routes, 0 is never padding")
    add_size("--tokens", default=16384, help="how many to measure on (default: %(default)s)")
    add_size("--tokens-per-batch", default=2048, help="default: %(default)s")
    add_size("--context", default=512, help="tokens in a sequence (default: %(default)s)")
    add("--reroute", type=int, metavar="N", help="rounds of rerouting")
    add("--pools", type=flags.count, metavar="P", help="let each of P devices' experts share slots")
    add("--replicas", type=int, metavar="B", help="copies of busy experts that a device may host")
    add("--place", action="store_true", help="first choose which experts share, on other tokens")
    add("--save-model", type=Path, metavar="DIR", help="export a checkpoint in the placed order")
    add(
        "--per-layer",
        nargs="?",
        const="drops",
        choices=("drops", "loss"),
        help="also find a factor for each layer, by its drops or by what they do to the loss",
    )
    add(
        "--calibrate",
        nargs="?",
        type=float,
        const=1.0,
        metavar="STRENGTH",
        help="first even the loads, on as many other tokens; from 0 to 1 (default: 1)",
    )
    flags.add_gate(parser)
    add("--lowest-loss", action="store_true", help="save that setting, not the cheapest")
    add("--save-harmful", action="store_true", help="save a setting even if it harms the model")
    add("--settings", type=Path, metavar="FILE", help="only measure these saved settings")
    flags.add_loading(parser)
    add("--mapped", action="store_true", help="leave the experts in the checkpoint's files")
    add("--experts", type=Path, metavar="GGUF", help="map them from this file instead")
    parser.set_defaults(command=partial(_frontier, parser))


def _frontier(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    check_not_a_sweeps(args.out)
    of_logs = {name: getattr(args, name) for name in (*LOG_FLAGS, *SHARED_FLAGS)}
    changed = {name for name, value in vars(args).items() if value != parser.get_default(name)}
    for source, is_used, excluded in (
        ("MODEL", args.model, LOG_FLAGS),
        ("a log", not args.model, changed - {*of_logs, "factors", "out"}),
        ("--counts", args.counts, ["tokens_per_batch"]),
        ("--settings", args.settings, SEARCH_FLAGS),
    ):
        if is_used and (names := changed.intersection(excluded)):
            raise ValueError(f"{source} cannot go with --{min(names).replace('_', '-')}")
    if args.model:
        return _measure_model(args)
    result = capmoe.frontier_from_log(factors=args.factors and [*args.factors, None], **of_logs)
    return _report(result, args, None)


def _report(result: Frontier, args: argparse.Namespace, model: "PreTrainedModel | None") -> None:
    """Write the report, and any `model`'s settings. They move to --out once all are written."""
    print(f"\n{result}\n")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=args.out) as folder:
        result.write(folder, args.model or (args.routes or args.counts).name)
        has_settings = model is not None and _save_choice(model, result, Path(folder), args)
        paths = [draft.replace(args.out / draft.name) for draft in sorted(Path(folder).iterdir())]
    print(f"Wrote {', '.join(map(str, paths))}")
    if model is not None and args.save_model:
        _save_model(model, has_settings, args)


def _measure_model(args: argparse.Namespace) -> None:
    gate = flags.gate_of(args)
    _check_flags(args)
    need_extra("transformers", "transformers")
    from capmoe.integrations.transformers import apply_settings, settings

    args.out.mkdir(parents=True, exist_ok=True)
    measured, tuning, highest_id = _batches(args, ignore=(*FILES, settings.FILE))
    model = _load_model(args)
    if highest_id >= (vocabulary := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"--text has the token id {highest_id}, and the model has {vocabulary}")
    if args.settings:
        result = as_it_is(apply_settings(model, args.settings), measured, _loss, gate)
    else:
        for layer in layers_in(model) if args.reroute is not None else ():
            layer.reroute = args.reroute
        if args.calibrate is not None:
            print(f"{capmoe.calibrate(model, tuning, forward=_loss, strength=args.calibrate)}\n")
        if args.place:
            print(f"{capmoe.place(model, tuning, args.pools, forward=_loss)}\n")
        result = capmoe.frontier(
            model,
            measured,
            factors=args.factors and [*args.factors, None],
            forward=_loss,
            pools=args.pools,
            replicas=args.replicas,
            per_layer="loss" if args.per_layer == "loss" else bool(args.per_layer),
            **vars(gate),
        )
    _report(replace(result, perplexity=True), args, None if args.settings else model)


def _check_flags(args: argparse.Namespace) -> None:
    if args.text is None:
        raise ValueError("--text is required: give the text to measure on")
    context = min(args.context, args.tokens_per_batch)
    if context < 2 or args.tokens_per_batch % context:
        raise ValueError(
            "--context must be at least 2 and divide --tokens-per-batch "
            f"({args.tokens_per_batch}), got {context}"
        )
    if args.calibrate is not None and not 0 <= args.calibrate <= 1:
        raise ValueError(f"--calibrate must be from 0 to 1, got {args.calibrate}")
    if args.factors:
        check_factors(args.factors)
    if (args.place or args.replicas) and not args.pools:
        flag = "--place" if args.place else "--replicas"
        raise ValueError(f"{flag} needs --pools: the number of devices that will hold the experts")
    if args.save_model and (not args.place or Path(args.model).is_file()):
        raise ValueError("--save-model needs --place, and a checkpoint that is not a GGUF file")
    in_use = args.out.resolve(), Path(args.model).resolve()
    if args.save_model and args.save_model.resolve() in in_use:
        raise ValueError("--save-model needs a folder of its own, apart from MODEL and --out")


def _batches(
    args: argparse.Namespace, ignore: tuple[str, ...]
) -> tuple[list[Tensor], list[Tensor], int]:
    """Return batches to measure on, others to calibrate and place on, and the highest token id."""
    from capmoe.data.sources import read_tokens
    from capmoe.integrations.transformers.mapped import load_tokenizer

    tokens = read_tokens(
        args.text,
        field=args.field,
        tokenizer=load_tokenizer(args.model).backend_tokenizer,
        token_dtype=args.token_dtype,
        ignore=[args.out / name for name in ignore],
    )
    context = min(args.context, args.tokens_per_batch)
    sequences, available = args.tokens_per_batch // context, len(tokens) // args.tokens_per_batch
    needs_tuning = args.calibrate is not None or args.place
    # Placing holds out one of its batches, so it needs at least two, and does better with more.
    if available < (least := 1 + needs_tuning + args.place):
        raise ValueError(
            f"--text is too short: it has {len(tokens):,} tokens, and needs "
            f"{least * args.tokens_per_batch:,}"
        )
    count = min(-(-args.tokens // args.tokens_per_batch), available // (1 + needs_tuning))
    tuning = min(max(count, PLACING_BATCHES * args.place), available - count) * needs_tuning
    # The measured sequences are drawn first, so that --calibrate does not change them.
    rng, chosen = random.Random(0), dict[int, None]()
    while len(chosen) < (count + tuning) * sequences:
        chosen[rng.randrange(len(tokens) // context)] = None
    ids = tokens.at(np.array(list(chosen))[:, None] * context + np.arange(context))
    batches = list(ids.split(sequences))
    return batches[:count], batches[count:], int(ids.max())


def _load_model(args: argparse.Namespace) -> "PreTrainedModel":
    from capmoe.integrations.transformers import load_mapped, load_pretrained
    from capmoe.integrations.transformers.saving import base_of

    device = flags.device_of(args)
    # Most CPUs are slow in 16 bits, so only a GPU defaults to the checkpoint's dtype.
    name = args.dtype or (None if device.type == "cuda" else "float32")
    dtype: torch.dtype | Literal["auto"] = getattr(torch, name) if name else "auto"
    if args.mapped or args.experts or Path(args.model).is_file():
        flags.need_storage()
        return load_mapped(args.model, args.experts, dtype=dtype, device=device)
    return base_of(load_pretrained(args.model, dtype=dtype).to(device))


def _loss(model: "PreTrainedModel", ids: Tensor) -> Tensor:
    print(".", end="", file=sys.stderr, flush=True)  # a batch can take a minute on a CPU
    ids = ids.to(model.device)
    sequences = zip(model(input_ids=ids, use_cache=False).logits, ids, strict=True)
    losses = [cross_entropy(logits[:-1].float(), targets[1:]) for logits, targets in sequences]
    return torch.stack(losses).mean()


def _save_choice(
    model: "PreTrainedModel", result: Frontier, folder: Path, args: argparse.Namespace
) -> bool:
    from capmoe.integrations.transformers import settings

    chosen, path = result.best, args.out / settings.FILE
    if chosen and args.lowest_loss:
        chosen = min(filter(result.meets_gate, result.points), key=lambda point: point.loss or 0)
    if chosen is None or (is_harmful(chosen) and not args.save_harmful):
        reason = f"{label(chosen)} {HARMS}" if chosen else "none is within the limits"
        earlier = f" {path} is from an earlier run." if path.exists() else ""
        print(f"No settings were saved, since {reason}.{earlier}")
        return False
    chosen.apply(model)
    settings.write_file(model, folder)
    print(f"The settings to save are {label(chosen)}, at cost {chosen.cost:.4g}.")
    return True


def _save_model(placed: "PreTrainedModel", has_settings: bool, args: argparse.Namespace) -> None:
    """Load the checkpoint again, since the measured model may be mapped or in another dtype."""
    from capmoe.integrations.transformers import apply_settings, load_pretrained, save_renumbered
    from capmoe.integrations.transformers.mapped import load_tokenizer

    model = load_pretrained(args.model, dtype="auto")
    for layer, measured in zip(layers_in(model), layers_in(placed), strict=True):
        layer.pools, layer.layout = args.pools, measured.layout
    save_renumbered(apply_settings(model, args.out) if has_settings else model, args.save_model)
    load_tokenizer(args.model).save_pretrained(args.save_model)
    print(f"Saved the model in the placed order: {args.save_model}")
