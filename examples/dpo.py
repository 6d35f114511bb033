"""Upcycle a chat model, tune it with LoRA by DPO, save the adapter, and load it in a new process.

python examples/dpo.py --out DIR [--model NAME] [--steps N]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from trl import DPOConfig, DPOTrainer

from capmoe.integrations.transformers import load_pretrained, prepare_trainer, upcycle

PROMPT = "What is 12 + 7?"


def preferences() -> Dataset:
    """Each prompt asks for a sum, and the bare answer is preferred to a wordy one."""
    return Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
                "chosen": [{"role": "assistant", "content": f"{a + b}"}],
                "rejected": [{"role": "assistant", "content": f"Well, I think that is {a + b}."}],
            }
            for a in range(2, 8)
            for b in range(2, 8)
        ]
    )


@torch.no_grad()
def logits_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    return model.eval()(**tokenizer(PROMPT, return_tensors="pt").to(model.device)).logits.cpu()


def tune(args: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = upcycle(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), 4)
    lora = LoraConfig(
        r=4,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        modules_to_save=["mlp.gate"],
    )
    config = DPOConfig(
        str(args.out), max_steps=args.steps, per_device_train_batch_size=2, learning_rate=2e-4,
        logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, bf16=False,
        gradient_checkpointing=False, use_cpu=not torch.cuda.is_available(),
    )  # fmt: skip
    trainer = DPOTrainer(
        model,
        args=config,
        train_dataset=preferences(),
        processing_class=tokenizer,
        peft_config=lora,
    )
    prepare_trainer(trainer).train()
    trainer.save_model()
    first, *_, last = (line["rewards/margins"] for line in trainer.state.log_history[:-1])
    print(f"The margin went from {first:.4f} to {last:.4f}")
    torch.save(logits_of(trainer.model, tokenizer), args.out / "logits.pt")


def check(folder: Path) -> None:
    model = load_pretrained(folder, dtype=torch.float32)
    logits = logits_of(model, AutoTokenizer.from_pretrained(folder))
    gap = (logits - torch.load(folder / "logits.pt")).abs().max()
    print(f"Loaded in another process, its logits differ by at most {gap:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/dpo"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8, help="at least 2")
    parser.add_argument("--check", action="store_true", help="only load what --out holds")
    args = parser.parse_args()
    if args.check:
        check(args.out)
    else:
        tune(args)
        subprocess.run([sys.executable, __file__, "--check", "--out", args.out], check=True)


if __name__ == "__main__":
    main()
