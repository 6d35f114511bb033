"""`capmoe check` without a GPU, for the interpreter or the emulator to run.

python -m tests.support.interpreted tests.support.small_check [FLAG ...]
"""

import contextlib
import sys
from unittest import mock

import torch

from capmoe.bench import check
from capmoe.bench.shapes import SHAPES
from capmoe.cli import main
from tests.support.cuda_stand_ins import stand_ins

MAX_TOKENS = 250  # with this many, the default layers still get the tiles for large experts


def _small(case):
    if case.reruns > 1:
        return case._replace(shape=SHAPES["tiny"], reruns=2)
    return case._replace(shape=case.shape._replace(tokens=min(case.shape.tokens, MAX_TOKENS)))


@contextlib.contextmanager
def on_the_cpu():
    cases = [_small(case) for case in check.DEFAULT_CASES]
    with (
        stand_ins(),
        mock.patch.multiple(check, DEFAULT_CASES=cases, find_gpu=lambda: torch.device("cpu")),
    ):
        yield


if __name__ == "__main__":
    with on_the_cpu():
        sys.exit(main(["check", *sys.argv[1:]]))
