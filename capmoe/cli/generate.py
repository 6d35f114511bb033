"""`capmoe generate`."""

import argparse
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch

from capmoe.cli import flags
from capmoe.cli.parser import need_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, a checkpoint's folder, or a name on the hub")
    add("--prompt", required=True, metavar="TEXT")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-new-tokens", type=flags.count, default=256, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--experts", type=Path, metavar="GGUF", help="map a checkpoint's experts from this file")
    add("--inexact", action="store_true", help="round activations as llama.cpp does, for speed")
    add("--no-hints", action="store_true", help="let the kernel read ahead as it likes")
    add("--predict", action="store_true", help="also read what the next layer is likely to need")
    flags.add_loading(parser)
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature must be at least 0, got {args.temperature}")
    need_extra("transformers", "transformers")
    flags.need_storage()
    from transformers import TextStreamer

    from capmoe.integrations.transformers import apply_settings, load_mapped, settings_file
    from capmoe.integrations.transformers.mapped import load_tokenizer

    model = load_mapped(
        args.model,
        args.experts,
        dtype=getattr(torch, args.dtype) if args.dtype else "auto",
        device=flags.device_of(args),
        hints=not args.no_hints,
        predict=args.predict,
        exact=not args.inexact,
    )
    if saved := settings_file.find(args.model):
        apply_settings(model, saved)
    tokenizer = getattr(model, "tokenizer", None) or load_tokenizer(args.model)
    ids = _prompt(tokenizer, args).to(model.device)
    room = model.config.max_position_embeddings - ids.shape[1]
    if not ids.numel() or room < 1:
        raise ValueError(
            f"--prompt must have from 1 to {room + ids.shape[1] - 1:,} tokens, got {ids.shape[1]:,}"
        )
    if ids.max() >= (known := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"--prompt has the token id {ids.max()}, and the model has {known}")

    torch.manual_seed(args.seed)
    # Some checkpoints ask for spaces before punctuation to be removed, which would corrupt code.
    decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    streamer = _Timed(TextStreamer(tokenizer, skip_prompt=True, **decoding))
    sampling = {"temperature": args.temperature} if args.temperature > 1e-6 else {}
    with torch.inference_mode():
        model(ids[:, :1])  # compiles the kernels, which is no part of the speed
        model.expert_file.report(reset=True)
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(args.max_new_tokens, room),
            do_sample=bool(sampling),
            streamer=streamer,
            **sampling,
        )
    print(f"\n{streamer.summary(ids.shape[1])}\n{model.expert_file.report()}", file=sys.stderr)


def _prompt(tokenizer: Any, args: argparse.Namespace) -> torch.Tensor:
    if args.raw or not tokenizer.chat_template:
        return tokenizer(args.prompt, return_tensors="pt").input_ids
    from jinja2 import TemplateError

    chat = [{"role": "user", "content": args.prompt}]
    try:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"the model's chat template fails ({error}): try --raw") from None
    ids = tokenizer(text, add_special_tokens=False).input_ids
    # llama.cpp's converter lets a template leave the first token to the tokenizer.
    first = [tokenizer.bos_token_id]
    if Path(args.model).is_file() and tokenizer("").input_ids[:1] == first != ids[:1]:
        ids = first + ids
    return torch.tensor([ids], dtype=torch.int64)


class _Timed:
    """A streamer is handed the prompt, and then each new token."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.end, self.times = streamer, streamer.end, list[float]()

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.streamer.put(ids)

    def summary(self, prompt_tokens: int) -> str:
        start, first, *later = self.times
        rate = f", at {len(later) / (later[-1] - first):.1f} tokens a second" if later else ""
        return (
            f"prompt: {prompt_tokens:,} tokens, at {prompt_tokens / (first - start):.1f} tokens a "
            f"second\ngenerated: {1 + len(later):,} tokens{rate}"
        )
