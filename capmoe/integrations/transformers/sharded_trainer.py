"""The part of a prepared trainer that trains, saves and resumes sharded experts."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.ranks import writing_together
from capmoe.integrations.transformers import checkpoints
from capmoe.parallel import clip_grad_norm_

Base: Any = object  # whichever trainer this is mixed into


class WithShardedExperts(Base):
    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if not checkpoints.is_sharded(self.model):
            super().save_model(*args, **kwargs)
            return
        state = self.model.state_dict().items()
        self._whole_state: Any = {k: checkpoints.whole(t, self.args.should_save) for k, t in state}
        with writing_together():
            super().save_model(*args, **kwargs)
        self._whole_state = None

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, getattr(self, "_whole_state", None) or state_dict)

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
        with writing_together():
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
