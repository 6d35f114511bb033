"""The tiles that tuning tries."""

from capmoe.bench.dry_run import SHARED_BYTES
from capmoe.kernels.tiles import default_tiles, shrink_to, tma
from capmoe.kernels.tiles.matmul import MOST_ROWS, Problem, Tile

# Hopper and the data centre's Blackwell. The tiles that use TMA need their shared memory.
HAS_227_KB = range(90, 120)
# These have no activation to fuse.
PLAIN_STAGES = ("down", "input_grad", "up_grad", "down_grad")

_ROWS_TMA = [
    tma(128, 256, 64, 8, 3, 1, 1),
    tma(128, 256, 64, 8, 4, 2, 1),
    tma(128, 256, 64, 8, 4, 4, 1),
    tma(128, 256, 64, 8, 3, 2, 1),
    tma(128, 256, 64, 8, 4, 2, 0),
    tma(256, 128, 64, 8, 4, 2, 1),
    tma(256, 128, 64, 8, 3, 1, 1),
    tma(128, 128, 64, 4, 3, 1, 0),
    tma(128, 128, 64, 4, 3, 2, 2),
    tma(128, 128, 64, 8, 3, 1, 0),
    tma(128, 128, 64, 8, 5, 1, 1),
    tma(128, 256, 32, 8, 6, 1, 1),
    tma(128, 256, 64, 8, 4, 4, 1)._replace(group=16),
    tma(128, 256, 64, 8, 4, 4, 1)._replace(group=1),
    tma(128, 256, 64, 8, 4, 2, 1)._replace(tma_stores=False),
]
_HIDDEN_TMA = [
    tma(128, 128, 64, 8, 4, 2, 0),
    tma(128, 128, 64, 8, 4, 2, 0)._replace(load_early=True),
    tma(64, 128, 64, 4, 3, 2, 0)._replace(load_early=True),
    tma(128, 128, 64, 8, 5, 2, 1),
    tma(128, 128, 64, 8, 5, 4, 1),
    tma(128, 128, 64, 4, 3, 4, 0),
    tma(128, 128, 64, 4, 3, 8, 0),
    tma(128, 128, 64, 4, 3, 8, 0)._replace(pipeline_epilogue=True),
    tma(128, 128, 64, 8, 3, 8, 0),
    tma(128, 256, 64, 8, 4, 4, 0),
    tma(128, 256, 64, 8, 4, 8, 0),
    tma(128, 256, 64, 8, 4, 8, 1),
    tma(64, 128, 64, 4, 4, 2, 0),
    tma(64, 128, 64, 4, 3, 2, 0),
    tma(64, 256, 32, 4, 5, 8, 0),
    tma(128, 128, 64, 8, 4, 2, 0)._replace(tma_stores=False),
    tma(128, 128, 64, 4, 3, 8, 0)._replace(tma_stores=False),
    tma(128, 256, 64, 8, 4, 8, 0)._replace(tma_stores=False),
]
_WEIGHTS_TMA = [
    tma(128, 256, 64, 8, 4, 2, 1),
    tma(256, 128, 64, 8, 4, 2, 1),
    tma(128, 256, 64, 8, 4),
    tma(256, 128, 64, 8, 4),
    tma(128, 256, 64, 8, 3),
    tma(128, 128, 64, 4, 3),
    tma(128, 128, 64, 8, 3),
    tma(128, 128, 32, 4, 5),
    tma(128, 256, 32, 8, 7),
    tma(256, 128, 32, 8, 7),
    tma(128, 128, 128, 8, 3),
    tma(128, 256, 64, 8, 4)._replace(group=16),
    tma(256, 128, 64, 8, 4)._replace(group=4),
]
_POINTERS = [
    Tile(128, 128, 64, 8, 3, 2),
    Tile(128, 128, 32, 4, 4, 2),
    Tile(128, 256, 32, 8, 3, 4),
    Tile(128, 256, 64, 8, 3, 4),
    Tile(64, 128, 64, 4, 3, 2),
    Tile(64, 128, 32, 4, 4, 2),
]
# For the 99 kB of shared memory that sm_86, sm_89 and sm_120 have.
_SMALL_POINTERS = [
    Tile(128, 128, 32, 4, 4, 2),
    Tile(128, 128, 32, 8, 5, 2),
    Tile(128, 256, 32, 8, 3, 4),
    Tile(128, 64, 64, 4, 3),
    Tile(64, 128, 64, 4, 3, 2),
    Tile(64, 128, 32, 4, 4, 2),
]
_FEW_ROWS = [
    Tile(64, 32, 128, 4, 4),
    Tile(64, 32, 256, 4, 3),
    Tile(64, 64, 128, 4, 3),
    Tile(64, 64, 256, 4, 3),
    Tile(64, 128, 128, 4, 3),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 64, 4, 5),
    Tile(64, 64, 128, 4, 4, tma_loads=True),
    Tile(64, 128, 64, 4, 4, tma_loads=True),
]


def candidates(problem: Problem, stage: str) -> list[Tile]:
    """The default first. Those that do not fit the GPU, or spill much, are screened out later."""
    by_weights = stage in ("up_grad", "down_grad")
    roomy = problem.arch in HAS_227_KB
    if problem.rows <= 64 and not by_weights:
        tried = [tile for tile in _FEW_ROWS if roomy or not tile.tma_loads]
    elif not roomy or problem.element_bytes == 4 or problem.rows <= 64:
        tried = _POINTERS if roomy or problem.arch == 80 else _SMALL_POINTERS
    else:
        tried = _WEIGHTS_TMA if by_weights else _HIDDEN_TMA if stage == "hidden_grad" else _ROWS_TMA
    default = getattr(default_tiles(problem), stage)
    found = [default, *(shrink_to(problem, stage, tile) for tile in tried)]
    if not roomy:  # without TMA, a loop buffers all but one of its stages
        room = SHARED_BYTES.get(problem.arch, min(SHARED_BYTES.values())) // problem.element_bytes
        found = [tile for tile in found if (tile.stages - 1) * (tile.m + tile.n) * tile.k <= room]
    if stage == "up" and problem.element_bytes == 2 and problem.rows > 64:
        found.append(default._replace(round_singly=True, pieces=min(default.pieces, 2)))
    large_experts = (problem.arch, problem.element_bytes, problem.rows) == (90, 2, MOST_ROWS)
    if large_experts and stage in PLAIN_STAGES:
        found.append(default._replace(grouped_mm=True))
    return list(dict.fromkeys(found))
