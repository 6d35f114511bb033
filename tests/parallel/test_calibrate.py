from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._pytree import tree_map_only

import capmoe
from capmoe.core import ranks
from capmoe.frontiers import quantiles
from capmoe.parallel import expert_parallel
from tests.frontiers.test_calibrate import Skewed, batches
from tests.parallel.ranks import on_ranks


@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(2)
def test_ranks_get_the_bias_and_the_counts_of_all_their_batches(sharded):
    rank, alone, together = dist.get_rank(), Skewed(), Skewed()
    single_rank = [dist.new_group([member]) for member in range(2)][rank]
    expected = capmoe.calibrate(alone, batches(), group=single_rank)
    if sharded:
        expert_parallel(together, init_device_mesh("cpu", (2,)))
    result = capmoe.calibrate(together, batches()[2 * rank : 2 * rank + 2])
    torch.testing.assert_close(list(together.buffers()), list(alone.buffers()))
    assert result.after.drop_rate == expected.after.drop_rate
    assert result.after.loss == pytest.approx(expected.after.loss)


@on_ranks(2)
def test_the_gathered_logits_are_solved_where_the_layer_is():
    class OnTheHost(torch.Tensor):
        """This stands for a tensor that has left the layer's device."""

        def to(self, *args):
            return self.as_subclass(torch.Tensor).to(*args)

    model, gather, solved = Skewed(), ranks.gather, []

    def to_the_host(*args):
        return tree_map_only(torch.Tensor, lambda t: t.as_subclass(OnTheHost), gather(*args))

    def solve(scored, start, options):
        solved.append(type(scored.logits))
        return start

    with (
        mock.patch.object(ranks, "gather", to_the_host),
        mock.patch.object(quantiles, "even_bias", solve),
    ):
        capmoe.calibrate(model, batches(1, 32))
    assert set(solved) == {torch.Tensor}
