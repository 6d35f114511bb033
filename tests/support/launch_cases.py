"""Launch the cases of `capmoe check` on a stand-in driver.

python -m tests.support.launch_cases ARCH
"""

import sys
from unittest import mock

import torch

from capmoe.bench import stand_in_driver
from capmoe.bench.check import DEFAULT_CASES

if __name__ == "__main__":
    count = stand_in_driver.install(int(sys.argv[1]))
    # The router's products would really be computed, and a CPU takes minutes for them in bf16.
    with mock.patch.object(
        torch.Tensor, "__matmul__", lambda a, b: a.new_zeros(len(a), b.shape[1])
    ):
        for case in DEFAULT_CASES:
            trial = case.trial(torch.device("cpu"))
            for _ in range(1 + case.shape.decoding):  # the second is a replay
                trial.run("triton")
    print(count("launches"), count("descriptors"))
