"""The test runner in ranks.py reports a failure or a hang on any rank."""

import time

import pytest
import torch.distributed as dist

from tests.parallel.ranks import World, on_ranks


@on_ranks(2)
def misbehave(how):
    if dist.get_rank() == 1:
        assert how != "fail", "on purpose"
        time.sleep(60)


@pytest.mark.xdist_group("2-ranks")
def test_a_failure_or_a_hang_on_one_rank_fails_the_test(tmp_path):
    world = World(2, tmp_path)  # a failure ends the ranks, and the shared ones are slow to warm up
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1.*on purpose"):
        world.run(__name__, "misbehave", {"how": "fail"})
    with pytest.raises(pytest.fail.Exception, match="hang"):
        world.run(__name__, "misbehave", {"how": "hang"}, timeout=0.5)
