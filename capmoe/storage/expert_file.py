"""`ExpertFile`: an open file of experts, and the layers that are served from it."""

import itertools
import math
import os
import warnings
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from capmoe.core.activations import GATED_ACTIVATIONS
from capmoe.core.checks import check_option
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS
from capmoe.ops.backend import resolve
from capmoe.storage.formats.catalog import StoredLayer, read_catalog
from capmoe.storage.formats.names import match_layers
from capmoe.storage.formats.summary import summarize
from capmoe.storage.formats.types import FLOATS, has_kernel
from capmoe.storage.modules import MappedExperts, MappedLinear, all_have_cpu_kernels
from capmoe.storage.paging.pager import CacheReport, Pager
from capmoe.storage.parts import routing_of, shared_expert, small_tensors, storable_layers
from capmoe.storage.shortcut import Shortcut, is_plain_mlp


class ExpertFile:
    """Maps a GGUF file, a safetensors file or a checkpoint's folder, and reads no expert.

    With `hints`, exactly the chosen experts are read, all at once; without, the kernel reads ahead
    as it likes. `predict` also hints the experts that the next layer is likely to choose.
    Without `exact`, a CPU may round a lone token to 8 bits, as llama.cpp does, which is faster.
    Printing it shows what it holds, and how much of that is in memory.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        hints: bool = True,
        predict: bool = False,
        exact: bool = True,
    ) -> None:
        check_option("hints", hints, (True, False))
        check_option("predict", predict, (True, False))
        check_option("exact", exact, (True, False))
        self.path, self._predict, self.exact = Path(path), predict, exact
        self.catalog, self._told_of_slow_types = read_catalog(self.path), False
        self._pager = Pager(str(self.path), hints)
        for file in self.catalog.files:
            file.start_serving(hints)

    @property
    def layers(self) -> tuple[int, ...]:
        """The numbers of the MoE layers."""
        return tuple(self.catalog.layers)

    def layer(
        self,
        number: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> MoE:
        """One layer by itself, dropless and in eval mode. `options` override the file's."""
        stored = self.routable(number, has_score="score" in options)
        options = (
            {"capacity_factor": None, "eval_capacity_factor": "same"} | stored.options | options
        )
        biased = "gate.e_score_correction_bias" in stored.small
        needed = ("top_k", "activation", "normalize_gates", *(["score"] if biased else []))
        if unknown := [option for option in needed if option not in options]:
            raise ValueError(
                f"{self.path} does not say how layer {number} routes: pass {', '.join(unknown)}, "
                "and any other option of MoE that it needs"
            )
        layer = MoE(
            *stored.sizes,
            bias="experts.down_proj_bias" in stored.small,
            choice_bias=biased,
            shared_hidden=stored.shared["up"].shape[0] if stored.shared else None,
            shared_gate="shared_expert_gate.weight" in stored.small,
            device="meta",
            dtype=dtype,
            **options,
        )
        layer.gate.float()  # as in the file, whatever the experts compute in
        self._check(number, "the layer", layer)
        self._serve(stored, layer, device)
        return layer.eval()

    def attach(self, model: nn.Module, *, device: torch.device | str | None = None) -> None:
        """Give the model's MoE layers this file's experts and routers, and free their own.

        The model may be on the meta device. `device` is then where those layers will compute.
        """
        named = storable_layers(model)
        try:
            numbers = match_layers(named, {n: each.name for n, each in self.catalog.layers.items()})
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None
        layers = {numbers[name]: (name, layer) for name, layer in named.items()}
        for number, (name, layer) in layers.items():
            self._check(number, name or "the layer", layer)
        self._check_whole(layers)
        for number, (_, layer) in layers.items():
            self._serve(self._stored(number), layer, device)
        if hasattr(model, "save_pretrained"):
            model.save_pretrained = _refuse_to_save  # type: ignore[assignment]
        if self._predict:
            for (_, layer), (_, following) in itertools.pairwise(layers.values()):
                if layer.d_model == following.d_model:
                    layer.experts.following = [following]

    def report(self, *, reset: bool = False) -> CacheReport:
        """How the page cache has served since the file was opened, or since the last `reset`."""
        report = self._pager.report()
        if reset:
            self._pager.reset()
        return report

    def __str__(self) -> str:
        return summarize(self.path, self.catalog)

    def _stored(self, number: int) -> StoredLayer:
        if number not in self.catalog.layers:
            raise ValueError(
                f"{self.path} has the experts of layers {list(self.layers)}: those of layer "
                f"{number} (blk.{number}.ffn_up_exps.weight) are missing"
            )
        return self.catalog.layers[number]

    def routable(self, number: int, has_score: bool = False) -> StoredLayer:
        """For a layer that has no model to say how it routes."""
        stored = self._stored(number)
        for key, stated in stored.unhonoured.items():
            if not (has_score and key == "expert_gating_func"):
                raise ValueError(f"{self.path} states {stated}, which capmoe cannot honour")
        return stored

    def _check_whole(self, layers: dict[int, tuple[str, MoE]]) -> None:
        """Layers of one shape fit each other's weights, so a mix-up shows only in the whole."""
        unused = [number for number in self.layers if number not in layers]
        differences: dict[str, None] = {}
        for number, (name, layer) in layers.items():
            stored = self._stored(number)
            exported = self.catalog.metadata is not None and stored.name
            if unused and exported and stored.name != f"model.{name}".rstrip("."):
                raise ValueError(
                    f"{self.path} has layers {list(self.layers)}, and its layer {number} is "
                    f"{stored.name}: attach the whole model that was exported, or use .layer()"
                )
            for option, ours in routing_of(layer).items():
                theirs = stored.options.get(option, ours)
                if ours != theirs and not (
                    option == "gate_scale" and math.isclose(ours, theirs, rel_tol=1e-6)
                ):
                    differences[f"{option} is {theirs!r} in the file and {ours!r} in the model"] = (
                        None
                    )
        if unused:
            warnings.warn(f"the model does not use layers {unused} of {self.path}", stacklevel=3)
        if differences:
            warnings.warn(
                f"the model keeps its own routing, unlike {self.path}: {'; '.join(differences)}",
                stacklevel=3,
            )

    def _check(self, number: int, name: str, layer: MoE) -> None:
        stored, shared = self._stored(number), shared_expert(layer)
        stored.routed[0]["down"].checked(layer.d_model, layer.d_hidden)
        stored.small["gate.weight"].checked(layer.num_experts, layer.d_model)
        experts: Any = layer.experts
        biases = (getattr(experts, key, None) for key in ("down_proj_bias", "down_bias"))
        needed = {
            "gate projection": experts.activation in GATED_ACTIVATIONS,
            "shared expert": shared is not None,
            "experts.down_proj_bias": any(bias is not None for bias in biases),
            **dict.fromkeys(small_tensors(layer), True),
        }
        held = {"gate projection": "gate" in stored.routed[0], "shared expert": bool(stored.shared)}
        for part in (
            *needed,
            "gate.bias",
            "gate.e_score_correction_bias",
            "shared_expert_gate.weight",
        ):
            if needed.get(part, False) != held.get(part, part in stored.small):
                has, lacks = (name, "the file") if needed.get(part) else ("the file", name)
                raise ValueError(
                    f"{self.path}, layer {number}: {has} has a {part}, and {lacks} has none"
                )
        if callable(experts.activation):
            raise ValueError(
                f"mapped experts need an activation by name, but {name} has a function"
            )
        if shared is not None:
            stored.shared["up"].checked(shared.up_proj.out_features, layer.d_model)
        if (
            activation := stored.options.get("activation", experts.activation)
        ) != experts.activation:
            raise stored.routed[0]["up"].refuse(
                f"is for {activation}, and {name} uses {experts.activation}"
            )

    def _serve(self, stored: StoredLayer, layer: MoE, device: torch.device | str | None) -> None:
        old = layer.experts.down_proj
        device = device or (torch.get_default_device() if old.is_meta else old.device)
        like = torch.empty(0, dtype=old.dtype, device=device)
        small = {name: tensor.load() for name, tensor in stored.small.items()}
        for name, tensor in small_tensors(layer).items():
            owner, _, attribute = name.rpartition(".")
            value = small[name].to(device, tensor.dtype).view(tensor.shape)
            value = nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
            if attribute == BIAS:
                layer.expert_bias.assign(value)
            else:
                setattr(getattr(layer, owner), attribute, value)

        self._tell_of_slow_types(resolve(layer.backend, like))

        activation: Any = layer.experts.activation  # a name, as `_check` has seen
        routed, shared, count = stored.routed, shared_expert(layer), len(stored.routed)
        stacked, names = _routed_biases(small), {kind: f"{kind}_proj" for kind in stored.shared}
        biases = [{kind: bias[at] for kind, bias in stacked.items()} for at in range(count)]
        own = {kind: small.get(f"shared_expert.{name}.bias") for kind, name in names.items()}
        for kind, matrix in stored.shared.items():
            bias = None if (bias := own[kind]) is None else bias.to(like)
            linear = MappedLinear(matrix, bias, self._pager, layer.backend)
            setattr(shared, names[kind], linear.train(layer.training))
        skipped = ["experts"]
        if (
            stored.shared
            and all_have_cpu_kernels([stored.shared])
            and is_plain_mlp(shared, list(names), activation)
        ):
            routed = [*routed, stored.shared]
            biases.append({kind: bias for kind, bias in own.items() if bias is not None})
            prefix = next(name for name, child in layer.named_children() if child is shared)
            skipped += [prefix, *(f"{prefix}.{name}" for name in names.values())]
        experts = MappedExperts(routed, biases, count, activation, self._pager, like, self.exact)
        layer.experts, layer.order = experts.train(layer.training), None
        layer.fast_path = Shortcut(layer, skipped) if experts.has_step else MoE.fast_path

    def _tell_of_slow_types(self, backend: str) -> None:
        if self._told_of_slow_types:
            return
        self._told_of_slow_types = True
        experts = (each for x in self.catalog.layers.values() for each in (*x.routed, x.shared))
        kinds = {matrix.kind for expert in experts for matrix in expert.values()} - FLOATS.keys()
        if slow := sorted(kind.name for kind in kinds if not has_kernel(kind, backend)):
            warnings.warn(
                f"{self.path} has experts in {', '.join(slow)}, for which capmoe has no kernel on "
                "this device: gguf unpacks them for each call, which is very slow",
                stacklevel=4,
            )


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "this model's experts are mapped from a file, so a checkpoint would lack them"
    )


def _routed_biases(small: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix, suffix = "experts.", "_proj_bias"
    biases = {
        name[len(prefix) : -len(suffix)]: small[name] for name in small if name.endswith(suffix)
    }
    if "gate_up" in biases:
        biases["gate"], biases["up"] = biases.pop("gate_up").chunk(2, 1)
    return biases
