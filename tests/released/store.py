"""Stores what a release pickles and saves, with the outputs, and that release's public names.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/store.py tests/released/VERSION

Run it on the oldest supported torch and transformers. What it has stored is never regenerated.
"""

import contextlib
import importlib
import inspect
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import peft
import torch

import capmoe
from capmoe.integrations.transformers import (
    convert,
    load_mapped,
    load_pretrained,
    save_adapter,
    settings,
    upcycle,
)
from capmoe.storage import export
from tests.support.blocks import EVERY_OPTION
from tests.support.tiny_models import text_batch, tiny_model
from tests.sweep.line_task import finished
from tests.sweep.test_long_runs import long_task

PUBLIC = ("", ".sweep", ".integrations.transformers", ".parallel", ".storage")
EVERY_OPTION_OF_0_2 = {name: value for name, value in EVERY_OPTION.items() if name != "pools"}
LAYERS = {
    "plain": {},
    "ungated": {"activation": "gelu", "bias": True, "eval_capacity_factor": None, "z_weight": 0.1},
    "every option": EVERY_OPTION_OF_0_2,
    "pools": {"pools": 2, "recompute": True, "activation": capmoe.clamped_swiglu(0.5, 1.7, 1)},
    "placed": {"pools": 2},
    "placed with every option": EVERY_OPTION,
}
# Each gets a choice bias from `calibrate`.
CALIBRATED_LAYERS = {
    "calibrated": {},
    "calibrated again": EVERY_OPTION_OF_0_2,
    "a user's router": {},
    "placed and calibrated": {"pools": 2},
}
MINIMAX = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 8}
POOLED = {"capacity_factor": 0.75, "eval_capacity_factor": "same", "pools": 2}


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    declared = inspect.signature(function).parameters.values()
    defaults = [
        "required"
        if p.default is p.empty
        else "a function"
        if callable(p.default)
        else repr(p.default)
        for p in declared
    ]
    return [
        f"{p.name} {p.kind.name} {default}" for p, default in zip(declared, defaults, strict=True)
    ]


def members_from_capmoe(value):
    bases = reversed(value.__mro__) if inspect.isclass(value) else ()
    ours = [base for base in bases if base.__module__.startswith("capmoe")]
    return {name: member for base in ours for name, member in vars(base).items()}


def public_names():
    """{dotted name: its parameters}, for all that is exported and the members that capmoe adds."""
    names = {}
    for module in (importlib.import_module(f"capmoe{suffix}") for suffix in PUBLIC):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            names[path] = parameters(value)
            for member, part in members_from_capmoe(value).items():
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
    outputs = [model(**batch).logits.detach(), capmoe.aux_loss(model).detach()]
    outputs.append(capmoe.stats(model).tokens)
    return [*outputs, model.generate(batch["input_ids"], max_new_tokens=2, do_sample=False)]


def logits_and_drops(model):
    logits = model.eval()(**text_batch(padded=True)).logits.detach()
    return logits, capmoe.stats(model).dropped


def other_batches():
    """These differ from the stored batch, so fitting to them leaves no tie in that one."""
    return [{"input_ids": ids} for ids in torch.randint(1, 40, (4, 2, 12))]


def calibrated(model):
    capmoe.calibrate(model, other_batches())
    return model


def placed(model, batches=None, pools=2):
    """Draws batches until placing moves some expert."""
    while True:
        capmoe.place(model, (batches or other_batches)(), pools)
        layouts = [layer.layout for layer in model.modules() if isinstance(layer, capmoe.MoE)]
        if any(layout and list(layout) != sorted(layout) for layout in layouts):
            return model


def transformers_models():
    same = {"eval_capacity_factor": "same"}
    groups = {"n_routed_experts": 12, "n_group": 6, "topk_group": 3}
    return {
        "Mixtral": calibrated(convert(tiny_model("Mixtral"), 0.75, reroute=1, **same)),
        "GptOss": convert(tiny_model("GptOss"), 0.75),
        "MiniMaxM2": convert(tiny_model("MiniMaxM2", **MINIMAX), 0.75, **same),
        "upcycled, not native": calibrated(upcycle(tiny_model("Llama"), 4, layers=[1])),
        "placed twice": placed(placed(convert(tiny_model("Mixtral"), **POOLED), pools=3)),
        "placed DeepseekV3": placed(
            calibrated(convert(tiny_model("DeepseekV3", **groups), **POOLED))
        ),
        "placed Phimoe": placed(convert(tiny_model("Phimoe"), balance_weight=0, **POOLED)),
        "placed upcycled": placed(upcycle(tiny_model("Llama"), 6, **POOLED)),
    }


def store_layers(folder):
    layers = {}
    for name, options in (LAYERS | CALIBRATED_LAYERS).items():
        layer = capmoe.MoE(8, 8, 4, 2, 0.75, **{"eval_capacity_factor": "same"} | options)
        x = torch.randn(24, 8)
        if name == "a user's router":
            layer.gate = torch.nn.Linear(8, 4)
        if name in CALIBRATED_LAYERS:
            capmoe.calibrate(layer, [torch.randn(24, 8) + 1])
        if name.startswith("placed"):
            placed(layer, lambda: list(torch.randn(2, 24, 8) + torch.randn(8)))
        outputs = run_layer(layer, x)
        layers[name] = (layer, layer.state_dict(), x, outputs)
    torch.save(layers, folder / "layers.pt")
    torch.save(results_of(layers["plain"][0], x), folder / "results.pt")


def store_models(folder):
    models = {name: model.eval() for name, model in transformers_models().items()}
    torch.save({name: (m, run_model(m)) for name, m in models.items()}, folder / "models.pt")
    for name, model in models.items():
        model.save_pretrained(saved := folder / "checkpoints" / name)
        torch.save(logits_and_drops(model)[0], saved / "logits.pt")


def store_additions(folder):
    """Adapters, settings and mapped experts, which need a base model. Its path is relative."""
    lora = {"target_parameters": ["experts.down_proj"], "init_lora_weights": False}
    outputs, home = {}, folder / "additions"
    home.mkdir()
    with contextlib.chdir(home):
        tiny_model("Llama").save_pretrained("dense")
        tiny_model("Mixtral").save_pretrained("moe")
        dense = tiny_model("Llama").from_pretrained("dense")
        for name, base in {
            "adapter": calibrated(load_pretrained("moe", **POOLED)),
            "adapter of a placed model": placed(load_pretrained("moe", **POOLED)),
            "adapter of a placed upcycled model": placed(upcycle(dense, 6, **POOLED)),
        }.items():
            model = peft.get_peft_model(base, peft.LoraConfig(target_modules=[], **lora))
            save_adapter(model, name)
            Path(name, "README.md").unlink()
            outputs[name] = logits_and_drops(model)
        model = placed(calibrated(load_pretrained("moe", **POOLED)))
        settings.write_file(model, Path("settings"))
        outputs["settings"] = logits_and_drops(model)
        export(load_pretrained("moe"), "experts.gguf", routed="F32", shared="F32")
        shutil.copytree("moe", "mapped")
        model = placed(load_mapped("mapped", "experts.gguf"))
        settings.write_file(convert(model, **POOLED), Path("mapped"))
        outputs["mapped"] = logits_and_drops(model)
        torch.save(outputs, "outputs.pt")


def store_sweep(folder):
    """One finished run, and the checkpoint of a second."""
    finished(long_task([]), folder / "sweep")
    with contextlib.suppress(KeyboardInterrupt):
        finished(replace(long_task([], stop_at=7), seeds=2), folder / "sweep", checkpoint_every=3)
    (folder / "sweep" / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.manual_seed(0)
    for store in (store_layers, store_models, store_additions, store_sweep):
        store(folder)
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in public_names().items()]
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
