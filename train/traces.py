"""`python -m train.traces`: which experts a trained model chooses, on prose and on code."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from capmoe.cli.parser import Parser
from capmoe.frontiers.state import one_thread
from train import data, loop
from train.model import LanguageModel, ModelConfig

CONFIG = ModelConfig(
    context=128, num_layers=4, num_heads=2, d_model=64, d_hidden=32, num_experts=64, top_k=4
)
BATCH_SIZE = 16
TRACED_WINDOWS = 32


@torch.no_grad()
def trace(model: LanguageModel, windows: Tensor) -> np.ndarray:
    """[tokens, layers, k]: the experts of each token, in reading order."""
    chosen = []

    def note(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        chosen.append(layer.forward(*inputs, return_routing=True)[1].experts)

    hooks = [block.get_submodule("moe").register_forward_pre_hook(note) for block in model.blocks]
    model.eval()(windows[:, :-1].long())
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).to(torch.int16).numpy()


def _record(args: argparse.Namespace) -> None:
    if args.steps < 1:
        raise ValueError(f"--steps must be at least 1, got {args.steps}")
    texts = {
        "prose": "\n".join(dict.fromkeys(topics.values())).encode(),
        "code": data.default_text(),
    }
    corpora = {
        name: data.split(text, context=CONFIG.context, batch_size=TRACED_WINDOWS)
        for name, text in texts.items()
    }
    least = min(len(corpus.train) for corpus in corpora.values())
    # Equal parts of each, in stretches from all over the longer one.
    stretches = [corpus.train.unfold(0, 4096, 4096) for corpus in corpora.values()]
    mixed = torch.cat(
        [each[:: len(each) // (least // 4096)][: least // 4096] for each in stretches]
    )
    with args.out.open("wb") as file, one_thread():
        torch.manual_seed(0)
        model = LanguageModel(CONFIG, capacity_factor=None)
        batches = data.training_batches(
            mixed.flatten(), context=CONFIG.context, batch_size=BATCH_SIZE, steps=args.steps, seed=0
        )
        losses = loop.train(model, batches, steps=args.steps, learning_rate=1e-2)
        prose, code = (trace(model, each.held_out[:TRACED_WINDOWS]) for each in corpora.values())
        np.savez_compressed(file, prose=prose, code=code, num_experts=CONFIG.num_experts)
    print(f"Loss {losses[0]:.2f} to {losses[-20:].mean():.2f} nats a byte. Wrote {args.out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m train.traces", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="an .npz file")
    parser.add_argument("--steps", type=int, default=600, metavar="N", help="default: %(default)s")
    parser.set_defaults(command=_record)
    return parser.run(argv)


if __name__ == "__main__":
    raise SystemExit(main())
