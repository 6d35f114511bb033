"""`python -m train.traces`: which experts a trained model chooses, on prose and on code."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

import capmoe
from capmoe.cli import flags
from capmoe.cli.parser import Parser
from capmoe.core.state import one_thread
from capmoe.data.corpus import Corpus
from capmoe.data.sources import read_tokens
from capmoe.data.tokens import Tokens
from capmoe.sweep.tasks.language.model import LanguageModel, ModelConfig
from capmoe.sweep.tasks.language.task import train_model

CONFIG = ModelConfig(
    context=128, num_layers=4, num_heads=2, d_model=64, d_hidden=32, num_experts=64, top_k=4
)
BATCH_SIZE = 16
TRACED_WINDOWS = 32
CHUNK = 4096


@torch.no_grad()
def trace(model: LanguageModel, windows: Tensor) -> np.ndarray:
    """Each token's top-k experts in each layer, as [tokens, layers, k], in reading order."""
    with capmoe.collect(model) as collection:
        model.eval()(windows[:, :-1].long())
    return torch.stack(list(collection.choices.values()), -2).flatten(0, 1).to(torch.int16).numpy()


def _record(args: argparse.Namespace) -> None:
    prose = Tokens.of_bytes(["\n".join(dict.fromkeys(topics.values())).encode()])
    corpora = [
        Corpus(tokens, context=CONFIG.context, batch_size=TRACED_WINDOWS)
        for tokens in (prose, read_tokens())
    ]
    # Train on equal amounts of prose and code, in chunks taken from all over each text.
    count = min(corpus.train_tokens for corpus in corpora) // CHUNK
    chunked = [c.training(np.arange(c.train_tokens)).unfold(0, CHUNK, CHUNK) for c in corpora]
    mixed = torch.cat([chunks[:: len(chunks) // count][:count] for chunks in chunked])
    with args.out.open("wb") as file, one_thread():
        torch.manual_seed(0)
        model = LanguageModel(CONFIG, capacity_factor=None)
        windows = mixed.flatten().unfold(0, CONFIG.context + 1, 1)
        generator = torch.Generator().manual_seed(0)
        starts = torch.randint(len(windows), (args.steps, BATCH_SIZE), generator=generator)
        losses = train_model(
            model, lambda step: windows[starts[step]], steps=args.steps, learning_rate=1e-2
        )
        prose_trace, code_trace = (trace(model, corpus.held_out(1)[0]) for corpus in corpora)
        np.savez_compressed(
            file, prose=prose_trace, code=code_trace, num_experts=CONFIG.num_experts
        )
    print(f"Loss {losses[0]:.2f} to {losses[-20:].mean():.2f} nats a byte. Wrote {args.out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m train.traces", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="an .npz file")
    parser.add_argument("--steps", type=flags.count, default=600, help="default: %(default)s")
    parser.set_defaults(command=_record)
    return parser.run(argv)


if __name__ == "__main__":
    raise SystemExit(main())
