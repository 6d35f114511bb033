"""`ExpertFile`, which opens a file of experts and serves layers from it."""

import itertools
import math
import os
import warnings
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from capmoe.core.activations import GATED_ACTIVATIONS
from capmoe.core.checks import check_option
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS
from capmoe.storage.fast_path import CpuFastPath, is_plain_mlp
from capmoe.storage.formats.catalog import StoredLayer, read_catalog, summarize
from capmoe.storage.formats.names import match_layers
from capmoe.storage.mapping import Expert
from capmoe.storage.modules import MappedExperts, MappedLinear, can_fuse
from capmoe.storage.pager import CacheReport, Pager
from capmoe.storage.parts import routing_of, shared_expert, small_tensors, storable_layers


class ExpertFile:
    """A mapped GGUF file, safetensors file or checkpoint folder. Opening it reads no expert.

    With `hints`, exactly the chosen experts are read, all at once. Without, the kernel's readahead
    decides. `predict` also prefetches the experts that the next layer is likely to choose.
    With `exact=False`, a CPU may round a single token to 8 bits for speed, as llama.cpp does.
    Printing the file shows what it holds, and how much of that is in memory.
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
        self.catalog, self._pager = read_catalog(self.path), Pager(str(self.path), hints)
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
        """Build one layer, dropless and in eval mode. `options` override the file's routing."""
        stored = self.routable(number, has_score="score" in options)
        dropless = {"capacity_factor": None, "eval_capacity_factor": "same"}
        options = dropless | stored.options | options
        has_bias = "gate.e_score_correction_bias" in stored.small
        needed = ("top_k", "activation", "normalize_gates", *(["score"] if has_bias else []))
        if unknown := [option for option in needed if option not in options]:
            raise ValueError(
                f"{self.path} does not say how layer {number} routes: pass {', '.join(unknown)}, "
                "and any other option of MoE that it needs"
            )
        layer = MoE(
            *stored.sizes,
            bias="experts.down_proj_bias" in stored.small,
            choice_bias=has_bias,
            shared_hidden=stored.shared["up"].shape[0] if stored.shared else None,
            shared_gate="shared_expert_gate.weight" in stored.small,
            device="meta",
            dtype=dtype,
            **options,
        )
        layer.gate.float()  # the router stays in fp32, whatever the experts' dtype is
        storable_layers(layer)
        self._check_layer(number, "the layer", layer)
        self._serve(stored, layer, device)
        return layer.eval()

    def attach(self, model: nn.Module, *, device: torch.device | str | None = None) -> None:
        """Give the model's MoE layers this file's experts and routers, and free the old ones.

        The model may be on the meta device. `device` is then where those layers will compute.
        """
        named = storable_layers(model)
        stored_names = {number: stored.name for number, stored in self.catalog.layers.items()}
        numbers = match_layers(named, stored_names, self.path)
        layers = {numbers[name]: (name, layer) for name, layer in named.items()}
        for number, (name, layer) in layers.items():
            self._check_layer(number, name or "the layer", layer)
        self._check_model(layers)
        for number, (_, layer) in layers.items():
            self._serve(self._stored(number), layer, device)
        if hasattr(model, "save_pretrained"):
            model.save_pretrained = _refuse_to_save  # type: ignore[assignment]
        for layer, next_layer in itertools.pairwise(named.values()):
            if self._predict and layer.d_model == next_layer.d_model:
                layer.experts.next_layers = [next_layer]

    def report(self, *, reset: bool = False) -> CacheReport:
        """Return the page cache's counts since the file was opened, or since the last `reset`."""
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
        """Return a stored layer, unless the file states routing that capmoe cannot reproduce."""
        stored = self._stored(number)
        for key, stated in stored.unhonoured.items():
            if not (has_score and key == "expert_gating_func"):
                raise ValueError(f"{self.path} states {stated}, which capmoe cannot honour")
        return stored

    def _check_model(self, layers: dict[int, tuple[str, MoE]]) -> None:
        """Layers of one shape fit each other's weights, so check the model as a whole too."""
        unused = [number for number in self.layers if number not in layers]
        differences: list[str] = []
        for number, (name, layer) in layers.items():
            stored = self._stored(number)
            exported = self.catalog.metadata is not None and stored.name
            if unused and exported and stored.name != f"model.{name}".rstrip("."):
                raise ValueError(
                    f"{self.path} has layers {list(self.layers)}, and its layer {number} is "
                    f"{stored.name}: attach the whole model that was exported, or use .layer()"
                )
            for option, in_model in routing_of(layer).items():
                in_file: Any = stored.options.get(option, in_model)
                is_close = option == "gate_scale" and math.isclose(in_model, in_file, rel_tol=1e-6)
                message = f"{option} is {in_file!r} in the file and {in_model!r} in the model"
                if in_model != in_file and not is_close and message not in differences:
                    differences.append(message)
        if unused:
            warnings.warn(f"the model does not use layers {unused} of {self.path}", stacklevel=3)
        if differences:
            warnings.warn(
                f"the model keeps its own routing, unlike {self.path}: {'; '.join(differences)}",
                stacklevel=3,
            )

    def _check_layer(self, number: int, name: str, layer: MoE) -> None:
        stored, shared = self._stored(number), shared_expert(layer)
        stored.routed[0]["down"].checked(layer.d_model, layer.d_hidden)
        stored.small["gate.weight"].checked(layer.num_experts, layer.d_model)
        activation, routers = layer.experts.activation, small_tensors(layer)
        has_biases = getattr(layer.experts, "down_proj_bias", None) is not None
        optional = ("gate.bias", f"gate.{BIAS}", "shared_expert_gate.weight")
        for part, in_model, in_file in (
            ("gate projection", activation in GATED_ACTIVATIONS, "gate" in stored.routed[0]),
            ("shared expert", shared is not None, bool(stored.shared)),
            ("experts.down_proj_bias", has_biases, "experts.down_proj_bias" in stored.small),
            *((part, part in routers, part in stored.small) for part in optional),
        ):
            if in_model != in_file:
                has, lacks = (name, "the file") if in_model else ("the file", name)
                raise ValueError(
                    f"{self.path}, layer {number}: {has} has a {part}, and {lacks} has none"
                )
        if shared is not None:
            stored.shared["up"].checked(cast(nn.Linear, shared.up_proj).out_features, layer.d_model)
        if (stated := stored.options.get("activation", activation)) != activation:
            raise stored.routed[0]["up"].refuse(f"is for {stated}, and {name} uses {activation}")

    def _serve(self, stored: StoredLayer, layer: MoE, device: torch.device | str | None) -> None:
        old, activation = layer.experts.down_proj, str(layer.experts.activation)
        device = device or (torch.get_default_device() if old.is_meta else old.device)
        like = torch.empty(0, dtype=old.dtype, device=device)
        small = {name: tensor.load() for name, tensor in stored.small.items()}
        _replace_routers(layer, small, like.device)

        (routed, shared), fused = _experts_with_biases(stored, small), []
        if (module := shared_expert(layer)) is not None:
            for kind, matrix in shared.items():
                linear = MappedLinear(matrix, self._pager, layer.backend).to(like)
                setattr(module, f"{kind}_proj", linear.train(layer.training))
            if can_fuse(shared) and is_plain_mlp(module, list(shared), activation):
                fused = [module, *(module.get_submodule(f"{kind}_proj") for kind in shared)]
        shared = shared if fused else {}
        experts = MappedExperts(routed, shared, activation, self._pager, like, self.exact)
        layer.experts = experts.train(layer.training)
        fast_path = CpuFastPath(layer, experts, fused)
        layer.fast_path = fast_path if experts.can_fuse else MoE.fast_path


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "this model's experts are mapped from a file, so a checkpoint would lack them"
    )


def _replace_routers(layer: MoE, small: dict[str, Tensor], device: torch.device) -> None:
    for name, old in small_tensors(layer).items():
        owner, _, attribute = name.rpartition(".")
        value = small[name].to(device, old.dtype).view(old.shape)
        value = nn.Parameter(value, False) if isinstance(old, nn.Parameter) else value
        if attribute == BIAS:
            layer.expert_bias.assign(value)
        else:
            setattr(getattr(layer, owner), attribute, value)


def _experts_with_biases(
    stored: StoredLayer, small: dict[str, Tensor]
) -> tuple[list[Expert], Expert]:
    """Return the routed experts and the shared expert, with their biases from `small`."""
    biases = {kind: small.get(f"experts.{kind}_proj_bias") for kind in stored.routed[0]}
    if "experts.gate_up_proj_bias" in small:
        biases["gate"], biases["up"] = small["experts.gate_up_proj_bias"].chunk(2, 1)
    routed = [
        {k: expert[k] if b is None else expert[k]._replace(bias=b[n]) for k, b in biases.items()}
        for n, expert in enumerate(stored.routed)
    ]
    return routed, {
        kind: matrix._replace(bias=small.get(f"shared_expert.{kind}_proj.bias"))
        for kind, matrix in stored.shared.items()
    }
