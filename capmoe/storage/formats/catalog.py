"""The MoE layers that a file holds, checked, and without reading any weight."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from capmoe.core.activations import GATED_ACTIVATIONS
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS
from capmoe.storage.formats.checkpoint import read_checkpoint, read_json, read_safetensors
from capmoe.storage.formats.gguf_header import read_gguf
from capmoe.storage.formats.names import (
    FORMAT_VERSION,
    GGUF_NAMES,
    PROJECTIONS,
    number_layers,
    part_in_gguf,
    respell,
)
from capmoe.storage.formats.routing_keys import keys_of, read_routing
from capmoe.storage.formats.tensors import Stored
from capmoe.storage.paging.mapping import MappedFile


@dataclass(frozen=True, kw_only=True)
class StoredLayer:
    routed: list[dict[str, Stored]]  # for each expert: "gate" if it has one, "up" and "down"
    shared: dict[str, Stored]  # the same, or empty
    small: dict[str, Stored]  # the router and the biases, which are loaded
    options: dict[str, Any]  # those of `MoE` that the file knows
    name: str | None = None  # the module's, except in llama.cpp's files
    unhonoured: dict[str, str] = field(default_factory=dict)  # keys that no option can express

    @property
    def sizes(self) -> tuple[int, int, int]:
        d_model, d_hidden = self.routed[0]["down"].shape
        return d_model, d_hidden, len(self.routed)


@dataclass(frozen=True, kw_only=True)
class Catalog:
    files: list[MappedFile]
    tensors: dict[str, Stored]
    layers: dict[int, StoredLayer]
    metadata: dict[str, Any] | None  # of a GGUF file


def read_catalog(path: Path) -> Catalog:
    """`path` is a GGUF file, the first of its splits, a safetensors file or a folder of those."""
    metadata = None
    if path.is_dir():
        tensors = read_checkpoint(path)
    elif (files := [MappedFile(each) for each in _splits(path)])[0].memory[:4] == b"GGUF":
        metadata, tensors = _read_splits(path, files)
    else:
        tensors = read_safetensors(files[0])
    if metadata is None:
        layers = _safetensors_layers(path, tensors)
    else:
        layers = _gguf_layers(path, metadata, tensors)
    if not layers:
        raise ValueError(f"{path} holds no experts: it has no tensor like blk.0.ffn_up_exps.weight")
    files = list(dict.fromkeys(each.span.file for each in tensors.values()))
    layers = dict(sorted(layers.items()))
    return Catalog(files=files, tensors=tensors, layers=layers, metadata=metadata)


def _splits(path: Path) -> list[Path]:
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        names = (f"{split[1]}-{at + 1:05}-of-{split[2]}.gguf" for at in range(int(split[2]) or 1))
        return [path.with_name(name) for name in names]
    return [path]


def _read_splits(path: Path, files: list[MappedFile]) -> tuple[dict[str, Any], dict[str, Stored]]:
    headers = [read_gguf(file) for file in files]
    metadata, tensors = headers[0][0], dict[str, Stored]()
    if (splits := metadata.get("split.count") or len(files)) != len(files):
        raise ValueError(
            f"{path} is one of {splits} splits, which must keep "
            f"names like x-00001-of-{str(splits).zfill(5)}.gguf"
        )
    for _, found in headers:
        for name, tensor in found.items():
            if name in tensors:
                raise tensor.refuse(f"is also in {tensors[name].span.file.path}")
            tensors[name] = tensor
    return metadata, tensors


def _gguf_layers(
    path: Path, metadata: dict[str, Any], tensors: dict[str, Stored]
) -> dict[int, StoredLayer]:
    if (version := metadata.get("capmoe.format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this capmoe reads {FORMAT_VERSION}"
        )
    by_layer: dict[int, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if (found := re.fullmatch(r"blk\.(0|[1-9][0-9]{0,8})\.(.*)", name)) and (
            part := part_in_gguf(found[2])
        ):
            by_layer[int(found[1])][part] = tensor
    layers, stated = {}, keys_of(metadata).get("expert_count")
    for number, parts in by_layer.items():
        if not any(part.startswith(("experts.", "gate.weight")) for part in parts):
            continue
        names = {ours: f"blk.{number}.{theirs}" for ours, theirs in GGUF_NAMES.items()}
        if "capmoe.format_version" in metadata:
            options = _written_options(path, metadata, f"capmoe.blk.{number}.options")
            keys: dict[str, str] = {}
        else:
            options, keys = read_routing(metadata, number, "gate.e_score_correction_bias" in parts)
        layer = _Parts(path, parts, names, f"blk.{number}.").layer(options)
        if stated and isinstance(stated, int) and stated != len(layer.routed):
            keys["expert_count"] = f"expert_count = {stated}, beside {len(layer.routed)} experts"
        module = metadata.get(f"capmoe.blk.{number}.name")
        layers[number] = replace(layer, name=module and str(module), unhonoured=keys)
    return layers


def _written_options(path: Path, metadata: dict[str, Any], key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[key]))
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: {key} is missing or damaged ({error})") from None


def _safetensors_layers(path: Path, tensors: dict[str, Stored]) -> dict[int, StoredLayer]:
    pattern = re.compile(r"(|.*\.)(experts\.(\d+\.\w+\.weight|\w+_proj)|output_linear\.weight)")
    prefixes = {found[1] for name in tensors if (found := pattern.fullmatch(name))}
    prefixes = {prefix for prefix in prefixes if not prefix.endswith("shared_mlp.")}
    config = (path if path.is_dir() else path.parent) / "config.json"
    top_k = read_json(config).get("num_experts_per_tok") if config.exists() else None
    layers = {}
    for prefix, number in number_layers(prefixes).items():
        own = [name for name in tensors if name.startswith(prefix)]
        own = [name for name in own if not name.startswith(f"{prefix}shared_mlp.")]
        if re.search(r"layers\.\d+\.$", prefix):  # Mistral's names put the experts beside attention
            own = [name for name in own if re.match("experts|gate|shared_exp", name[len(prefix) :])]
        # An upcycled checkpoint has a dense weight of one element, to stop plain transformers.
        own = [n for n in own if tensors[n].shape != (1,) or not n.endswith(".weight")]
        parts = {respell(name.removeprefix(prefix)): tensors[name] for name in own}
        if BIAS in parts:  # the block holds it, as MiniMax-M2's does
            parts[f"gate.{BIAS}"] = parts.pop(BIAS)
        names = {ours: prefix + ours for ours in GGUF_NAMES}
        layer = _Parts(path, parts, names, prefix).layer({"top_k": top_k} if top_k else {})
        layers[number] = replace(layer, name=prefix.rstrip("."))
    return layers


@dataclass
class _Parts:
    """One layer's tensors by their names here, with the names that a missing one would have."""

    path: Path
    parts: dict[str, Stored]
    names: dict[str, str]
    prefix: str = ""

    def need(self, part: str, rank: int) -> Stored:
        if part not in self.parts:
            raise ValueError(f"{self.path}: {self.names.get(part, self.prefix + part)} is missing")
        if len((found := self.parts[part]).shape) != rank:
            raise found.refuse(f"has shape {list(found.shape)}, where {rank} dimensions are needed")
        return found

    def layer(self, options: dict[str, Any]) -> StoredLayer:
        router = self.need("gate.weight", 2)
        num_experts, d = router.checked(*router.shape).shape
        gated = str(options.get("activation")) in GATED_ACTIVATIONS or any(
            re.match(r"(experts|shared_expert)\.(\d+\.)?gate_", part) for part in self.parts
        )
        kinds = PROJECTIONS if gated else PROJECTIONS[1:]
        routed = self._routed(kinds, num_experts, d)
        h = routed[0]["down"].shape[1]
        shapes: dict[str, tuple[int, ...]] = {
            "gate.weight": (num_experts, d),
            "gate.bias": (num_experts,),
            "gate.e_score_correction_bias": (num_experts,),
            "experts.gate_up_proj_bias": (num_experts, 2 * h),
            **{f"experts.{k}_proj_bias": (num_experts, d if k == "down" else h) for k in kinds},
        }
        shared = {}
        if any(part.startswith("shared_expert") for part in self.parts):
            shared = self._mlp("shared_expert", kinds, d)
            shapes |= {f"shared_expert.{k}_proj.bias": each.shape[:1] for k, each in shared.items()}
        if gate := self.parts.get("shared_expert_gate.weight"):  # [d] in GGUF, [1, d] elsewhere
            shapes["shared_expert_gate.weight"] = (d,) if len(gate.shape) == 1 else (1, d)
        small = {k: self.parts[k].checked(*shape) for k, shape in shapes.items() if k in self.parts}
        used = {each.name for group in (*routed, shared, small) for each in group.values()}
        for each in self.parts.values():
            if each.name not in used:
                raise each.refuse("is part of an MoE layer, and capmoe cannot compute with it")
        try:
            MoE(d, h, num_experts, **{"top_k": 1, **options}, device="meta")
        except (ValueError, TypeError) as error:
            raise router.refuse(f"has routing options that cannot be used: {error}") from None
        return StoredLayer(routed=routed, shared=shared, small=small, options=options)

    def _mlp(self, name: str, kinds: tuple[str, ...], d: int, h: int = 0) -> dict[str, Stored]:
        found = {kind: self.need(f"{name}.{kind}_proj.weight", 2) for kind in kinds}
        h = h or found["up"].shape[0]
        return {k: each.checked(*((d, h) if k == "down" else (h, d))) for k, each in found.items()}

    def _routed(self, kinds: tuple[str, ...], num_experts: int, d: int) -> list[dict[str, Stored]]:
        if any(re.match(r"experts\.\d", part) for part in self.parts):
            h = self.need("experts.0.up_proj.weight", 2).shape[0]
            return [self._mlp(f"experts.{at}", kinds, d, h) for at in range(num_experts)]
        h = self.need("experts.down_proj", 3).shape[2]
        stacks = {"down": self.parts["experts.down_proj"].checked(num_experts, d, h).unbind()}
        if both := self.parts.get("experts.gate_up_proj"):
            halves = [each.split(2) for each in both.checked(num_experts, 2 * h, d).unbind()]
            stacks["gate"], stacks["up"] = map(list, zip(*halves, strict=True))
        for kind in kinds:
            if kind not in stacks:
                stack = self.need(f"experts.{kind}_proj", 3)
                stacks[kind] = stack.checked(num_experts, h, d).unbind()
        return [{kind: stacks[kind][at] for kind in kinds} for at in range(num_experts)]


def size_of(matrices: list[dict[str, Stored]]) -> tuple[int, int]:
    """Bytes and weights."""
    every = [each for expert in matrices for each in expert.values()]
    return sum(each.span.size for each in every), sum(math.prod(each.shape) for each in every)
