"""Stores modules as a release pickles them, with their outputs, and that release's public names.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/store.py tests/released/VERSION

Run it on the oldest supported torch and transformers. What it has stored is never regenerated.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch

import capmoe
from capmoe.integrations.transformers import convert, upcycle
from tests.support.blocks import EVERY_OPTION
from tests.support.tiny_models import FAMILIES, text_batch, tiny_model

PUBLIC = ("", ".sweep", ".integrations.transformers", ".parallel", ".storage")
LAYERS = {
    "plain": {},
    "ungated": {"activation": "gelu", "bias": True, "eval_capacity_factor": None, "z_weight": 0.1},
    "every option": EVERY_OPTION,
}


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    found = inspect.signature(function).parameters.values()
    defaults = [
        "required"
        if p.default is p.empty
        else "a function"
        if callable(p.default)
        else repr(p.default)
        for p in found
    ]
    return [f"{p.name} {p.kind.name} {default}" for p, default in zip(found, defaults, strict=True)]


def public_names():
    """{dotted name: its parameters}, for all that is exported and the members that capmoe adds."""
    names = {}
    for module in (importlib.import_module(f"capmoe{suffix}") for suffix in PUBLIC):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            names[path] = parameters(value)
            for member, part in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    names[f"{path}.{member}"] = parameters(part) if inspect.isfunction(part) else []
    layer = capmoe.MoE(1, 1, 1, 1)
    return {f"capmoe:MoE.{name}": [] for name in vars(layer) if name[0] != "_"} | names


def run_layer(layer, x):
    with capmoe.padding_mask(layer, torch.arange(len(x)) > 2):
        y = layer(x)
    return [y.detach(), capmoe.aux_loss(layer).detach(), layer.stats.dropped]


def results_of(layer, x):
    with torch.no_grad():
        routing = layer(x, return_routing=True)[1]
    return layer.stats, routing, capmoe.frontier(layer, [x], factors=[0.75])


def run_model(model):
    batch = text_batch(padded=True)
    found = [model(**batch).logits.detach(), capmoe.aux_loss(model).detach()]
    found.append(capmoe.stats(model).tokens)
    return [*found, model.generate(batch["input_ids"], max_new_tokens=2, do_sample=False)]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.manual_seed(0)
    layers = {}
    for name, options in LAYERS.items():
        layer, x = capmoe.MoE(8, 8, 4, 2, 0.75, **options), torch.randn(24, 8)
        outputs = run_layer(layer, x)
        layers[name] = (layer, layer.state_dict(), x, outputs)
    torch.save(layers, folder / "layers.pt")
    torch.save(results_of(layers["plain"][0], x), folder / "results.pt")
    models = {name: convert(tiny_model(name), 0.75).eval() for name in FAMILIES}
    models["upcycled"] = upcycle(tiny_model("Llama"), 4, capacity_factor=0.75).eval()
    torch.save({name: (m, run_model(m)) for name, m in models.items()}, folder / "models.pt")
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in public_names().items()]
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
