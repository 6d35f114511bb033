import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import capmoe
from capmoe.parallel import expert_parallel
from tests.parallel.ranks import on_ranks
from tests.sweep.test_calibrate import Skewed, batches


@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(2)
def test_ranks_get_the_bias_and_the_counts_of_all_their_batches(sharded):
    rank, alone, together = dist.get_rank(), Skewed(), Skewed()
    own_group = [dist.new_group([each]) for each in range(2)][rank]
    expected = capmoe.calibrate(alone, batches(), group=own_group)
    if sharded:
        expert_parallel(together, init_device_mesh("cpu", (2,)))
    found = capmoe.calibrate(together, batches()[2 * rank : 2 * rank + 2])
    torch.testing.assert_close(list(together.buffers()), list(alone.buffers()))
    assert found.after.drop_rate == expected.after.drop_rate
    assert found.after.loss == pytest.approx(expected.after.loss)
