"""Replaying a rollout's routing in the passes of TRL's `GRPOTrainer`."""

import torch
from torch import Tensor, nn
from transformers import Trainer

from capmoe.layers.collection import collect
from capmoe.layers.model import moe_layers, replay


def replay_rollouts(trainer: Trainer) -> None:
    if "GRPOTrainer" not in [kind.__name__ for kind in type(trainer).__mro__]:
        raise TypeError(f"replay=True needs TRL's GRPOTrainer, got {type(trainer).__name__}")
    engines = ("use_vllm", "use_transformers_continuous_batching", "rollout_func")
    for option in (*engines, "tools", "environment_factories"):
        if getattr(trainer, option, None):
            raise ValueError(f"replay=True cannot get the routes of a rollout that uses {option}")
    for name, layer in moe_layers(trainer.model).items():
        layer.require_logits("replay", name)
    if not isinstance(trainer, _Replaying):
        trainer.__class__ = type(type(trainer).__name__, (_Replaying, type(trainer)), {})


class _Replaying(Trainer):
    """Routes are [batch, position, layers, k], and are shuffled and split with TRL's batch."""

    pending_routes: Tensor | None = None  # those of the rows that the next scoring pass will run

    def _generate_single_turn(self, *args: object, **kwargs: object) -> object:
        with collect(self.model) as rollout:
            completions = super()._generate_single_turn(*args, **kwargs)
        self.routes = torch.stack([ids.short() for ids in rollout.choices.values()], -2)
        # If the weights will move, TRL scores the old policy next. The reference is not replayed.
        passes = self.args.steps_per_generation * self.num_iterations
        if self.args.gradient_accumulation_steps % passes:
            self.pending_routes = self.routes
        return completions

    def _generate_and_score_completions(self, inputs: object) -> dict[str, Tensor]:
        return super()._generate_and_score_completions(inputs) | {"routes": self.routes}

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        self.pending_routes = inputs["routes"]
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        def replayed(input_ids: Tensor, **inputs: object) -> object:
            assert self.pending_routes is not None
            routes, rest = self.pending_routes.tensor_split([len(input_ids)])
            self.pending_routes = rest if len(rest) else None
            missing = input_ids.shape[1] - routes.shape[1]  # TRL pads and trims the completions
            with replay(self.model, nn.functional.pad(routes, (0, 0, 0, 0, 0, missing), value=-1)):
                return model(input_ids=input_ids, **inputs)

        run = model if self.pending_routes is None else replayed
        return super()._get_per_token_logps_and_entropies(run, *args, **kwargs)
