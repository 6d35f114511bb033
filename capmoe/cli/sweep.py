"""`capmoe sweep`."""

import argparse
import importlib
import inspect
import io
import os
import sys
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh

import capmoe
from capmoe.cli import flags
from capmoe.cli.parser import need_extra
from capmoe.core.checks import check_weight
from capmoe.core.options import BACKENDS, Backend
from capmoe.core.state import forked_rng, one_thread
from capmoe.frontiers.report import write_report
from capmoe.frontiers.result import Frontier
from capmoe.sweep import Task, store
from capmoe.sweep.engine import CHECKPOINT_EVERY, Sweep
from capmoe.sweep.ranks import join_ranks, select_local_gpu, world_size
from capmoe.sweep.tasks import clusters
from capmoe.sweep.tasks.language.presets import DEFAULT_VARIANTS, PRESETS, Preset

# Each flag maps to its field in `ModelConfig` or `Preset`, and to its help text.
SIZES = {
    "--layers": ("num_layers", "transformer layers"),
    "--heads": ("num_heads", "attention heads"),
    "--d-model": ("d_model", "the model's width"),
    "--d-hidden": ("d_hidden", "each expert's hidden width"),
    "--experts": ("num_experts", "experts in a layer"),
    "--top-k": ("top_k", "experts for each token"),
    "--context": ("context", "tokens in a sequence"),
    "--batch-size": ("batch_size", "sequences in each rank's batch"),
    "--accumulate": ("accumulate", "batches in each step"),
    "--steps": ("steps", "training steps in each run"),
    "--held-out-batches": ("held_out_batches", "the most batches to measure on"),
}


def add_sweep(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "task",
        nargs="?",
        metavar="module:function",
        help="a function that returns a capmoe.sweep.Task (default: with --text, a language "
        "model; without, clusters on a 2-D map)",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="where results go, and resume from")
    flags.add_gate(parser)
    add(
        "--variants",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="run only these; the language model's can be MoE options, as in calibrated,reroute=2",
    )
    add("--seeds", type=int, metavar="N", help="how many seeds to train each setting with")
    add(
        "--control",
        action=argparse.BooleanOptionalAction,
        help="also train dropless, to compare the loss with (default: for the language model, and "
        "with --max-loss-increase)",
    )
    flags.add_device(parser)
    add_count = flags.count_adder(parser)
    add_count("--ranks-per-run", help="under torchrun, how many ranks train each run together")
    add_count("--checkpoint-every", default=CHECKPOINT_EVERY, help="steps (default: %(default)s)")
    add("--tensorboard", action="store_true", help="log each run to DIR/tensorboard as it trains")
    _add_language_flags(parser)
    resume_hint = "; finished runs are saved, and the same command resumes"
    parser.set_defaults(command=_sweep, resume_hint=resume_hint)


def _add_language_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the language model", "Sizes default to the preset's.")
    add, add_count = group.add_argument, flags.count_adder(group)
    actions = [
        *flags.add_data(group),
        add("--tokenizer", metavar="NAME_OR_PATH", help="of Hugging Face's (default: bytes)"),
        add_count("--vocab-size", help="for token shards"),
        add("--preset", choices=PRESETS, help="default: large on cuda, small on a CPU"),
        *(add_count(flag, dest=name, help=what) for flag, (name, what) in SIZES.items()),
        add("--learning-rate", type=float, metavar="RATE", help="at its peak"),
        add("--backend", choices=BACKENDS, help="of the MoE layers (default: auto)"),
        add("--compile", action="store_true", default=None, help="train under torch.compile"),
        add("--pools", type=flags.count, metavar="P", help="give every variant this many pools"),
        add("--replicas", type=flags.count, metavar="B", help="and this many replicas in each"),
        add_count("--expert-parallel", help="divide a run's experts over N ranks"),
    ]
    for flag, variant in (("--choice-bias", "biased"), ("--position-order", "position")):
        summary = f"add the variant '{variant}'"
        actions.append(add(flag, dest="added", action="append_const", const=variant, help=summary))
    parser.set_defaults(language_flags=actions)


def _check_flags(args: argparse.Namespace) -> None:
    language_flags = [flag for flag in args.language_flags if getattr(args, flag.dest) is not None]
    if language_flags and (args.task is not None or args.text is None):
        flag = language_flags[0].option_strings[0]
        problem = "needs --text" if args.task is None else f"cannot go with {args.task}"
        raise ValueError(f"{flag} is for the language model, and {problem}")
    if args.control is False and args.max_loss_increase is not None:
        raise ValueError("--max-loss-increase compares with the control, which --no-control omits")
    if args.tensorboard:
        need_extra("sweep", "tensorboard")


def _sweep(args: argparse.Namespace) -> None:
    limits = flags.gate_of(args)
    _check_flags(args)
    from capmoe.sweep.report import sections  # matplotlib is slow to load

    with ExitStack() as stack:
        sweep = _set_up(args, stack)
        if stack.enter_context(sweep.open()):
            sweep.finish(sweep.grid)
        if sweep.ranks.rank == 0:
            frontier = Frontier(points=sweep.settings(), **vars(limits))
            paths = write_report(frontier, args.out, sweep.task.name, sections(sweep, frontier))
            print(f"\n{frontier}\n\nWrote {', '.join(map(str, paths))}")


def _set_up(args: argparse.Namespace, stack: ExitStack) -> Sweep:
    """Make the task and join the other ranks. `stack` undoes the process-wide settings."""
    is_built_in = args.task is None and args.text is None
    # A user's task puts its model on any device, so this only gives its ranks GPUs and NCCL.
    cuda = not is_built_in and flags.device_of(args).type == "cuda" and world_size() > 1
    if cuda:
        select_local_gpu()
    if is_built_in:
        if (args.ranks_per_run or 1) > 1 or args.device == "cuda":
            raise ValueError("the built-in task runs on one rank's CPU: give --text or a task")
        stack.enter_context(one_thread())
    if args.text is None:  # a user's module must not see the run's group when it is imported
        task, task_code = (clusters.task(), None) if is_built_in else _import_task(args.task)
        if unknown := [name for name in args.variants or () if name not in task.variants]:
            raise ValueError(f"--variants must be among {list(task.variants)}, got {unknown[0]!r}")
        task = replace(task, variants=args.variants or task.variants)
    ranks = stack.enter_context(join_ranks(args.ranks_per_run or args.expert_parallel or 1, cuda))
    if args.text is not None:
        with redirect_stderr(io.StringIO() if ranks.rank else sys.stderr):  # rank 0 speaks for all
            task, task_code = _language_task(args, ranks.per_run, stack), None
    if args.factors is not None:
        task = replace(task, factors=args.factors, only_at={})
    if args.seeds is not None:
        task = replace(task, seeds=args.seeds)
    if args.control is not None or args.max_loss_increase is not None:
        task = replace(task, control=args.control is not False)
    return Sweep(task, args.out, task_code, args.checkpoint_every, args.tensorboard, ranks)


def _import_task(spec: str) -> tuple[Task, str]:
    """Return the task that `module:function` names, and the fingerprint of its code."""
    module_name, _, function_name = spec.partition(":")
    names = [*module_name.split("."), function_name]
    if not all(name.replace("-", "_").isidentifier() for name in names) or ".py:" in spec:
        raise ValueError(
            f"the task must be module:function, such as my_task:make for the function make in "
            f"./my_task.py, got {spec!r}"
        )
    # `python -m` looks in the current directory, but a console script does not.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    # The seed makes any randomly drawn data the same when the sweep resumes.
    with forked_rng(2**31):
        try:
            module = importlib.import_module(module_name)
        except (ImportError, SyntaxError) as error:
            raise ValueError(f"cannot import the task {spec!r}: {error}") from None
        function = getattr(module, function_name, None)
        if not callable(function):
            raise ValueError(f"the module {module_name!r} has no function {function_name!r}")
        task = function()
    if not isinstance(task, Task):
        raise TypeError(f"{spec} must return a capmoe.sweep.Task, got {type(task).__name__}")
    return task, store.code_fingerprint(inspect.getsource(module), function_name)


def _language_task(args: argparse.Namespace, per_run: int, stack: ExitStack) -> Task:
    from capmoe.data.sources import read_tokens
    from capmoe.data.tokens import load_tokenizer
    from capmoe.sweep.tasks.language.task import deterministic, language_task

    device = flags.device_of(args)
    size = args.preset or ("large" if device.type == "cuda" else "small")
    preset = _with_size_flags(PRESETS[size], args)
    backend: Backend = args.backend or "auto"
    try:  # this refuses a backend that cannot run here before any text is read
        capmoe.route(torch.zeros(1, 2, device=device), 1, 1.0, backend=backend)
    except RuntimeError as error:
        raise ValueError(f"--backend {backend} cannot run here: {error}") from error
    ep_size, num_experts = args.expert_parallel or 1, preset.model.num_experts
    if num_experts % ep_size or per_run % ep_size:
        raise ValueError(
            f"--expert-parallel must divide the model's {num_experts} experts and the {per_run} "
            f"ranks of a run, got {ep_size}"
        )
    if args.tokenizer:
        need_extra("sweep", "tokenizers")
    tokens = read_tokens(
        args.text or (),
        field=args.field,
        tokenizer=load_tokenizer(args.tokenizer) if args.tokenizer else None,
        token_dtype=args.token_dtype,
        vocab_size=args.vocab_size,
        # The sweep's own output may lie in a --text folder, and must not change the text.
        ignore=[args.out / name for name in store.OUTPUTS],
    )
    variants = [*(args.variants or DEFAULT_VARIANTS), *(args.added or ())]
    more = [f"{name}={value}" for name in ("pools", "replicas") if (value := getattr(args, name))]
    variants = [",".join([name, *more]) for name in variants]
    stack.enter_context(deterministic())
    if size != "large":
        stack.enter_context(one_thread())
    mesh, shape = None, (per_run // ep_size, ep_size)
    if per_run > 1:
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "ep"))
    return language_task(
        tokens, preset, device, mesh, backend, variants=variants, compiled=bool(args.compile)
    )


def _with_size_flags(preset: Preset, args: argparse.Namespace) -> Preset:
    sizes = {name: size for name, _ in SIZES.values() if (size := getattr(args, name))}
    of_model = {name: sizes.pop(name) for name in sizes.keys() & vars(preset.model)}
    preset = replace(preset, model=replace(preset.model, **of_model), **sizes)
    if args.learning_rate is not None:
        rate = check_weight("--learning-rate", args.learning_rate, positive=True)
        preset = replace(preset, learning_rate=rate)
    if preset.model.d_model % (2 * preset.model.num_heads):  # rotary embeddings rotate pairs
        raise ValueError(
            f"--d-model must be a multiple of twice --heads ({preset.model.num_heads}), "
            f"got {preset.model.d_model}"
        )
    return preset
