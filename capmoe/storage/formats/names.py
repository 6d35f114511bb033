"""The names of MoE layers and their parts in capmoe, llama.cpp and transformers."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

FORMAT_VERSION = 1
PROJECTIONS = ("gate", "up", "down")

# Each part has its name in an `MoE` with split projections, and its GGUF name after `blk.N.`.
GGUF_NAMES = {
    "gate.weight": "ffn_gate_inp.weight",
    "gate.bias": "ffn_gate_inp.bias",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    **{f"experts.{part}_proj": f"ffn_{part}_exps.weight" for part in PROJECTIONS},
    **{f"experts.{part}_proj_bias": f"ffn_{part}_exps.bias" for part in PROJECTIONS},
    **{
        f"shared_expert.{part}_proj.{kind}": f"ffn_{part}_shexp.{kind}"
        for part in PROJECTIONS
        for kind in ("weight", "bias")
    },
}
# Checkpoints on the hub spell some parts in other ways.
_SPELLINGS = {
    "shared_experts.": "shared_expert.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    "router.layer.": "gate.",
    "router.": "gate.",
    "gate.expert_bias": "gate.e_score_correction_bias",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
}
_PARTS = {theirs: ours for ours, theirs in GGUF_NAMES.items()}


def part_in_gguf(name: str) -> str | None:
    """Translate a name that follows `blk.N.`. An unknown tensor of the experts keeps its name."""
    if older := re.fullmatch(r"ffn_(gate|up|down)\.(\d+)\.weight", name):  # one tensor per expert
        return f"experts.{older[2]}.{older[1]}_proj.weight"
    is_of_experts = re.match(r"(ffn_(\w+exps?|gate_inp\w*|gate_tid2eid)|exp_probs\w*)\.", name)
    return _PARTS.get(name, name) if is_of_experts else None


def respell(name: str) -> str:
    for theirs, ours in _SPELLINGS.items():
        name = name.replace(theirs, ours)
    return name


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"(?<![^.])[0-9]{1,9}(?![^.])", name)]


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def number_layers(names: Iterable[str]) -> dict[str, int]:
    """Number layers as in `model.layers.7.mlp`, or in sorted order if such numbers collide."""
    ordered = sorted(names, key=lambda name: (_stem(name), _numbers(name), name))
    last = {name: _numbers(name)[-1] for name in ordered if _numbers(name)}
    distinct = len(set(last.values())) == len(ordered)
    return last if distinct else {name: index for index, name in enumerate(ordered)}


def _is_one_stack(names: Collection[str]) -> bool:
    """Whether the last number alone tells these layers apart."""
    lasts = {tuple(_numbers(name)[-1:]) for name in names}
    return len(set(map(_stem, names))) == 1 and len(lasts) == len(names)


def match_layers(
    names: Collection[str], stored: Mapping[int, str | None], file: Path
) -> dict[str, int]:
    """Find the number that each of a model's layers has in a file, from the `stored` names.

    A checkpoint may change the prefix and the last part of a name. If either side has several
    stacks of layers, a match has the same numbers in its name, and the most similar path.
    """
    in_file = {number: name or str(number) for number, name in stored.items()}
    if _is_one_stack(names) and _is_one_stack(in_file.values()):
        return number_layers(names)

    def similarity(ours: str, other: str) -> tuple[int, bool]:
        (*path, leaf), (*other_path, other_leaf) = ours.split("."), other.split(".")
        same = map(str.__eq__, reversed(path), reversed(other_path))
        return sum(itertools.takewhile(bool, same)), leaf == other_leaf

    matches: dict[str, int] = {}
    stems: dict[str, str] = {}
    for name in names:
        candidates = [n for n, other in in_file.items() if _numbers(other) == _numbers(name)]
        scores = {number: similarity(name, in_file[number]) for number in candidates}
        best = [number for number, score in scores.items() if score == max(scores.values())]
        stem = _stem(in_file[best[0]]) if len(best) == 1 else None
        is_consistent = stem is not None and stems.setdefault(_stem(name), stem) == stem
        if not is_consistent or best[0] in matches.values():
            raise ValueError(
                f"{file}: cannot tell which of its layers is {name or 'the layer'}: attach the "
                "whole model that it was made from, or use .layer()"
            )
        matches[name] = best[0]
    return matches
