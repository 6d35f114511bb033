from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._pytree import tree_map_only

import capmoe
from capmoe.frontiers import calibration, quantiles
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


@on_ranks(2)
def test_the_gathered_logits_are_solved_where_the_layer_is():
    class OnTheHost(torch.Tensor):
        """Stands for a tensor that has left the layer's device."""

        def to(self, *args):
            return self.as_subclass(torch.Tensor).to(*args)

    model, gather, solved = Skewed(), calibration.ranks.gather, []

    def to_the_host(group, value):
        return tree_map_only(torch.Tensor, lambda t: t.as_subclass(OnTheHost), gather(group, value))

    def solve(scored, start, options):
        solved.append(type(scored.logits))
        return start

    with (
        mock.patch.object(calibration.ranks, "gather", to_the_host),
        mock.patch.object(quantiles, "even_bias", solve),
    ):
        capmoe.calibrate(model, batches())
    assert set(solved) == {torch.Tensor}
