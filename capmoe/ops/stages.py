"""What a backend is. The packages `capmoe.reference` and `capmoe.kernels` are the two."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import (
    Choices,
    ExpertNeeds,
    ExpertWeights,
    Routed,
    RoutedGrads,
    RoutedSaved,
    RowPlan,
)


class Stages(Protocol):
    """Every tensor is contiguous, and no stage changes its inputs."""

    def route_forward(
        self,
        logits: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        options: RouteOptions,
        forced: Tensor | None,
        /,
    ) -> Routed: ...

    def assign_choices(
        self, choices: Choices, mask: Tensor | None, num_experts: int, options: RouteOptions, /
    ) -> Routed: ...

    def route_backward(
        self, grads: RoutedGrads, saved: RoutedSaved, options: RouteOptions, /
    ) -> Tensor: ...

    def experts_forward(
        self,
        x: Tensor,
        gates: Tensor,
        weights: ExpertWeights,
        plan: RowPlan,
        activation: str,
        keep: bool,
        /,
    ) -> tuple[Tensor, Tensor]: ...

    def pre_activations(
        self, x: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str, /
    ) -> Tensor:
        """The bits that `experts_forward` would have kept."""

    def experts_backward(
        self,
        grad: Tensor,
        x: Tensor,
        gates: Tensor,
        saved: Tensor,
        weights: ExpertWeights,
        plan: RowPlan,
        activation: str,
        needs: ExpertNeeds,
        weight_dtype: torch.dtype,
        /,
    ) -> list[Tensor]: ...

    def grouped_linear(
        self,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor,
        inputs_first: bool,
        /,
    ) -> Tensor: ...

    def linear_weight_grads(
        self,
        grad: Tensor,
        rows: Tensor,
        offsets: Tensor,
        inputs_first: bool,
        dtype: torch.dtype,
        weight: bool,
        bias: bool,
        /,
    ) -> list[Tensor]: ...

    def combine_rows(
        self, rows: Tensor, gates: Tensor | None, row_of_assignment: Tensor, /
    ) -> Tensor: ...


class TritonStages(Stages, Protocol):
    def check_runs_on(self, device: torch.device, /) -> None: ...

    def decode(
        self,
        x: Tensor,
        logits: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        weights: ExpertWeights,
        options: RouteOptions,
        activation: str,
        /,
    ) -> tuple[Tensor, Callable[[], Routed]] | None: ...

    def multiply_quantized(self, x: Tensor, packed: Tensor, type_name: str, /) -> Tensor: ...
