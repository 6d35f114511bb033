"""Record Granite's routes as [tokens, layers, k], on three kinds of text that come with Python.

python examples/record_routes.py examples/granite-routes.npz
"""

import argparse
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoTokenizer

import capmoe
from capmoe.integrations.transformers import load_pretrained

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SEQUENCES, CONTEXT = 4, 512  # of one batch
# `capmoe frontier --place` places on the first half of a log, so it never sees the licence.
BATCHES = ("help", "code", "help", "code", "help", "licence")


def read_texts() -> dict[str, str]:
    library = Path(sysconfig.get_path("stdlib"))
    return {
        "help": "\n".join(topics.values()),
        "code": "\n".join(path.read_text("utf-8") for path in sorted(library.glob("[a-c]*.py"))),
        "licence": (library / "LICENSE.txt").read_text("utf-8"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the .npz file to write")
    out = parser.parse_args().out
    tokenizer, generator = AutoTokenizer.from_pretrained(MODEL), torch.Generator().manual_seed(0)
    batches = {}
    for kind, text in read_texts().items():
        sequences = torch.tensor(tokenizer(text).input_ids).unfold(0, CONTEXT, CONTEXT)
        shuffled = sequences[torch.randperm(len(sequences), generator=generator)]
        batches[kind] = iter(shuffled.split(SEQUENCES))
    model, routes = load_pretrained(MODEL, dtype=torch.bfloat16).eval(), []
    for kind in BATCHES:
        with torch.no_grad(), capmoe.collect(model) as step:
            model(input_ids=next(batches[kind]), use_cache=False, logits_to_keep=1)
        routes.append(torch.stack(list(step.choices.values()), -2).flatten(0, 1))
    np.savez_compressed(out, routes=torch.cat(routes).to(torch.uint8).numpy())


if __name__ == "__main__":
    main()
