"""What a transformers `Trainer`, or one of TRL's, needs for a model with MoE layers."""

import copy
import math
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from capmoe.core.checks import check_weight
from capmoe.integrations.transformers import checkpoints, settings_file
from capmoe.layers import totals
from capmoe.layers.balancing import update_choice_bias
from capmoe.layers.collection import collect
from capmoe.layers.model import layers_in, moe_layers
from capmoe.parallel import clip_grad_norm_

Trainer = TypeVar("Trainer")
Base: Any = object  # whichever trainer `_WithMoE` is mixed into


def prepare_trainer(trainer: Trainer, *, bias_rate: float = 1e-3) -> Trainer:
    """Make the trainer add the auxiliary loss, step the choice bias and log `metrics`; return it.

    It then also trains, saves and resumes a model whose experts are sharded. `bias_rate` is the
    rate of `update_choice_bias`; at 0 a bias stays as it is.
    """
    prepared: Any = trainer
    if not hasattr(prepared, "training_step"):
        raise TypeError(f"trainer must be a transformers Trainer, got {type(trainer).__name__}")
    for name, layer in moe_layers(prepared.model).items():
        if layer.balance_weight and layer.gate is None:
            raise ValueError(
                f"balance_weight needs a router's logits, and {name} is handed only its choices: "
                "convert with balance_weight=0"
            )
    if checkpoints.is_sharded(prepared.model) and "adafactor" in prepared.args.optim:
        raise ValueError("Adafactor cannot step sharded experts: choose another optim")
    if prepared.args.n_gpu > 1:
        raise ValueError("MoE layers do not run under nn.DataParallel: start with torchrun")
    prepared.bias_rate, prepared.moe_metrics = check_weight("bias_rate", bias_rate), []
    if not isinstance(trainer, _WithMoE):
        from transformers import TrainerCallback

        prepared.__class__ = type(type(trainer).__name__, (_WithMoE, type(trainer)), {})
        step_bias = {"on_optimizer_step": lambda *_, **__: prepared.step_choice_bias()}
        prepared.add_callback(type("ChoiceBiasCallback", (TrainerCallback,), step_bias))
    return trainer


class _WithMoE(Base):
    moe_metrics: list[dict[str, Tensor]]  # of each batch since the last log

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Adds to the loss that goes to backward, which the trainer has scaled by then."""
        backward = self.accelerator.backward

        def with_aux_loss(loss: Tensor, **options: Any) -> None:
            # Not generation, a reference pass, or a pass that an earlier backward has trained.
            calls = totals.of_the_latest_step(step.calls())
            calls = [each for each in calls if each.call.is_for_training and not each.call.finished]
            if calls:
                # Each layer's own would make a line of the log pages long.
                found = totals.metrics_of(calls).items()
                self.moe_metrics.append({key: v for key, v in found if key.count("/") == 1})
                # The mean over passes, since some trainers run the model on a batch in parts.
                passes = max(Counter(each.name for each in calls).values())
                aux_loss = totals.weighted_loss(calls, step.layers).to(loss.device)
                loss = loss + aux_loss / (passes * self.current_gradient_accumulation_steps)
            backward(loss, **options)

        with collect(self.model) as step:
            self.accelerator.backward = with_aux_loss
            try:
                return super().training_step(*args, **kwargs)
            finally:
                del self.accelerator.backward

    def step_choice_bias(self) -> None:
        if any(layer.choice_bias for layer in layers_in(self.model)) and self.bias_rate:
            update_choice_bias(self.model, self.bias_rate)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (seen := self.moe_metrics):
            for key in seen[-1]:
                logs[key] = (
                    torch.stack([each[key] for each in seen if key in each]).double().mean().item()
                )
            self.moe_metrics = []
        super().log(logs, *args, **kwargs)

    def _load_from_checkpoint(self, folder: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(folder, *args, **kwargs)
        self._load_biases(folder)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._load_biases(self.state.best_model_checkpoint)

    def _load_biases(self, folder: str) -> None:
        if (Path(folder) / settings_file.FILE).exists():
            settings_file.set_biases(self._base_model(), settings_file.read(folder))

    def _base_model(self) -> nn.Module:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._whole_state = None
        if checkpoints.is_sharded(self.model):
            state = self.model.state_dict().items()
            self._whole_state = {k: checkpoints.whole(t, self.args.should_save) for k, t in state}
        super().save_model(output_dir, *args, **kwargs)
        self._whole_state = None
        if self.args.should_save and self._base_model() is not self.model:
            # An adapter's checkpoint has no buffers, so it would lose the steps of the bias.
            folder = Path(output_dir or self.args.output_dir)
            settings_file.write(self._base_model(), folder, every_bias=True)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, getattr(self, "_whole_state", None) or state_dict)

    # The rest is for sharded experts.

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if model is not self.model or not checkpoints.is_sharded(model):
            return super()._wrap_model(model, *args, **kwargs)
        # accelerate would refuse DDP for a model with DTensors. This gives it mixed precision.
        self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        if not kwargs.get("training", True):
            return model
        unused = bool(self.args.ddp_find_unused_parameters)
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        for group in list(optimizer.param_groups) if checkpoints.is_sharded(self.model) else ():
            sharded = [each for each in group["params"] if hasattr(each, "device_mesh")]
            if 0 < len(sharded) < len(group["params"]):  # a fused step cannot mix the two kinds
                group["params"] = [p for p in group["params"] if not hasattr(p, "device_mesh")]
                optimizer.add_param_group(group | {"params": sharded})
        return optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if not checkpoints.is_sharded(model):
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm or math.inf)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and checkpoints.is_sharded(model):
            grad_norm = self._clip_grad_norm(model)
        return super()._get_grad_norm(model, grad_norm=grad_norm)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not checkpoints.is_sharded(self.model):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        saved, keep = self.optimizer.state_dict(), self.args.should_save
        saved["state"] = {
            number: {name: checkpoints.whole(value, keep) for name, value in state.items()}
            for number, state in saved["state"].items()
        }
        if keep:
            torch.save(saved, Path(output_dir, "optimizer.pt"))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        path = Path(checkpoint or "", "optimizer.pt")
        if checkpoint is None or not checkpoints.is_sharded(self.model) or not path.exists():
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # The Trainer would load all of it onto each GPU. Mapped, a rank reads only its own share.
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for number, state in saved["state"].items():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == weights[number].shape:
                    state[name] = checkpoints.sharded_like(weights[number], value)
        self.optimizer.load_state_dict(copy.deepcopy(saved))  # a copy lets go of the file
        self.lr_scheduler.load_state_dict(torch.load(path.with_name("scheduler.pt")))
