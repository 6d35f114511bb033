"""The catalog of a file's MoE layers, which is built and checked without reading any weight."""

import itertools
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from capmoe.core.activations import GATED_ACTIVATIONS
from capmoe.core.config import Options
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS
from capmoe.storage.formats.checkpoint import parse_json, read_checkpoint, read_safetensors
from capmoe.storage.formats.gguf_header import keys_of, read_gguf, read_routing
from capmoe.storage.formats.names import (
    FORMAT_VERSION,
    GGUF_NAMES,
    PROJECTIONS,
    number_layers,
    part_in_gguf,
    respell,
)
from capmoe.storage.mapping import Expert, MappedFile, Stored


@dataclass(frozen=True, kw_only=True)
class StoredLayer:
    routed: list[Expert]
    shared: Expert  # this is empty without a shared expert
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
    files = [] if path.is_dir() else [MappedFile(split) for split in _splits(path)]
    if files and files[0].memory[:4] == b"GGUF":
        metadata, tensors = _read_splits(path, files)
        layers = _gguf_layers(path, metadata, tensors)
    else:
        tensors = read_safetensors(files[0]) if files else read_checkpoint(path)
        metadata, layers = None, _safetensors_layers(path, tensors)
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
    (metadata, *_), in_splits = zip(*map(read_gguf, files), strict=True)
    if (splits := metadata.get("split.count") or len(files)) != len(files):
        raise ValueError(f"{path} is one of {splits} splits, which must keep their names")
    tensors: dict[str, Stored] = {}
    for tensor in itertools.chain(*in_splits):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise tensor.refuse("is stored twice")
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
        if "capmoe.format_version" in metadata:
            key = f"capmoe.blk.{number}.options"
            options = parse_json(metadata.get(key, ""), f"{path}: {key}")
            keys: dict[str, str] = {}
        else:
            options, keys = read_routing(metadata, number, "gate.e_score_correction_bias" in parts)
        layer = _Parts(parts, f"{path}: blk.{number}.", GGUF_NAMES).layer(options)
        if stated and isinstance(stated, int) and stated != len(layer.routed):
            keys["expert_count"] = f"expert_count = {stated}, beside {len(layer.routed)} experts"
        module = metadata.get(f"capmoe.blk.{number}.name")
        layers[number] = replace(layer, name=module and str(module), unhonoured=keys)
    return layers


def _safetensors_layers(path: Path, tensors: dict[str, Stored]) -> dict[int, StoredLayer]:
    pattern = re.compile(r"(|.*\.)(experts\.(\d+\.\w+\.weight|\w+_proj)|output_linear\.weight)")
    prefixes = {match[1] for name in tensors if (match := pattern.fullmatch(name))}
    prefixes = {prefix for prefix in prefixes if not prefix.endswith("shared_mlp.")}
    config = (path if path.is_dir() else path.parent) / "config.json"
    stated = parse_json(config.read_bytes(), config) if config.exists() else {}
    options = {"top_k": top_k} if (top_k := stated.get("num_experts_per_tok")) else {}
    layers = {}
    for prefix, number in number_layers(prefixes).items():
        parts = {
            respell(name.removeprefix(prefix)): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix) and _is_part_of(prefix, tensor)
        }
        if BIAS in parts:  # MiniMax-M2 keeps the expert bias in the block, not in the router
            parts[f"gate.{BIAS}"] = parts.pop(BIAS)
        layer = _Parts(parts, f"{path}: {prefix}", {}).layer(options)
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
    """One layer's tensors by capmoe's names. `prefix` and `names` name a missing one in errors."""

    parts: dict[str, Stored]
    prefix: str
    names: dict[str, str]

    def need(self, part: str, rank: int) -> Stored:
        if part not in self.parts:
            raise ValueError(f"{self.prefix}{self.names.get(part, part)} is missing")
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

    def _mlp(self, name: str, kinds: tuple[str, ...], d: int, h: int = 0) -> Expert:
        matrices = {kind: self.need(f"{name}.{kind}_proj.weight", 2) for kind in kinds}
        h = h or matrices["up"].shape[0]
        return {k: m.checked(*((d, h) if k == "down" else (h, d))) for k, m in matrices.items()}

    def _routed(self, kinds: tuple[str, ...], num_experts: int, d: int) -> list[Expert]:
        if any(re.match(r"experts\.\d", part) for part in self.parts):
            h = self.need("experts.0.up_proj.weight", 2).shape[0]
            return [self._mlp(f"experts.{n}", kinds, d, h) for n in range(num_experts)]
        h, stacks = self.need("experts.down_proj", 3).shape[2], {}
        if both := self.parts.get("experts.gate_up_proj"):
            halves = both.checked(num_experts, 2 * h, d).split(h, d)
            stacks = {"gate": halves[::2], "up": halves[1::2]}
        for kind in kinds:
            if kind not in stacks:
                stack = self.need(f"experts.{kind}_proj", 3)
                shape = (d, h) if kind == "down" else (h, d)
                stacks[kind] = stack.checked(num_experts, *shape).split(*shape)
        return [{kind: stacks[kind][n] for kind in kinds} for n in range(num_experts)]


def size_of(expert: Expert) -> int:
    return sum(matrix.span.size for matrix in expert.values())


def summarize(path: Path, catalog: Catalog) -> str:
    """Describe the file, for `capmoe inspect`."""
    layers, sizes, weights, resident = catalog.layers.values(), Counter[str](), Counter[str](), []
    for layer in layers:
        for expert in (*layer.routed, layer.shared):
            for matrix in expert.values():
                group = f"{'shared' if expert is layer.shared else 'routed'}, {matrix.type_name}"
                sizes[group] += matrix.span.size
                weights[group] += math.prod(matrix.shape)
                resident.append(matrix.span.resident_bytes())
    shapes = dict.fromkeys("d={} h={} E={}".format(*layer.sizes) for layer in layers)
    lines = [
        f"{path}: {sum(file.size for file in catalog.files):,} bytes",
        f"MoE layers: {len(layers)}, with {'; '.join(shapes)}",
        f"experts: {sizes.total():,} bytes",
    ]
    for group, size in sorted(sizes.items()):
        bits, share = 8 * size / weights[group], size / sizes.total()
        lines.append(f"  {group}: {size:,} bytes, {bits:.3f} bits a weight, {share:.2%} of them")
    if all("top_k" in layer.options for layer in layers):
        read = sum(size_of(layer.shared) for layer in layers)
        for layer in layers:
            read += layer.options["top_k"] * sum(map(size_of, layer.routed)) // len(layer.routed)
        lines.append(f"read for each token: {read:,} bytes")
    if None not in resident:
        size = sum(filter(None, resident))
        lines.append(f"resident now: {size:,} bytes, {size / sizes.total():.1%} of the experts")
    return "\n".join(lines)
