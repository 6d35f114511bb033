"""What the parts of an MoE layer are called: here, in llama.cpp and in transformers."""

import re
from collections.abc import Iterable

FORMAT_VERSION = 1
PROJECTIONS = ("gate", "up", "down")

# A part's name here, which is that in an `MoE` with split projections, and after `blk.N.` in GGUF.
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
# Checkpoints on the hub spell some of them in other ways.
_SPELLINGS = {
    "shared_experts.": "shared_expert.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    "router.layer.": "gate.",
    "router.": "gate.",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
}


def respell(name: str) -> str:
    for theirs, ours in _SPELLINGS.items():
        name = name.replace(theirs, ours)
    return name


def number_layers(names: Iterable[str]) -> dict[str, int]:
    """The last number in each name, as in `model.layers.7.mlp`; if those collide, their places."""

    def numbers(name: str) -> list[int]:
        return [int(number) for number in re.findall(r"(?<![^.])\d+(?![^.])", name)]

    ordered = sorted(names, key=lambda name: (re.sub(r"\d+", "", name), numbers(name), name))
    last = {name: numbers(name)[-1] for name in ordered if numbers(name)}
    distinct = len(set(last.values())) == len(ordered)
    return last if distinct else {name: place for place, name in enumerate(ordered)}
