"""Upcycle a pretrained model, fine-tune it, save it, and load it in plain transformers.

python examples/upcycle.py --out DIR [--model NAME] [--text FILE] [--steps N] [--export FILE]

If it is interrupted, the same command resumes.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import capmoe
from capmoe.integrations.transformers import convert, prepare_trainer, upcycle

BATCH, CONTEXT, HELD_OUT = 2, 128, 8
PROMPT = 'In Python, the "while" statement is used'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/upcycle"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="UTF-8 text (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--export", type=Path, help="then serve the experts from this GGUF file")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < (needed := (HELD_OUT + BATCH) * CONTEXT):
        parser.error(f"--text must have at least {needed} tokens, got {len(tokens)}")
    windows = tokens.unfold(0, CONTEXT, CONTEXT)
    windows = windows[torch.randperm(len(windows))]

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    held_out = windows[:HELD_OUT]
    print(f"Held-out loss, dense:    {loss_of(model, held_out):.4f}")
    upcycle(model.requires_grad_(False), num_experts=4, top_k=2)
    print(f"Held-out loss, upcycled: {loss_of(model, held_out):.4f}")

    fine_tune(convert(model, capacity_factor=1.25), windows[HELD_OUT:], args.out, args.steps)
    held_out = held_out.to(model.device)
    batches = [{"input_ids": held_out, "labels": held_out}]
    print(f"\n{capmoe.frontier(model.eval(), batches, factors=[1.0, 1.1875, None])}\n")

    model.save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")
    plain = AutoModelForCausalLM.from_pretrained(args.out / "model").to(model.device)
    convert(model, capacity_factor=None)  # plain transformers is dropless
    with torch.no_grad():
        gap = (plain(held_out).logits - model(held_out).logits).abs().max()
    print(f"Loaded as a {type(plain).__name__}, its logits differ by at most {gap:.1e}")
    print(f"Held-out loss, shipped:  {loss_of(plain, held_out):.4f}")

    if args.export:
        from capmoe.storage import ExpertFile, export

        export(model, args.export)
        ExpertFile(args.export).attach(model)
        print(f"Held-out loss, mapped:   {loss_of(model, held_out):.4f}")
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=40, do_sample=False)[0]))


@torch.no_grad()
def loss_of(model: nn.Module, ids: torch.Tensor) -> float:
    return model(ids, labels=ids).loss.item()


def fine_tune(model: nn.Module, windows: torch.Tensor, out: Path, steps: int) -> None:
    """Train every router, and the experts of the last four layers."""
    layers = [module for module in model.modules() if isinstance(module, capmoe.MoE)]
    for part in (*(layer.gate for layer in layers), *layers[-4:]):
        part.requires_grad_()
    arguments = TrainingArguments(
        str(out), max_steps=steps, per_device_train_batch_size=BATCH, learning_rate=3e-4,
        logging_steps=5, save_steps=10, save_total_limit=1, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    rows = [{"input_ids": ids, "labels": ids} for ids in windows]
    # The Trainer writes this file last, so an interrupted checkpoint lacks it.
    complete = [path.parent for path in out.glob("checkpoint-*/trainer_state.json")]
    latest = max(complete, key=lambda path: int(path.name.split("-")[1]), default=None)
    prepare_trainer(Trainer(model, arguments, train_dataset=rows)).train(latest and str(latest))


if __name__ == "__main__":
    main()
