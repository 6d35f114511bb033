"""The built-in task: predict a field from points that lie in clusters on a 2-D map."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capmoe import MoE, Routing, aux_loss
from capmoe.sweep.task import Run, Task

BALANCE_WEIGHTS = {"balanced": 1.0, "collapsed": 0.0}
# Each row is a cluster's x, y, standard deviation and share of the points. The shares are uneven,
# so a balanced router has to split clusters.
CLUSTERS = torch.tensor(
    [
        [-1.1, 0.7, 0.34, 0.34],
        [0.9, 1.0, 0.28, 0.22],
        [1.3, -0.6, 0.25, 0.18],
        [-0.1, -1.2, 0.22, 0.16],
        [-1.4, -0.9, 0.16, 0.10],
    ]
)
HELD_OUT_SEED = 2**31  # no run has a seed this large


@dataclass(frozen=True, kw_only=True)
class Config:
    batch_size: int = 256
    num_experts: int = 8
    d_model: int = 16
    d_hidden: int = 16
    steps: int = 160
    learning_rate: float = 0.01
    held_out_batches: int = 128


class FieldModel(nn.Module):
    def __init__(self, config: Config, capacity_factor: float | None, balance_weight: float):
        super().__init__()
        self.embed = nn.Linear(2, config.d_model)
        self.moe = MoE(
            config.d_model,
            config.d_hidden,
            config.num_experts,
            top_k=1,
            capacity_factor=capacity_factor,
            balance_weight=balance_weight,
            activation="gelu",
        )
        self.head = nn.Linear(config.d_model, 1)

    def forward(self, points: Tensor) -> Tensor:
        """Return the mean squared error on `points` [T, 2]."""
        x = self.embed(points)
        field = torch.sin(2 * points[:, 0]) * torch.cos(2 * points[:, 1])
        return F.mse_loss(self.head(x + self.moe(x)).squeeze(-1), field)


def _sample(count: int, generator: torch.Generator | None = None) -> Tensor:
    """The draws are independent, so a cluster's share varies between batches, as real load does."""
    chosen = CLUSTERS[torch.multinomial(CLUSTERS[:, 3], count, True, generator=generator)]
    return chosen[:, :2] + chosen[:, 2:3] * torch.randn(count, 2, generator=generator)


def _train(config: Config, run: Run) -> FieldModel:
    model = FieldModel(config, run.capacity_factor, BALANCE_WEIGHTS[run.variant])
    optimizer = torch.optim.Adam(model.parameters(), config.learning_rate, fused=True)
    for step in run.steps(config.steps, model, optimizer):
        # The rate decays to zero, so the last steps average the load over many batches.
        optimizer.param_groups[0]["lr"] = config.learning_rate * (1 - step / config.steps) ** 2
        optimizer.zero_grad()
        loss = model(_sample(config.batch_size))
        (loss + aux_loss(model)).backward()
        optimizer.step()
        run.log(model, loss)
    return model


def _token_map(model: FieldModel, points: Tensor) -> tuple[Tensor, Routing]:
    return points, model.moe(model.embed(points), return_routing=True)[1]


def task(config: Config | None = None) -> Task:
    config = config or Config()
    generator = torch.Generator().manual_seed(HELD_OUT_SEED)
    return Task(
        name="Clusters on a map",
        train=lambda run: _train(config, run),
        held_out=[_sample(config.batch_size, generator) for _ in range(config.held_out_batches)],
        variants=tuple(BALANCE_WEIGHTS),
        # 1.1875 gives C = 38, the largest buffer that costs at most 1.2.
        factors=(0.5, 1.0, 1.1875, 1.5),
        seeds=3,
        settings={**asdict(config), "balance_weights": BALANCE_WEIGHTS},
        token_map=_token_map,
    )
