"""What a transformers `Trainer`, or one of TRL's, needs for a model with MoE layers."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from capmoe.core.checks import check_weight
from capmoe.core.stats import Stats
from capmoe.integrations.transformers import (
    adapters,
    checkpoints,
    folders,
    loading,
    objectives,
    settings,
)
from capmoe.integrations.transformers.sharded_trainer import WithShardedExperts
from capmoe.layers import totals
from capmoe.layers.balancing import DEFAULT_RATE, global_batch, step_biases
from capmoe.layers.collection import collect
from capmoe.layers.model import layers_in, moe_layers
from capmoe.parallel import sum_stats

Trainer = TypeVar("Trainer")


def prepare_trainer(trainer: Trainer, *, bias_rate: float | None = None) -> Trainer:
    """Make the trainer add the auxiliary loss, step the choice bias and log `metrics`; return it.

    It then also trains, saves and resumes a model whose experts are sharded. `bias_rate` is the
    rate of `update_choice_bias`, for every layer. By default a frozen router's bias stays as it is,
    and any other moves at 0.001.
    """
    prepared: Any = trainer
    if not hasattr(prepared, "training_step"):
        raise TypeError(f"trainer must be a transformers Trainer, got {type(trainer).__name__}")
    moe_layers(prepared.model)
    if checkpoints.is_sharded(prepared.model) and "adafactor" in prepared.args.optim:
        raise ValueError("Adafactor cannot step sharded experts: choose another optim")
    if prepared.args.n_gpu > 1:
        raise ValueError("MoE layers do not run under nn.DataParallel: start with torchrun")
    prepared.bias_rate = None if bias_rate is None else check_weight("bias_rate", bias_rate)
    if hasattr(prepared, "ref_model") and objectives.align_reference(prepared, bool(bias_rate)):
        prepared.reference_is_a_copy = True
    objectives.take_over_balancing(prepared)
    prepared.moe_log = _Log()
    if not isinstance(trainer, _WithMoE):
        from transformers import TrainerCallback

        prepared.__class__ = type(type(trainer).__name__, (_WithMoE, type(trainer)), {})
        events = {
            "on_step_begin": lambda *_, **__: prepared.begin_step(),
            "on_optimizer_step": lambda *_, **__: prepared.step_choice_bias(),
        }
        prepared.add_callback(type("ChoiceBiasCallback", (TrainerCallback,), events))
    return trainer


class _Log:
    """The batches since the last line of the log."""

    def __init__(self) -> None:
        self.stats: Stats | None = None
        self.values: dict[str, list[Tensor]] = {}

    def add(self, values: dict[str, Tensor], stats: Stats | None = None) -> None:
        for key, value in values.items():
            self.values.setdefault(key, []).append(value.detach())
        if stats is not None:
            self.stats = stats if self.stats is None else self.stats + stats

    def line(self) -> dict[str, float]:
        """Over all ranks, each of which calls this: rates of the summed counts, and else means."""
        if (stats := self.stats) is None:
            return {}
        device = stats.load.device
        means = torch.stack(
            [torch.stack(v).double().mean().to(device) for v in self.values.values()]
        )
        if dist.is_initialized():
            dist.all_reduce(means)
            means, stats = means / dist.get_world_size(), sum_stats(stats)
        rates = {f"moe/{key}": rate.item() for key, rate in totals.rates(stats).items()}
        return dict(zip(self.values, means.tolist(), strict=True)) | rates


class _WithMoE(WithShardedExperts):
    moe_log: _Log
    reference_is_a_copy = False
    adapter_record: settings.Record | None = None

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Adds to the loss that goes to backward, which the trainer has scaled by then."""
        backward = self.accelerator.backward

        def with_aux_loss(loss: Tensor, **options: Any) -> None:
            # Not generation, a reference pass, or a pass that an earlier backward has trained.
            calls = totals.calls_of_step(step.calls(), "backward")
            if calls:
                found = {}
                if ours := [each for each in calls if each.layer.has_logits]:
                    # The mean over passes, since some trainers run the model on a batch in parts.
                    passes = max(Counter(each.name for each in ours).values())
                    aux_loss = totals.weighted_loss(ours, step.layers).to(loss.device) / passes
                    loss = loss + aux_loss / self.current_gradient_accumulation_steps
                    found["moe/aux_loss"] = aux_loss
                # Each layer's own would make a line of the log pages long.
                found |= {k: v for k, v in totals.metrics_of(calls).items() if k.count("/") == 1}
                self.moe_log.add(found, totals.summed_stats(calls))
            backward(loss, **options)

        def note_its_own_loss(_model: Any, _inputs: Any, outputs: Any) -> None:
            if isinstance(own := getattr(outputs, "aux_loss", None), Tensor):
                self.moe_log.add({"moe/balance_loss": own})

        with (
            collect(self.model) as step,
            objectives.with_one_balance_loss(self),
            self.model.register_forward_hook(note_its_own_loss),
        ):
            self.accelerator.backward = with_aux_loss
            try:
                return super().training_step(*args, **kwargs)
            finally:
                del self.accelerator.backward

    def begin_step(self) -> None:
        self.open_step.close()
        if any(layer.balance == "global" for layer in layers_in(self.model)):
            self.open_step.enter_context(global_batch(self.model))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as self.open_step:
            return super().train(*args, **kwargs)

    def step_choice_bias(self) -> None:
        layers, rate = moe_layers(self.model), self.bias_rate
        layers = {name: layer for name, layer in layers.items() if layer.choice_bias}
        if rate is None:
            layers = {name: x for name, x in layers.items() if objectives.trains_its_router(x)}
            rate = DEFAULT_RATE
        if layers and rate:
            step_biases(layers, rate, None)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= self.moe_log.line()
            self.moe_log = _Log()
        super().log(logs, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Every rank comes here, as describing sharded weights needs. One goes on to `_save`."""
        base = adapters.base_of(self.model)
        self.adapter_record = None if base is self.model else adapters.describe(base)
        super().save_model(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save and self.adapter_record is not None:
            folder = Path(output_dir or self.args.output_dir)
            adapters.add_record(self.model, folder, self.adapter_record)

    def _load_from_checkpoint(self, folder: str, *args: Any, **kwargs: Any) -> None:
        loaded_from = getattr(getattr(self.model, "config", None), "name_or_path", "")
        if self.reference_is_a_copy and Path(loaded_from).resolve() == Path(folder).resolve():
            raise ValueError(
                f"the policy was loaded from {folder}, so its reference would be that and not the "
                "policy at step 0: build the policy as at first, and resume from the checkpoint"
            )
        with self._loading(folder):
            super()._load_from_checkpoint(folder, *args, **kwargs)
            # Beside a second adapter, such as TRL's reference, transformers 5.17 skips the first.
            if len(getattr(self.model, "peft_config", ())) > 1 and adapters.record_in(Path(folder)):
                is_active = "default" in self.model.active_adapters
                self.model.load_adapter(folder, "default", is_trainable=is_active)

    def _load_best_model(self) -> None:
        with self._loading(self.state.best_model_checkpoint):
            super()._load_best_model()

    @contextlib.contextmanager
    def _loading(self, folder: str) -> Iterator[None]:
        """An adapter's weights have no bias and no experts, and none say what was calibrated."""
        records, base = folders.records_of(Path(folder)), adapters.base_of(self.model)
        if records and adapters.record_in(Path(folder)):
            # By the orders alone, since the adapter may bring routers of its own.
            layers, record = settings.named_layers(base), settings.without(records[0], "router")
            loading.move_experts(base, layers, settings.configs_for(base, layers, {}, record)[1])
        yield
        if records:
            settings.set_state(base, records[0])

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        for weight, state in self.optimizer.state.items() if checkpoint else ():
            if getattr(state.get("exp_avg"), "shape", weight.shape) != weight.shape:
                raise ValueError(  # a fused step would write out of bounds
                    f"the optimizer in {checkpoint} is for parameters in another order: build the "
                    "model as it was first built, and resume from the checkpoint"
                )
