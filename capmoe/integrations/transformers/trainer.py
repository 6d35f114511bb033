"""What a transformers `Trainer`, or one of TRL's, needs for a model with MoE layers."""

import contextlib
import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from capmoe.core.checks import check_weight
from capmoe.core.config import OPTIONS
from capmoe.core.ranks import writing_together
from capmoe.core.stats import Stats
from capmoe.integrations.transformers import loading, saving, settings
from capmoe.integrations.transformers.hooks import is_trainable
from capmoe.integrations.transformers.modules import balance_weight_for, origin_of
from capmoe.integrations.transformers.saving import base_of, is_sharded
from capmoe.layers import totals
from capmoe.layers.balancing import DEFAULT_RATE, global_batch, step_biases
from capmoe.layers.collection import collect
from capmoe.layers.model import layers_in, moe_layers, padding_mask
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS, active_router
from capmoe.parallel import clip_grad_norm_, sum_stats

if TYPE_CHECKING:
    from transformers import Trainer
else:  # it is slow to import, and the mixins below get their real base in `prepare_trainer`
    Trainer = object

SomeTrainer = TypeVar("SomeTrainer", bound="Trainer")


def prepare_trainer(
    trainer: SomeTrainer, *, bias_rate: float | None = None, replay: bool = False
) -> SomeTrainer:
    """Make the trainer add the auxiliary loss, step the choice bias and log `metrics`; return it.

    It then also trains, saves and resumes a model whose experts are sharded. `bias_rate` is the
    rate of `update_choice_bias`, for every layer. By default a frozen router's bias stays as it is,
    and any other moves at 0.001. With `replay`, a GRPOTrainer trains on its rollouts' experts.
    """
    if not hasattr(trainer, "training_step"):
        raise TypeError(f"trainer must be a transformers Trainer, got {type(trainer).__name__}")
    moe_layers(trainer.model)  # this raises if there are none
    if is_sharded(trainer.model) and "adafactor" in trainer.args.optim:
        raise ValueError("Adafactor cannot step sharded experts: choose another optim")
    if trainer.args.n_gpu > 1:
        raise ValueError("MoE layers do not run under nn.DataParallel: start with torchrun")
    if replay:
        from capmoe.integrations.transformers.grpo import replay_rollouts

        replay_rollouts(trainer)
    trainer.bias_rate = None if bias_rate is None else check_weight("bias_rate", bias_rate)
    if hasattr(trainer, "ref_model"):
        _align_reference(trainer)
    _replace_trl_balance_loss(trainer)
    trainer.moe_values, trainer.moe_stats = defaultdict(list), None
    if not isinstance(trainer, _MoETrainer):
        from transformers import TrainerCallback

        trainer.__class__ = type(type(trainer).__name__, (_MoETrainer, type(trainer)), {})
        events = {
            "on_step_begin": lambda *_, **__: trainer.begin_step(),
            "on_optimizer_step": lambda *_, **__: trainer.step_choice_bias(),
            "on_step_end": lambda *_, **__: trainer.sync_reference_bias(),
        }
        trainer.add_callback(type("ChoiceBiasCallback", (TrainerCallback,), events))
    return trainer


def _needs_model_balance_loss(model: nn.Module) -> bool:
    """If every block keeps its own router, capmoe has no logits, and transformers' loss is used."""
    layers = layers_in(model)
    return not any(x.has_logits for x in layers) and any(x.balance_weight for x in layers)


def _replace_trl_balance_loss(trainer: Trainer) -> None:
    """TRL adds transformers' balance loss. If the layers have their own, they take its weight."""
    layers = layers_in(trainer.model)
    with_logits = [layer for layer in layers if layer.has_logits]
    coefficient = getattr(trainer.args, "router_aux_loss_coef", None)
    if hasattr(trainer, "aux_loss_enabled") and (with_logits or coefficient is None):
        trainer.aux_loss_enabled &= _needs_model_balance_loss(trainer.model)
    if coefficient is None:
        return
    weights = {x: balance_weight_for(coefficient, x.top_k, len(layers)) for x in with_logits}
    for layer, weight in weights.items():
        from_config = origin_of(layer).config_options
        default = from_config.get("balance_weight", OPTIONS["balance_weight"].default)
        if layer.balance_weight not in (weight, default):
            raise ValueError(
                f"the trainer has router_aux_loss_coef={coefficient}, and the layers have "
                f"balance_weight={layer.balance_weight}: give only one of them"
            )
    for layer, weight in weights.items():
        layer.balance_weight = weight


@contextlib.contextmanager
def _one_balance_loss(trainer: Trainer) -> Iterator[None]:
    """A model adds its own balance loss if its config has `output_router_logits`."""
    model = base_of(trainer.model)
    config = model.config.get_text_config() if hasattr(model, "config") else None
    if config is None or not hasattr(config, "output_router_logits"):
        yield
        return
    before, trl_adds_it = config.output_router_logits, hasattr(trainer, "aux_loss_enabled")
    config.output_router_logits = _needs_model_balance_loss(model) and not trl_adds_it
    try:
        yield
    finally:
        config.output_router_logits = before


def _trains_router(layer: MoE) -> bool:
    """LoRA on the router does not count, since moving the bias would change the frozen base."""
    return is_trainable(active_router(layer.gate) or layer.gate)


def _align_reference(trainer: Trainer) -> None:
    """Make the reference of a DPO or GRPO trainer equal to its policy at step 0."""
    kind, policy, reference = type(trainer).__name__, trainer.model, trainer.ref_model
    for layer in layers_in(policy) + ([] if reference is None else layers_in(reference)):
        if not all(layer.routing.resolve(training).dropless for training in (True, False)):
            raise ValueError(
                f"a {kind} compares the log-probabilities of two passes, and under a capacity "
                "those depend on the rest of the batch: make the model dropless with "
                "convert(model), and choose a capacity after training"
            )
    base = base_of(policy)
    if reference is None:
        frozen = (layer.choice_bias and not _trains_router(layer) for layer in layers_in(policy))
        if trainer.bias_rate and base is not policy and any(frozen):
            raise ValueError(
                f"a {kind}'s reference is the model without its adapter, and bias_rate would "
                "change that: leave bias_rate out, or put the routers in modules_to_save"
            )
        # To tune an adapter further, TRL copies its parameters to one named "ref", but no buffer.
        for module in policy.modules():
            copies = getattr(module, "modules_to_save", None)
            if isinstance(copies, nn.ModuleDict) and "ref" in copies and "default" in copies:
                for name, buffer in copies["default"].named_buffers():
                    copies["ref"].get_buffer(name).copy_(buffer)
        return
    reference = trainer.accelerator.unwrap_model(reference)
    if layers_in(reference) or reference.config.name_or_path != base.config.name_or_path:
        return
    # TRL has loaded the policy's checkpoint again, without capmoe and without any later change.
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(policy):
        raise ValueError(
            f"the {kind} has loaded its reference without capmoe's changes, and a sharded policy "
            "cannot be copied: pass a ref_model that was built as the policy was"
        )
    # The reference changes in place, since the trainer and its callbacks already hold it.
    for name, child in copy.deepcopy(dict(base.named_children()), {id(base): reference}).items():
        setattr(reference, name, child)
    reference.requires_grad_(False).eval()
    trainer.reference_is_a_copy = True


def _log_line(values: dict[str, list[Tensor]], stats: Stats) -> dict[str, float]:
    """The values' means and the summed counts' rates, over all ranks. Every rank calls this."""
    device = stats.load.device
    means = torch.stack([torch.stack(v).double().mean().to(device) for v in values.values()])
    if dist.is_initialized():
        dist.all_reduce(means)
        means, stats = means / dist.get_world_size(), sum_stats(stats)
    rates = {f"moe/{key}": rate.item() for key, rate in totals.rates(stats).items()}
    return dict(zip(values, means.tolist(), strict=True)) | rates


class _ShardedTrainer(Trainer):
    """Trains and resumes sharded experts. It changes nothing for any other model."""

    def _wrap_model(self, model: nn.Module, *args: object, **kwargs: object) -> nn.Module:
        if model is not self.model or not is_sharded(model):
            return super()._wrap_model(model, *args, **kwargs)
        # accelerate refuses DDP for a model with DTensors, so it only adds mixed precision here.
        self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        if not kwargs.get("training", True):
            return model
        unused = bool(self.args.ddp_find_unused_parameters)
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        for group in list(optimizer.param_groups) if is_sharded(self.model) else ():
            sharded = [p for p in group["params"] if hasattr(p, "device_mesh")]
            if 0 < len(sharded) < len(group["params"]):  # a fused step cannot mix the two kinds
                group["params"] = [p for p in group["params"] if not hasattr(p, "device_mesh")]
                optimizer.add_param_group(group | {"params": sharded})
        return optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        if not is_sharded(model):
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm or math.inf)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        if grad_norm is None and is_sharded(model):
            grad_norm = self._clip_grad_norm(model)
        return super()._get_grad_norm(model, grad_norm=grad_norm)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not is_sharded(self.model):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        saved, writes = self.optimizer.state_dict(), self.args.should_save
        saved["state"] = {n: saving.gather_state(x, writes) for n, x in saved["state"].items()}
        with writing_together():
            if writes:
                torch.save(saved, Path(output_dir, "optimizer.pt"))
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        path = Path(checkpoint or "", "optimizer.pt")
        if checkpoint is None or not is_sharded(self.model) or not path.exists():
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # The Trainer would load the whole file onto each GPU. With mmap, a rank reads its share.
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for number, state in saved["state"].items():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == weights[number].shape:
                    state[name] = saving.sharded_like(weights[number], value)
        self.optimizer.load_state_dict(copy.deepcopy(saved))  # copying releases the file
        self.lr_scheduler.load_state_dict(torch.load(path.with_name("scheduler.pt")))


class _MoETrainer(_ShardedTrainer):
    moe_values: dict[str, list[Tensor]]  # these two cover the batches since the last log line
    moe_stats: Stats | None
    bias_rate: float | None
    reference_is_a_copy = False
    base_settings: settings.ModelSettings | None = None  # for the adapter that is being saved
    gathered_state: dict[str, Tensor] | None = None  # for the sharded model that is being saved

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], *args: object, **kwargs: object
    ) -> object:
        """TRL pads packed rows without a mask: its padding is their unlabelled last pad tokens."""
        pad = getattr(self.data_collator, "pad_token_id", None)
        if pad is None or "attention_mask" in inputs or "labels" not in inputs:
            return super().compute_loss(model, inputs, *args, **kwargs)
        is_text = (inputs["input_ids"] != pad) | (inputs["labels"] >= 0)
        with padding_mask(self.model, is_text.flip(-1).cumsum(-1).flip(-1) > 0):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def training_step(self, *args: object, **kwargs: object) -> Tensor:
        """Add the auxiliary loss just before backward, when the trainer has scaled its own."""
        backward = self.accelerator.backward

        def backward_with_aux_loss(loss: Tensor, **options: object) -> None:
            # This leaves out generation, reference passes, and passes that are trained already.
            if calls := totals.calls_of_step(step.calls(), "backward"):
                if with_logits := [call for call in calls if call.layer.has_logits]:
                    # Some trainers run a batch in several passes, so this takes their mean.
                    passes = max(Counter(call.name for call in with_logits).values())
                    total = totals.weighted_loss(with_logits, step.layers).to(loss.device)
                    self.moe_values["moe/aux_loss"].append(total.detach() / passes)
                    loss = loss + total / passes / self.current_gradient_accumulation_steps
                for key, value in totals.metrics_of(calls).items():
                    if key.count("/") == 1:  # single layers' metrics would make a line pages long
                        self.moe_values[key].append(value)
                stats = totals.summed_stats(calls)
                self.moe_stats = stats if self.moe_stats is None else self.moe_stats + stats
            backward(loss, **options)

        def log_model_balance_loss(_model: nn.Module, _inputs: object, outputs: object) -> None:
            if isinstance(loss := getattr(outputs, "aux_loss", None), Tensor):
                self.moe_values["moe/balance_loss"].append(loss.detach())

        with (
            collect(self.model) as step,
            _one_balance_loss(self),
            self.model.register_forward_hook(log_model_balance_loss),
        ):
            self.accelerator.backward = backward_with_aux_loss
            try:
                return super().training_step(*args, **kwargs)
            finally:
                del self.accelerator.backward

    def train(self, *args: object, **kwargs: object) -> object:
        with contextlib.ExitStack() as self.open_step:
            return super().train(*args, **kwargs)

    def begin_step(self) -> None:
        self.open_step.close()
        if any(layer.balance == "global" for layer in layers_in(self.model)):
            self.open_step.enter_context(global_batch(self.model))

    def step_choice_bias(self) -> None:
        rate = self.bias_rate
        layers = {name: x for name, x in moe_layers(self.model).items() if x.choice_bias}
        if rate is None:
            layers, rate = {n: x for n, x in layers.items() if _trains_router(x)}, DEFAULT_RATE
        if layers and rate:
            step_biases(layers, rate, None)

    def sync_reference_bias(self) -> None:
        """TRL's `sync_ref_model` mixes only parameters into the reference, and no buffer."""
        if not getattr(self.args, "sync_ref_model", False) or self.ref_model is None:
            return
        policy, reference = (
            [buffer for name, buffer in model.named_buffers() if name.endswith(BIAS)]
            for model in (self.model, self.ref_model)
        )
        if len(policy) != len(reference):
            raise ValueError("sync_ref_model needs a ref_model with the policy's choice biases")
        if self.state.global_step % self.args.ref_model_sync_steps == 0:
            for bias, target in zip(policy, reference, strict=True):
                target.lerp_(bias.to(target), self.args.ref_model_mixup_alpha)

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if "loss" in logs and self.moe_stats is not None:
            logs |= _log_line(self.moe_values, self.moe_stats)
            self.moe_values, self.moe_stats = defaultdict(list), None
        super().log(logs, *args, **kwargs)

    def save_model(self, *args: object, **kwargs: object) -> None:
        """Every rank must help to describe sharded weights, and only one goes on to `_save`."""
        base = base_of(self.model)
        self.base_settings = None if base is self.model else settings.describe_base(base)
        if sharded := is_sharded(self.model):
            state = self.model.state_dict()
            self.gathered_state = saving.gather_state(state, self.args.should_save)
        with writing_together() if sharded else contextlib.nullcontext():
            super().save_model(*args, **kwargs)
        self.gathered_state = None

    def _save(self, output_dir: str | None = None, state_dict: object = None) -> None:
        super()._save(output_dir, self.gathered_state or state_dict)
        if self.args.should_save and self.base_settings is not None:
            folder = Path(output_dir or self.args.output_dir)
            saving.add_to_adapters(self.model, folder, self.base_settings)

    def _load_from_checkpoint(self, folder: str, *args: object, **kwargs: object) -> None:
        loaded_from = getattr(getattr(self.model, "config", None), "name_or_path", "")
        if self.reference_is_a_copy and Path(loaded_from).resolve() == Path(folder).resolve():
            raise ValueError(
                f"the policy was loaded from {folder}, so its reference would be that and not the "
                "policy at step 0: build the policy as at first, and resume from the checkpoint"
            )
        with self._restoring_settings(Path(folder)):
            super()._load_from_checkpoint(folder, *args, **kwargs)
            # Beside a second adapter, such as TRL's reference, transformers 5.17 skips the first.
            has_two = len(getattr(self.model, "peft_config", ())) > 1
            if has_two and loading.adapter_settings(Path(folder)):
                is_active = "default" in self.model.active_adapters
                self.model.load_adapter(folder, "default", is_trainable=is_active)

    def _load_best_model(self) -> None:
        with self._restoring_settings(Path(self.state.best_model_checkpoint)):
            super()._load_best_model()

    @contextlib.contextmanager
    def _restoring_settings(self, folder: Path) -> Iterator[None]:
        """Restore what the loaded tensors may not hold: the layouts and the bias."""
        saved, base = loading.read_settings(folder), base_of(self.model)
        if saved and loading.adapter_settings(folder):
            settings.plan_changes(base, saved[0].without("router"), settings.named_layers(base), {})
            loading.renumber_for_adapter(base, saved[0])
        yield
        if saved:
            layers = settings.named_layers(base)
            restored = loading.with_layouts(saved[0], layers, {})
            settings.restore_bias(base, restored)
            for name, layer in layers.items():
                if name in restored.layers and layer.dispatcher.is_local:
                    layer.layout = restored.layers[name].options.get("layout")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        for weight, state in self.optimizer.state.items() if checkpoint else ():
            if getattr(state.get("exp_avg"), "shape", weight.shape) != weight.shape:
                raise ValueError(  # a fused step would write out of bounds
                    f"the optimizer in {checkpoint} is for parameters in another order: build the "
                    "model as it was first built, and resume from the checkpoint"
                )
