"""How a grouped matmul is tiled, and what that choice depends on."""

from typing import NamedTuple

from capmoe.core.records import ExpertWeights
from capmoe.kernels.device import cdiv, current_gpu, next_power_of_2

MOST_ROWS = 1024


class Tile(NamedTuple):
    """One matmul's [m, n] accumulator, the inner step k, and how the work is issued."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    pieces: int = 1  # column ranges that the epilogue takes one after another
    persistent: int = 0  # programs on each multiprocessor; 0 launches one for each tile
    tma_loads: bool = False  # the main loop's weights and packed rows
    tma_stores: bool = False  # all that the epilogue reads and writes
    group: int = 8  # rows of tiles that are walked together
    load_early: bool = False  # hidden_grad reads the pre-activations before its main loop
    grouped_mm: bool = False  # torch's grouped_mm takes the stage, for the operands that it can
    pipeline_epilogue: bool = False  # hidden_grad loads later pieces while it computes one
    round_singly: bool = False  # up rounds its pre-activations one at a time, and not in pairs

    def checked(self) -> "Tile":
        if not all(isinstance(value, int) and value >= 0 for value in self):
            raise ValueError(f"a tile's fields must be whole numbers, got {self}")
        sizes = (self.m // 16, self.n // 16, self.k // 16, self.m, self.n, self.k)
        if any(size.bit_count() != 1 for size in (*sizes, self.warps, self.pieces)):
            raise ValueError(f"a tile's sizes must be powers of two from 16 up, got {self}")
        if min(self.stages, self.group) < 1:
            raise ValueError(f"a tile's stages and group must be at least 1, got {self}")
        return self


class MatmulTiles(NamedTuple):
    up: Tile
    down: Tile
    hidden_grad: Tile
    input_grad: Tile
    up_grad: Tile
    down_grad: Tile


class Problem(NamedTuple):
    """All that the choice of tiles depends on."""

    arch: int
    element_bytes: int
    d_model: int
    d_hidden: int
    num_experts: int
    activation: str
    bias: bool
    rows: int  # an expert's mean, rounded up to a power of two between 16 and MOST_ROWS

    @staticmethod
    def of(weights: ExpertWeights, num_rows: int, activation: str) -> "Problem":
        num_experts, d_model, d_hidden = weights.sizes(activation)
        rows = next_power_of_2(cdiv(num_rows, num_experts))
        return Problem(
            current_gpu().arch,
            weights.down.element_size(),
            d_model,
            d_hidden,
            num_experts,
            activation,
            weights.down_bias is not None,
            min(max(rows, 16), MOST_ROWS),
        )
