"""Each matmul kernel alone, on operands of a given shape."""

from collections.abc import Callable

import torch
from torch import Tensor

from capmoe.bench.shapes import Shape
from capmoe.kernels.hidden_grad import hidden_grad
from capmoe.kernels.project import project
from capmoe.kernels.tiling import Problem, Tile
from capmoe.kernels.up import up
from capmoe.kernels.weight_grad import weight_grad
from capmoe.ops.routing import route_logits
from capmoe.options import route_options
from capmoe.records import ExpertNeeds, ExpertWeights, Routed

ACTIVATION = "swiglu"


class Stages:
    """With `fill=False` the operands are never touched, which is enough to compile."""

    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype, fill: bool) -> None:
        def new(*size: int, std: float = 1.0) -> Tensor:
            tensor = torch.empty(size, device=device, dtype=dtype)
            return tensor.normal_(std=std) if fill else tensor

        num_tokens, d, h, num_experts, top_k = shape
        options = route_options(num_experts, top_k, (num_experts, 1), 0, None, "score")
        logits = torch.randn(num_tokens, num_experts, device=device)
        routed = (
            route_logits(logits, None, options, "torch") if fill else Routed.empty(logits, options)
        )
        self.gates, self.plan = routed.gates, routed.plan
        self.x = new(num_tokens, d)
        self.hidden, self.pre = new(num_tokens * top_k, h), new(num_tokens * top_k, 2 * h)
        self.weights = ExpertWeights(
            new(num_experts, 2 * h, d, std=d**-0.5), new(num_experts, d, h, std=h**-0.5), None, None
        )
        self.problem = Problem.of(self.weights, self.plan, ACTIVATION)

    def run(self, stage: str, tile: Tile) -> list[Tensor]:
        x, plan, weights = self.x, self.plan, self.weights
        calls: dict[str, Callable[[], list[Tensor]]] = {
            "up": lambda: list(up(x, weights, plan, ACTIVATION, True, tile)),
            "down": lambda: [project(self.hidden, weights.down, None, plan, True, tile)],
            "hidden_grad": lambda: self._hidden_grad(tile),
            "input_grad": lambda: [project(self.pre, weights.up, None, plan, False, tile)],
            "up_grad": lambda: [weight_grad(x, self.pre, plan, False, tile)],
            "down_grad": lambda: [weight_grad(x, self.hidden, plan, True, tile)],
        }
        return calls[stage]()

    def _hidden_grad(self, tile: Tile) -> list[Tensor]:
        needs = ExpertNeeds(True, True, True, True, False, False)
        grads = hidden_grad(
            self.x, self.gates, self.pre, self.weights.down, self.plan, ACTIVATION, needs, tile
        )
        return [grad for grad in grads if grad is not None]
