"""`capmoe sweep`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from capmoe.cli import flags, language
from capmoe.cli.parser import need_extra
from capmoe.core.state import one_thread
from capmoe.sweep import Task, ranks
from capmoe.sweep.engine import CHECKPOINT_EVERY, Sweep
from capmoe.sweep.loader import load_task
from capmoe.sweep.tasks import clusters


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    language.add_arguments(parser)
    parser.set_defaults(
        command=run,
        task=None,
        resume_hint="; finished runs are saved, and the same command resumes",
    )


def run(args: argparse.Namespace) -> None:
    gate, of_language = flags.gate_of(args), language.given_flags(args)
    if of_language and (args.task is not None or args.text is None):
        problem = "needs --text" if args.task is None else f"cannot go with {args.task}"
        raise ValueError(f"{of_language[0]} is for the language model, and {problem}")
    if args.control is False and gate.max_loss_increase is not None:
        raise ValueError("--max-loss-increase compares with the control, which --no-control omits")
    if args.tensorboard:
        need_extra("sweep", "tensorboard")
    from capmoe.sweep.console import run_sweep  # matplotlib is slow to load

    with _chosen_task(args) as (task, task_code, joined):
        grid = {name: getattr(args, name) for name in ("factors", "seeds", "control")}
        grid |= {} if args.factors is None else {"only_at": {}}
        grid |= {} if gate.max_loss_increase is None else {"control": True}
        sweep = Sweep(
            task=replace(task, **{name: each for name, each in grid.items() if each is not None}),
            folder=args.out,
            task_code=task_code,
            checkpoint_every=args.checkpoint_every,
            tensorboard=args.tensorboard,
            shared_runs=joined is not None and joined.per_run > 1,
        )
        run_sweep(sweep, gate, joined)


@contextmanager
def _chosen_task(args: argparse.Namespace) -> Iterator[tuple[Task, str | None, ranks.Ranks | None]]:
    if args.text is not None:
        with language.language_sweep(args) as (task, joined):
            yield task, None, joined
        return
    if args.task is None and (args.ranks_per_run or 1) > 1:
        raise ValueError(
            "--ranks-per-run needs --text or a task: the built-in one runs on one rank"
        )
    if args.task is None and args.device == "cuda":
        raise ValueError("--device cuda needs --text or a task: the built-in one runs on a CPU")
    # A task puts its model where it likes. This decides whether each rank takes a GPU, and NCCL.
    cuda = args.task is not None and flags.device_of(args).type == "cuda" and ranks.world_size() > 1
    if cuda:
        ranks.take_own_gpu()
    with one_thread() if args.task is None else nullcontext():
        task, task_code = (clusters.task(), None) if args.task is None else load_task(args.task)
        for variant in args.variants or ():
            if variant not in task.variants:
                raise ValueError(f"--variants must be among {list(task.variants)}, got {variant!r}")
        with ranks.joined(args.ranks_per_run or 1, cuda) as joined:
            yield replace(task, variants=args.variants or task.variants), task_code, joined
