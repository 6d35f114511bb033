"""`capmoe sweep`."""

import argparse
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

import capmoe
from capmoe.cli import flags
from capmoe.cli.parser import need_extra
from capmoe.core.checks import check_weight
from capmoe.core.options import BACKENDS, Backend
from capmoe.core.state import forked_rng, one_thread
from capmoe.sweep import Task, store
from capmoe.sweep.engine import CHECKPOINT_EVERY, Sweep
from capmoe.sweep.ranks import Ranks, join_ranks, select_local_gpu, world_size
from capmoe.sweep.tasks import clusters
from capmoe.sweep.tasks.language.presets import DEFAULT_VARIANTS, PLACED, PRESETS, Preset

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
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add(
        "--ranks-per-run",
        type=flags.count,
        metavar="N",
        help="under torchrun, how many ranks train each run together",
    )
    add(
        "--checkpoint-every",
        type=flags.count,
        default=CHECKPOINT_EVERY,
        metavar="STEPS",
        help="default: %(default)s",
    )
    add("--tensorboard", action="store_true", help="log each run to DIR/tensorboard as it trains")
    _add_language_flags(parser)
    resume_hint = "; finished runs are saved, and the same command resumes"
    parser.set_defaults(command=_sweep, resume_hint=resume_hint)


def _add_language_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the language model", "Sizes default to the preset's.")
    add = group.add_argument
    actions = [
        *flags.add_data(group),
        add("--tokenizer", metavar="NAME_OR_PATH", help="of Hugging Face's (default: bytes)"),
        add("--vocab-size", type=flags.count, metavar="N", help="for token shards"),
        add("--preset", choices=PRESETS, help="default: large on cuda, small on a CPU"),
        *(
            add(flag, dest=name, type=int, metavar="N", help=what)
            for flag, (name, what) in SIZES.items()
        ),
        add("--learning-rate", type=float, metavar="RATE", help="at its peak"),
        add("--backend", choices=BACKENDS, help="of the MoE layers (default: auto)"),
        add("--compile", action="store_true", default=None, help="train under torch.compile"),
        add("--pools", type=flags.count, metavar="P", help="give every variant this many pools"),
        add("--place", action="store_true", default=None, help="and place them during training"),
        add("--expert-parallel", type=int, metavar="N", help="divide a run's experts over N ranks"),
    ]
    for flag, variant in (("--choice-bias", "biased"), ("--position-order", "position")):
        summary = f"add the variant '{variant}'"
        actions.append(add(flag, dest="added", action="append_const", const=variant, help=summary))
    parser.set_defaults(language_flags=actions)


def _sweep(args: argparse.Namespace) -> None:
    gate = flags.gate_of(args)
    language_flags = [flag for flag in args.language_flags if getattr(args, flag.dest) is not None]
    if language_flags and (args.task is not None or args.text is None):
        flag = language_flags[0].option_strings[0]
        problem = "needs --text" if args.task is None else f"cannot go with {args.task}"
        raise ValueError(f"{flag} is for the language model, and {problem}")
    if args.control is False and gate.max_loss_increase is not None:
        raise ValueError("--max-loss-increase compares with the control, which --no-control omits")
    if args.tensorboard:
        need_extra("sweep", "tensorboard")
    from capmoe.sweep.console import run_sweep  # matplotlib is slow to load

    set_up = _cluster_task if args.task is None else _user_task
    if args.text is not None:
        set_up = _language_task
    with set_up(args) as (task, task_code, ranks):
        if args.factors is not None:
            task = replace(task, factors=args.factors, only_at={})
        if args.seeds is not None:
            task = replace(task, seeds=args.seeds)
        if args.control is not None or gate.max_loss_increase is not None:
            task = replace(task, control=args.control is not False)
        sweep = Sweep(
            task=task,
            folder=args.out,
            task_code=task_code,
            checkpoint_every=args.checkpoint_every,
            tensorboard=args.tensorboard,
            ranks=ranks,
        )
        run_sweep(sweep, gate)


@contextmanager
def _cluster_task(args: argparse.Namespace) -> Iterator[tuple[Task, str | None, Ranks]]:
    if (args.ranks_per_run or 1) > 1:
        raise ValueError(
            "--ranks-per-run needs --text or a task: the built-in one runs on one rank"
        )
    if args.device == "cuda":
        raise ValueError("--device cuda needs --text or a task: the built-in one runs on a CPU")
    task = _with_variants(clusters.task(), args.variants)
    with one_thread(), join_ranks(1, cuda=False) as ranks:
        yield task, None, ranks


@contextmanager
def _user_task(args: argparse.Namespace) -> Iterator[tuple[Task, str | None, Ranks]]:
    # The task puts its model on any device. --device only decides whether ranks get GPUs and NCCL.
    cuda = flags.device_of(args).type == "cuda" and world_size() > 1
    if cuda:
        select_local_gpu()
    task, task_code = _import_task(args.task)
    task = _with_variants(task, args.variants)
    with join_ranks(args.ranks_per_run or 1, cuda) as ranks:
        yield task, task_code, ranks


def _with_variants(task: Task, variants: list[str] | None) -> Task:
    for variant in variants or ():
        if variant not in task.variants:
            raise ValueError(f"--variants must be among {list(task.variants)}, got {variant!r}")
    return replace(task, variants=variants or task.variants)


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


@contextmanager
def _language_task(args: argparse.Namespace) -> Iterator[tuple[Task, str | None, Ranks]]:
    from torch.distributed.device_mesh import init_device_mesh

    from capmoe.data.sources import read_tokens
    from capmoe.data.tokens import load_tokenizer
    from capmoe.sweep.tasks.language.task import deterministic, language_task

    device = flags.device_of(args)
    size = args.preset or ("large" if device.type == "cuda" else "small")
    preset = _with_size_flags(PRESETS[size], args)
    backend: Backend = args.backend or "auto"
    ep_size = 1 if args.expert_parallel is None else args.expert_parallel
    per_run = args.ranks_per_run or ep_size
    _check_expert_parallel(ep_size, preset.model.num_experts, per_run)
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
    more = [f"pools={args.pools}"] * bool(args.pools) + [PLACED] * bool(args.place)
    variants = [",".join([name, *more]) for name in variants]
    if device.type == "cuda" and world_size() > 1:
        select_local_gpu()
    with (
        deterministic(),
        one_thread() if size != "large" else nullcontext(),
        join_ranks(per_run, device.type == "cuda") as ranks,
    ):
        _check_backend(backend, device)
        mesh = None
        if ranks.per_run > 1:
            shape = (ranks.per_run // ep_size, ep_size)
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "ep"))
        task = language_task(
            tokens, preset, device, mesh, backend, variants=variants, compiled=bool(args.compile)
        )
        yield task, None, ranks


def _with_size_flags(preset: Preset, args: argparse.Namespace) -> Preset:
    for flag, (name, _) in SIZES.items():
        if (value := getattr(args, name)) is None:
            continue
        if value < 1:
            raise ValueError(f"{flag} must be at least 1, got {value}")
        if hasattr(preset, name):
            preset = replace(preset, **{name: value})
        else:
            preset = replace(preset, model=replace(preset.model, **{name: value}))
    if args.learning_rate is not None:
        rate = check_weight("--learning-rate", args.learning_rate, positive=True)
        preset = replace(preset, learning_rate=rate)
    if preset.model.d_model % (2 * preset.model.num_heads):  # rotary embeddings rotate pairs
        raise ValueError(
            f"--d-model must be a multiple of twice --heads ({preset.model.num_heads}), "
            f"got {preset.model.d_model}"
        )
    return preset


def _check_backend(backend: Backend, device: torch.device) -> None:
    """Route one token, so that a backend that cannot run here is refused before any training."""
    try:
        capmoe.route(torch.zeros(1, 2, device=device), 1, 1.0, backend=backend)
    except RuntimeError as error:
        raise ValueError(f"--backend {backend} cannot run here: {error}") from error


def _check_expert_parallel(size: int, num_experts: int, per_run: int) -> None:
    if size < 1 or num_experts % size:
        raise ValueError(
            f"--expert-parallel must divide the model's {num_experts} experts, got {size}"
        )
    if (world := world_size()) % size:
        raise ValueError(
            f"--expert-parallel must divide the number of ranks, {world}, got {size}; "
            f"start them with torchrun --nproc-per-node {size}"
        )
    if per_run % size:
        raise ValueError(f"--expert-parallel must divide --ranks-per-run, {per_run}, got {size}")
