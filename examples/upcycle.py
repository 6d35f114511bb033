"""Upcycle some layers of a pretrained model, fine-tune them, print the frontier, and generate.

python examples/upcycle.py [--model NAME] [--text FILE] [--steps N] [--export FILE]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import capmoe
from capmoe.integrations.transformers import upcycle

BATCH, CONTEXT, HELD_OUT_BATCHES = 4, 128, 4
PROMPT = 'In Python, the "while" statement is used'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="UTF-8 text (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--export", type=Path, help="then serve the experts from this GGUF file")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)

    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(device)
    needed = (HELD_OUT_BATCHES + 1) * BATCH * CONTEXT
    if len(tokens) < needed:
        parser.error(f"--text must have at least {needed} tokens, got {len(tokens)}")
    windows = tokens.unfold(0, CONTEXT, CONTEXT)
    windows = windows[torch.randperm(len(windows))]
    batches = [
        {"input_ids": ids, "labels": ids} for ids in windows.split(BATCH) if len(ids) == BATCH
    ]
    held_out, training = batches[:HELD_OUT_BATCHES], batches[HELD_OUT_BATCHES:]

    @torch.no_grad()
    def held_out_loss() -> float:
        return sum(model(**batch).loss.item() for batch in held_out) / len(held_out)

    print(f"Held-out loss, dense:    {held_out_loss():.4f}")
    upcycle(model.requires_grad_(False), num_experts=4, top_k=2, layers=[-4, -3, -2, -1])
    print(f"Held-out loss, upcycled: {held_out_loss():.4f}")

    layers = [module for module in model.modules() if isinstance(module, capmoe.MoE)]
    for layer in layers:
        layer.requires_grad_().capacity_factor = 1.25
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    model.train()
    for step in range(args.steps):
        loss = model(**training[step % len(training)]).loss
        (loss + capmoe.aux_loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step}: loss {loss:.3f}, {capmoe.stats(model).drop_rate:.1%} dropped")

    print(f"\n{capmoe.frontier(model.eval(), held_out)}\n")
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)

    def generate() -> str:
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=40, do_sample=False)[0])

    print(generate())
    if args.export:
        from capmoe.storage import ExpertFile, export

        print(f"\nHeld-out loss, in memory: {held_out_loss():.4f}")
        export(model, args.export)
        file = ExpertFile(args.export)
        file.attach(model)
        print(f"Held-out loss, mapped:    {held_out_loss():.4f}\n\n{generate()}\n\n{file.report()}")


if __name__ == "__main__":
    main()
