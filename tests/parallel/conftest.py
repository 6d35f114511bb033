import pytest

from tests.parallel.ranks import World


@pytest.fixture(scope="session")
def world_of(tmp_path_factory):
    """A function from a number of ranks to the world of that size, which all tests share."""
    worlds = {size: World(size, tmp_path_factory.mktemp("ranks")) for size in (2, 4)}
    yield worlds.__getitem__
    for world in worlds.values():
        world.stop()


@pytest.fixture
def world(request, world_of):
    return world_of(request.param)
