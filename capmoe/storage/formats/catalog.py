"""The MoE layers that a file holds, checked, and without reading any weight."""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from capmoe.core.options import GATED_ACTIVATIONS
from capmoe.layers.moe import MoE
from capmoe.storage.formats.names import (
    FORMAT_VERSION,
    GGUF_NAMES,
    PROJECTIONS,
    number_layers,
    respell,
)
from capmoe.storage.formats.tensors import Stored, read_gguf, read_safetensors
from capmoe.storage.paging.mapping import MappedFile

# llama.cpp keeps these facts in its code, so its files do not hold them. All use SwiGLU.
NORMALIZES_GATES = {
    "llama": True, "qwen2moe": False, "qwen3moe": True, "olmoe": False, "deepseek2": False,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class StoredLayer:
    routed: list[dict[str, Stored]]  # for each expert: "gate" if it has one, "up" and "down"
    shared: dict[str, Stored]  # the same, or empty
    small: dict[str, Stored]  # the router and the biases, which are loaded
    options: dict[str, Any]  # those of `MoE` that the file knows
    name: str | None = None  # the module's, in a file from `export`

    @property
    def sizes(self) -> tuple[int, int, int]:
        d_model, d_hidden = self.routed[0]["down"].shape
        return d_model, d_hidden, len(self.routed)


@dataclass(frozen=True, kw_only=True)
class Catalog:
    files: list[MappedFile]
    tensors: dict[str, Stored]
    layers: dict[int, StoredLayer]


def read_catalog(path: Path) -> Catalog:
    """`path` is a GGUF file, the first of its splits, a safetensors file or a folder of those."""
    files = [MappedFile(each) for each in _files(path)]
    if files[0].memory[:4] == b"GGUF":
        headers = [read_gguf(file) for file in files]
        tensors = {name: each for _, found in headers for name, each in found.items()}
        if (splits := headers[0][0].get("split.count") or 1) > len(files):
            raise ValueError(
                f"{path} is one of {splits} splits, which must keep "
                f"names like x-00001-of-{splits:05}.gguf"
            )
        layers = _gguf_layers(path, headers[0][0], tensors)
    else:
        tensors = _all_safetensors(files)
        layers = _safetensors_layers(path, tensors)
    if not layers:
        raise ValueError(f"{path} holds no experts: it has no tensor like blk.0.ffn_up_exps.weight")
    return Catalog(files=files, tensors=tensors, layers=dict(sorted(layers.items())))


def checkpoint_tensors(folder: Path) -> dict[str, Stored]:
    return _all_safetensors([MappedFile(each) for each in _files(folder)])


def _all_safetensors(files: list[MappedFile]) -> dict[str, Stored]:
    return {name: each for file in files for name, each in read_safetensors(file).items()}


def _files(path: Path) -> list[Path]:
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        names = (f"{split[1]}-{at + 1:05}-of-{split[2]}.gguf" for at in range(int(split[2]) or 1))
        return [path.with_name(name) for name in names]
    if not path.is_dir():
        return [path]
    # Beside its shards, a checkpoint may hold a second copy in another layout.
    if (index := path / "model.safetensors.index.json").exists():
        return [path / name for name in sorted(set(_json(index).get("weight_map", {}).values()))]
    if (path / "model.safetensors").exists():
        return [path / "model.safetensors"]
    raise ValueError(f"{path} must be a file, or a folder with model.safetensors or its index")


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _gguf_layers(
    path: Path, metadata: dict[str, Any], tensors: dict[str, Stored]
) -> dict[int, StoredLayer]:
    if (version := metadata.get("capmoe.format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this capmoe reads {FORMAT_VERSION}"
        )
    pattern, layers = re.compile(r"blk\.(\d+)\.(ffn_\w+_exps|ffn_gate_inp)\.weight"), {}
    numbers = {int(found[1]) for name in tensors if (found := pattern.fullmatch(name))}
    for number in numbers:
        names = {ours: f"blk.{number}.{theirs}" for ours, theirs in GGUF_NAMES.items()}
        parts = {ours: tensors[name] for ours, name in names.items() if name in tensors}
        unknown = re.compile(rf"blk\.{number}\.ffn_(\w+exps?|gate_inp\w*)\..*")
        others = filter(unknown.fullmatch, tensors.keys() - names.values())
        parts |= {name: tensors[name] for name in others}
        if "capmoe.format_version" in metadata:
            options = _written_options(path, metadata, f"capmoe.blk.{number}.options")
        else:
            options = _llama_cpp_options(metadata, "gate.e_score_correction_bias" in parts)
        layer = _Parts(path, parts, names).layer(options)
        layers[number] = replace(layer, name=metadata.get(f"capmoe.blk.{number}.name"))
    return layers


def _written_options(path: Path, metadata: dict[str, Any], key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[key]))
    except (KeyError, ValueError, TypeError) as error:
        raise ValueError(f"{path}: {key} is missing or damaged ({error})") from None


def _llama_cpp_options(metadata: dict[str, Any], biased: bool) -> dict[str, Any]:
    architecture = metadata.get("general.architecture")

    def setting(key: str, default: Any = None) -> Any:
        return metadata.get(f"{architecture}.expert_{key}") or default

    options = {"top_k": setting("used_count")} if setting("used_count") else {}
    if architecture in NORMALIZES_GATES:
        options |= {
            "activation": "swiglu",
            "normalize_gates": bool(setting("weights_norm", NORMALIZES_GATES[architecture])),
            "score": "sigmoid" if setting("gating_func") == 2 else "softmax",
            "gate_scale": setting("weights_scale", 1.0),
            "num_groups": setting("group_count", 1),
            "top_groups": setting("group_used_count", setting("group_count", 1)),
        }
        if biased and not setting("gating_func"):  # llama.cpp then tells by the model's sizes
            del options["score"]
    return options


def _safetensors_layers(path: Path, tensors: dict[str, Stored]) -> dict[int, StoredLayer]:
    pattern = re.compile(r"(|.*\.)(experts\.(\d+\.\w+\.weight|\w+_proj)|output_linear\.weight)")
    prefixes = {found[1] for name in tensors if (found := pattern.fullmatch(name))}
    prefixes = {prefix for prefix in prefixes if not prefix.endswith("shared_mlp.")}
    config = (path if path.is_dir() else path.parent) / "config.json"
    top_k = _json(config).get("num_experts_per_tok") if config.exists() else None
    layers = {}
    for prefix, number in number_layers(prefixes).items():
        own = (name for name in tensors if name.startswith(prefix))
        parts = {respell(name.removeprefix(prefix)): tensors[name] for name in own}
        names = {ours: prefix + ours for ours in GGUF_NAMES}
        layers[number] = _Parts(path, parts, names, prefix).layer({"top_k": top_k} if top_k else {})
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
        gated = options.get("activation") in GATED_ACTIVATIONS or any(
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
