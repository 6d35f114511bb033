"""The tokenizer in one of llama.cpp's files, which splits text as llama.cpp does.

transformers' own converters split Granite's digits in another way, and in 5.17 they confuse the
first token with the last.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.tokenization_utils_base import generate_merges

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
DIGITS = "digits, then as GPT-2"
# The pre-tokenizer of a byte-level vocabulary, by llama.cpp's name for it. None is GPT-2's.
SPLITS = {
    "gpt-2": None, "olmo": None, "mpt": None, "refact": DIGITS, "starcoder": DIGITS,
    "smollm": DIGITS, "qwen2": QWEN2, "deepseek-r1-qwen": QWEN2, "llama-bpe": LLAMA3,
}  # fmt: skip
# llama.cpp ends a turn at these tokens, even if the file does not mark them.
END_TEXTS = (
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>",
)  # fmt: skip
SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def tokenizer_of(path: Path, metadata: Mapping[str, object]) -> PreTrainedTokenizerFast | None:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if keys.get("model", "none") in ("none", "no_vocab"):
        return None
    try:
        return _build(keys)
    except Exception as error:  # the tokenizers library raises a plain Exception
        problem = f"it lacks tokenizer.ggml.{error.args[0]}" if type(error) is KeyError else error
        raise ValueError(f"cannot use the tokenizer in {path}: {problem}") from None


def end_tokens(metadata: Mapping[str, object]) -> list[int]:
    """The ids of the tokens that end a turn."""
    marked = (metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom"))
    tokens = metadata.get("tokenizer.ggml.tokens")
    known = (
        i for i, text in enumerate(tokens if type(tokens) is list else ()) if text in END_TEXTS
    )
    return list(dict.fromkeys([*(end for end in marked if isinstance(end, int)), *known]))


def _build(keys: dict[str, Any]) -> PreTrainedTokenizerFast:
    tokens = keys["tokens"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    named = {
        name: tokens[keys[f"{key}_token_id"]]
        for name, key in SPECIAL.items()
        if f"{key}_token_id" in keys
    }
    if "eos" in named:
        named.setdefault("pad", named["eos"])
    if keys["model"] not in ("llama", "gpt2"):
        raise ValueError(f"its model is {keys['model']}, not llama or gpt2")
    is_sentencepiece = keys["model"] == "llama"
    tokenizer = (_sentencepiece if is_sentencepiece else _byte_level)(keys, vocabulary)
    kinds = list(zip(tokens, keys.get("token_type", ()), strict=False))
    never_split = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
            for token, kind in kinds
            if kind in never_split
        ]
    )
    adds_bos_by_default = is_sentencepiece or keys.get("pre") == "llama-bpe"
    first = ["bos"] if keys.get("add_bos_token", adds_bos_by_default) else []
    last = ["eos"] if keys.get("add_eos_token") else []
    ends = [
        {"id": end, "ids": [keys[f"{end}_token_id"]], "tokens": [named[end]]}
        for end in first + last
    ]
    tokenizer.post_processor = TemplateProcessing([*first, "$A", *last], special_tokens=ends)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=keys.get("tokenizer.chat_template"),
        clean_up_tokenization_spaces=False,
        padding_side="left",  # generation continues from each row's last token
        **{f"{name}_token": token for name, token in named.items()},
    )


def _sentencepiece(keys: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    merges = generate_merges(vocabulary, dict(zip(keys["tokens"], keys["scores"], strict=True)))
    unknown = keys["tokens"][keys.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefixed = keys.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(SPACE)] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefixed))])
    return tokenizer


def _byte_level(keys: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    if keys["pre"] not in SPLITS:
        raise ValueError(f"it splits text as {keys['pre']}, and capmoe knows {', '.join(SPLITS)}")
    split, merges = SPLITS[keys["pre"]], [tuple(pair.split(" ")) for pair in keys["merges"]]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=split == LLAMA3))
    use_regex = split in (None, DIGITS)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)]
    pattern = r"\p{N}" if split == DIGITS else split
    first = [] if pattern is None else [pre_tokenizers.Split(Regex(pattern), "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, *steps])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
