"""The catalog of a file's MoE layers, which is built and checked without reading any weight."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from capmoe.core.activations import GATED_ACTIVATIONS
from capmoe.core.config import Options
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS
from capmoe.storage.formats.checkpoint import read_checkpoint, read_json, read_safetensors
from capmoe.storage.formats.gguf_header import keys_of, read_gguf, read_routing
from capmoe.storage.formats.names import (
    FORMAT_VERSION,
    GGUF_NAMES,
    PROJECTIONS,
    number_layers,
    part_in_gguf,
    respell,
)
from capmoe.storage.formats.tensors import Stored
from capmoe.storage.mapping import MappedFile


@dataclass(frozen=True, kw_only=True)
class StoredLayer:
    routed: list[dict[str, Stored]]  # each expert has "gate" if it is gated, "up" and "down"
    shared: dict[str, Stored]  # this is empty without a shared expert
    small: dict[str, Stored]  # the routers and the biases, which are loaded and not mapped
    options: Options  # the `MoE` options that the file gives
    name: str | None = None  # the module's name, which llama.cpp's files lack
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
    metadata: dict[str, Any] | None  # only a GGUF file has this


def read_catalog(path: Path) -> Catalog:
    """`path` is a GGUF file, the first of its splits, a safetensors file or a folder of those."""
    metadata = None
    if path.is_dir():
        tensors = read_checkpoint(path)
    elif (files := [MappedFile(split) for split in _splits(path)])[0].memory[:4] == b"GGUF":
        metadata, tensors = _read_splits(path, files)
    else:
        tensors = read_safetensors(files[0])
    if metadata is None:
        layers = _safetensors_layers(path, tensors)
    else:
        layers = _gguf_layers(path, metadata, tensors)
    if not layers:
        raise ValueError(f"{path} holds no experts: it has no tensor like blk.0.ffn_up_exps.weight")
    files = list(dict.fromkeys(tensor.span.file for tensor in tensors.values()))
    layers = dict(sorted(layers.items()))
    return Catalog(files=files, tensors=tensors, layers=layers, metadata=metadata)


def _splits(path: Path) -> list[Path]:
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        names = (f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]) or 1))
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
    for _, in_split in headers:
        for name, tensor in in_split.items():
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
        match = re.fullmatch(r"blk\.(0|[1-9][0-9]{0,8})\.(.*)", name)
        if match and (part := part_in_gguf(match[2])):
            by_layer[int(match[1])][part] = tensor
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


def _written_options(path: Path, metadata: dict[str, Any], key: str) -> Options:
    try:
        return dict(json.loads(metadata[key]))
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: {key} is missing or damaged ({error})") from None


def _safetensors_layers(path: Path, tensors: dict[str, Stored]) -> dict[int, StoredLayer]:
    pattern = re.compile(r"(|.*\.)(experts\.(\d+\.\w+\.weight|\w+_proj)|output_linear\.weight)")
    prefixes = {match[1] for name in tensors if (match := pattern.fullmatch(name))}
    prefixes = {prefix for prefix in prefixes if not prefix.endswith("shared_mlp.")}
    config = (path if path.is_dir() else path.parent) / "config.json"
    top_k = read_json(config).get("num_experts_per_tok") if config.exists() else None
    layers = {}
    for prefix, number in number_layers(prefixes).items():
        parts = {
            respell(name.removeprefix(prefix)): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix) and _is_part_of(prefix, tensor)
        }
        if BIAS in parts:  # MiniMax-M2 keeps the expert bias in the block, not in the router
            parts[f"gate.{BIAS}"] = parts.pop(BIAS)
        names = {ours: prefix + ours for ours in GGUF_NAMES}
        layer = _Parts(path, parts, names, prefix).layer({"top_k": top_k} if top_k else {})
        layers[number] = replace(layer, name=prefix.rstrip("."))
    return layers


def _is_part_of(prefix: str, tensor: Stored) -> bool:
    name = tensor.name.removeprefix(prefix)
    # An upcycled checkpoint has sentinel weights of one element, which stop it loading as dense.
    if name.startswith("shared_mlp.") or (tensor.shape == (1,) and tensor.name.endswith(".weight")):
        return False
    is_whole_block = re.search(r"layers\.\d+\.$", prefix)  # Mistral puts experts beside attention
    return not is_whole_block or name.startswith(("experts", "gate", "shared_exp"))


@dataclass
class _Parts:
    """One layer's tensors by capmoe's names. `names` and `prefix` name a missing one in errors."""

    path: Path
    parts: dict[str, Stored]
    names: dict[str, str]
    prefix: str = ""

    def need(self, part: str, rank: int) -> Stored:
        if part not in self.parts:
            raise ValueError(f"{self.path}: {self.names.get(part, self.prefix + part)} is missing")
        if len((tensor := self.parts[part]).shape) != rank:
            shape = list(tensor.shape)
            raise tensor.refuse(f"has shape {shape}, where {rank} dimensions are needed")
        return tensor

    def layer(self, options: Options) -> StoredLayer:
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
            shapes |= {f"shared_expert.{k}_proj.bias": m.shape[:1] for k, m in shared.items()}
        if gate := self.parts.get("shared_expert_gate.weight"):  # [d] in GGUF, [1, d] elsewhere
            shapes["shared_expert_gate.weight"] = (d,) if len(gate.shape) == 1 else (1, d)
        small = {k: self.parts[k].checked(*shape) for k, shape in shapes.items() if k in self.parts}
        used = {tensor.name for group in (*routed, shared, small) for tensor in group.values()}
        for tensor in self.parts.values():
            if tensor.name not in used:
                raise tensor.refuse("is part of an MoE layer, and capmoe cannot compute with it")
        try:
            MoE(d, h, num_experts, **{"top_k": 1, **options}, device="meta")
        except (ValueError, TypeError) as error:
            raise router.refuse(f"has routing options that cannot be used: {error}") from None
        return StoredLayer(routed=routed, shared=shared, small=small, options=options)

    def _mlp(self, name: str, kinds: tuple[str, ...], d: int, h: int = 0) -> dict[str, Stored]:
        matrices = {kind: self.need(f"{name}.{kind}_proj.weight", 2) for kind in kinds}
        h = h or matrices["up"].shape[0]
        return {k: m.checked(*((d, h) if k == "down" else (h, d))) for k, m in matrices.items()}

    def _routed(self, kinds: tuple[str, ...], num_experts: int, d: int) -> list[dict[str, Stored]]:
        if any(re.match(r"experts\.\d", part) for part in self.parts):
            h = self.need("experts.0.up_proj.weight", 2).shape[0]
            return [self._mlp(f"experts.{n}", kinds, d, h) for n in range(num_experts)]
        h = self.need("experts.down_proj", 3).shape[2]
        stacks = {"down": self.parts["experts.down_proj"].checked(num_experts, d, h).unbind()}
        if both := self.parts.get("experts.gate_up_proj"):
            halves = [matrix.split(2) for matrix in both.checked(num_experts, 2 * h, d).unbind()]
            stacks["gate"], stacks["up"] = map(list, zip(*halves, strict=True))
        for kind in kinds:
            if kind not in stacks:
                stack = self.need(f"experts.{kind}_proj", 3)
                stacks[kind] = stack.checked(num_experts, h, d).unbind()
        return [{kind: stacks[kind][n] for kind in kinds} for n in range(num_experts)]


def size_of(experts: list[dict[str, Stored]]) -> tuple[int, int]:
    """Count the experts' bytes, and their weights."""
    matrices = [matrix for expert in experts for matrix in expert.values()]
    return sum(m.span.size for m in matrices), sum(math.prod(m.shape) for m in matrices)


def summarize(path: Path, catalog: Catalog) -> str:
    """Describe the file, for `capmoe inspect`."""
    layers = list(catalog.layers.values())
    routed = [expert for layer in layers for expert in layer.routed]
    shared = [layer.shared for layer in layers if layer.shared]
    total, shared_bytes = size_of(routed + shared)[0], size_of(shared)[0]
    shapes = dict.fromkeys("d={} h={} E={}".format(*layer.sizes) for layer in layers)
    lines = [
        f"{path}: {sum(file.size for file in catalog.files):,} bytes",
        f"MoE layers: {len(layers)}, with {'; '.join(shapes)}",
        _size_line("experts", routed + shared),
        *_lines_by_type("routed", routed),
        *_lines_by_type("shared", shared),
        f"shared experts' share of the bytes: {shared_bytes / total:.2%}",
    ]
    if all("top_k" in layer.options for layer in layers):
        read = shared_bytes + sum(
            layer.options["top_k"] * size_of(layer.routed)[0] // len(layer.routed)
            for layer in layers
        )
        lines.append(
            f"read for each token: {read:,} bytes, {shared_bytes / read:.2%} of them shared"
        )
    else:
        lines.append("read for each token: unknown, as the file does not give top_k")
    resident = [m.span.resident_bytes() for expert in routed + shared for m in expert.values()]
    if None in resident:
        lines.append("resident now: not available, as only the file's owner may ask")
    else:
        size = sum(filter(None, resident))
        lines.append(f"resident now: {size:,} bytes, {size / total:.1%} of the experts")
    return "\n".join(lines)


def _size_line(title: str, experts: list[dict[str, Stored]]) -> str:
    size, weights = size_of(experts)
    return f"{title}: {size:,} bytes, {8 * size / weights:.3f} bits a weight"


def _lines_by_type(title: str, experts: list[dict[str, Stored]]) -> list[str]:
    groups = defaultdict(list)
    for expert in experts:
        for kind, matrix in expert.items():
            groups[matrix.type_name].append({kind: matrix})
    return [_size_line(f"  {title}, {name}", group) for name, group in sorted(groups.items())]
