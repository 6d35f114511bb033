"""Run each matmul stage of the experts by itself, with any tile."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from capmoe.bench.baselines import swiglu
from capmoe.bench.shapes import Shape
from capmoe.core.config import route_options
from capmoe.core.records import ExpertNeeds, ExpertWeights, Routed, RouteInputs
from capmoe.kernels.experts.hidden_grad import hidden_grad
from capmoe.kernels.experts.project import project
from capmoe.kernels.experts.up import up
from capmoe.kernels.experts.weight_grad import weight_grad
from capmoe.kernels.tiles.matmul import Problem, Tile
from capmoe.ops.routing import route_logits
from capmoe.reference import grouped_linear, linear_weight_grads

ACTIVATION = "swiglu"
FORWARD_STAGES = ("up", "down")


class Stages:
    """The stages' operands. With `fill=False` they are uninitialised, which suits compiling."""

    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype, fill: bool) -> None:
        def new(*size: int, std: float = 1.0) -> Tensor:
            tensor = torch.empty(size, device=device, dtype=dtype)
            return tensor.normal_(std=std) if fill else tensor

        num_tokens, d, h, num_experts, top_k = self.shape = shape
        self.options = route_options(num_experts, top_k, None)
        self.logits = torch.randn(num_tokens, num_experts, device=device)
        routed = Routed.empty(self.logits, num_experts, self.options)
        if fill:
            routed = route_logits(self.logits, RouteInputs(), self.options, "torch")
        self.gates, self.plan = routed.gates, routed.plan
        self.grad_dtype = dtype  # the weights' gradients have this dtype
        self.x = new(num_tokens, d)
        self.hidden, self.pre = new(num_tokens * top_k, h), new(num_tokens * top_k, 2 * h)
        self.weights = ExpertWeights(
            new(num_experts, 2 * h, d, std=d**-0.5), new(num_experts, d, h, std=h**-0.5), None, None
        )
        self.problem = Problem.of(self.weights, num_tokens * top_k, ACTIVATION)

    def uneven(self) -> "Stages":
        """A copy in which the first expert has no tokens, and the unused rows hold NaN."""
        logits, other = self.logits.clone(), copy.copy(self)
        if self.shape.num_experts > 1:
            logits[:, 0] = -torch.inf
        logits[1::7] = -torch.inf
        routed = route_logits(logits, RouteInputs(), self.options, "torch")
        other.gates, other.plan = routed.gates.nan_to_num(), routed.plan
        unused = (other.plan.assignment_of_row < 0)[:, None]
        other.hidden = self.hidden.masked_fill(unused, torch.nan)
        other.pre = self.pre.masked_fill(unused, torch.nan)
        return other

    def run(self, stage: str, tile: Tile) -> list[Tensor]:
        x, plan, weights, keeps_pre = self.x, self.plan, self.weights, not self.shape.decoding
        grad_dtype = self.grad_dtype
        calls: dict[str, Callable[[], list[Tensor]]] = {
            "up": lambda: list(up(x, weights, plan, ACTIVATION, keeps_pre, tile))[: 1 + keeps_pre],
            "down": lambda: [project(self.hidden, weights.down, None, plan, True, tile)],
            "hidden_grad": lambda: self._hidden_grad(tile),
            "input_grad": lambda: [project(self.pre, weights.up, None, plan, False, tile)],
            "up_grad": lambda: [weight_grad(x, self.pre, plan, False, tile, grad_dtype)],
            "down_grad": lambda: [weight_grad(x, self.hidden, plan, True, tile, grad_dtype)],
        }
        return calls[stage]()

    def results(self, stage: str, tile: Tile) -> list[Tensor]:
        """The outputs of `run`, without the parts that may differ between two correct tiles."""
        used = int(self.plan.offsets[-1])
        outputs = [out[:used] if out.dim() == 2 else out for out in self.run(stage, tile)]
        if stage == "hidden_grad":  # each column of tiles writes a partial sum for the gates
            outputs[-1] = outputs[-1].sum(1)
        return outputs

    def expected(self, stage: str) -> list[Tensor]:
        """The reference for `results`, computed with the torch backend's matmuls."""
        offsets, weights = self.plan.offsets, self.weights
        assignments = self.plan.assignment_of_row[: int(offsets[-1])].long()
        x, gates = self.x[assignments // self.shape.top_k], self.gates.flatten()[assignments, None]
        hidden, pre = self.hidden[: len(x)], self.pre[: len(x)]

        def matmul(rows: Tensor, weight: Tensor, inputs_first: bool) -> Tensor:
            return grouped_linear(rows, weight, None, offsets, inputs_first)

        if stage == "up":
            pre = matmul(x, weights.up, False)
            return [swiglu(pre.float()), pre][: 1 if self.shape.decoding else 2]
        if stage == "hidden_grad":
            product = matmul(x, weights.down, True).float()
            hidden = swiglu(pre := pre.float().requires_grad_())
            (d_pre,) = torch.autograd.grad(hidden, pre, product * gates)
            return [d_pre, hidden.detach() * gates, (product * hidden.detach()).sum(1)]
        if stage == "down":
            return [matmul(hidden, weights.down, False)]
        if stage == "input_grad":
            return [matmul(pre, weights.up, True)]
        left, right = (pre, x) if stage == "up_grad" else (x, hidden)
        return linear_weight_grads(left, right, offsets, False, self.grad_dtype, True, False)

    def _hidden_grad(self, tile: Tile) -> list[Tensor]:
        needs = ExpertNeeds(True, True, True, True, False, False)
        grads = hidden_grad(
            self.x, self.gates, self.pre, self.weights.down, self.plan, ACTIVATION, needs, tile
        )
        return [grad for grad in grads if grad is not None]
