"""The commands for experts that stay in a file: `capmoe inspect` and `capmoe generate`."""

import argparse
import math
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from capmoe.cli import flags
from capmoe.cli.parser import need_extra

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast


def add_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="GGUF, safetensors, or their folder"
    )
    parser.set_defaults(command=_inspect)


def _inspect(args: argparse.Namespace) -> None:
    flags.need_storage()
    from capmoe.storage import ExpertFile

    print(ExpertFile(args.file))


def add_generate(parser: argparse.ArgumentParser) -> None:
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
    parser.set_defaults(command=_generate)


def _generate(args: argparse.Namespace) -> None:
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature must be at least 0, got {args.temperature}")
    need_extra("transformers", "transformers")
    flags.need_storage()
    from transformers import GenerationConfig

    from capmoe.integrations.transformers import load_mapped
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
    tokenizer = getattr(model, "tokenizer", None) or load_tokenizer(args.model)
    ids = _prompt(tokenizer, args).to(model.device)
    room = model.config.max_position_embeddings - ids.shape[1]
    if not ids.numel() or room < 1:
        raise ValueError(
            f"--prompt must have from 1 to {room + ids.shape[1] - 1:,} tokens, got {ids.shape[1]:,}"
        )
    if ids.max() >= (vocabulary := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"--prompt has the token id {ids.max()}, and the model has {vocabulary}")

    torch.manual_seed(args.seed)
    # Keep only the special tokens. The checkpoint's penalties and cut-offs would change the output.
    kept = ("bos_token_id", "eos_token_id", "pad_token_id")
    model.generation_config = GenerationConfig(
        **{name: getattr(model.generation_config, name) for name in kept}
    )
    streamer = _Streamer(tokenizer.backend_tokenizer, model.generation_config.eos_token_id)
    sampling = {"temperature": args.temperature, "top_k": 0} if args.temperature > 1e-6 else {}
    with torch.inference_mode():
        model(ids[:, :1])  # this compiles the kernels before the timing starts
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


def _prompt(tokenizer: "PreTrainedTokenizerFast", args: argparse.Namespace) -> torch.Tensor:
    if args.raw or not tokenizer.chat_template:
        return tokenizer(args.prompt, return_tensors="pt").input_ids
    from jinja2 import TemplateError

    chat = [{"role": "user", "content": args.prompt}]
    try:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"the model's chat template fails ({error}): try --raw") from None
    ids = tokenizer(text, add_special_tokens=False).input_ids
    # The chat template of a GGUF file may rely on the tokenizer to add the BOS token.
    bos = [tokenizer.bos_token_id]
    if Path(args.model).is_file() and tokenizer("").input_ids[:1] == bos != ids[:1]:
        ids = bos + ids
    return torch.tensor([ids], dtype=torch.int64)


class _Streamer:
    """Prints and times new tokens. `generate` calls `put` with the prompt, then with each token."""

    def __init__(self, tokenizer: "Tokenizer", stop_tokens: int | list[int] | None) -> None:
        self.tokenizer, self.times, self.unprinted = tokenizer, list[float](), list[int]()
        self.stop_tokens = stop_tokens if isinstance(stop_tokens, list) else [stop_tokens]

    def put(self, ids: torch.Tensor) -> None:
        from tokenizers.decoders import DecodeStream

        self.times.append(time.perf_counter())
        if len(self.times) == 1:  # a token's leading space depends on the tokens before it
            self.stream = DecodeStream(ids.flatten().tolist(), skip_special_tokens=True)
        elif ids.item() not in self.stop_tokens:
            text = self.stream.step(self.tokenizer, ids.item())
            self.unprinted = [] if text else [*self.unprinted, int(ids)]
            print(text or "", end="", flush=True)

    def end(self) -> None:
        print(self.tokenizer.decode(self.unprinted))  # these tokens hold an unfinished character

    def summary(self, prompt_tokens: int) -> str:
        start, first, *later = self.times
        rate = f", at {len(later) / (later[-1] - first):.1f} tokens a second" if later else ""
        return (
            f"prompt: {prompt_tokens:,} tokens, at {prompt_tokens / (first - start):.1f} tokens a "
            f"second\ngenerated: {1 + len(later):,} tokens{rate}"
        )
