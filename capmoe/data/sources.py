"""From the paths after `--text` to tokens."""

import os
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from capmoe.data import text, tokenizing
from capmoe.data.tokens import SHARD_SUFFIXES, Tokens, of_shards

# Installed packages, tests (which some distributions leave out) and tables of code points.
NOT_DEFAULT_TEXT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
NOT_TEXT_FOLDERS = (".", "__pycache__", "__MACOSX")


def read_tokens(
    paths: Sequence[Path] = (),
    *,
    field: str | None = None,
    tokenizer: Any = None,
    token_dtype: str | None = None,
    vocab_size: int | None = None,
    ignore: Collection[Path] = (),
) -> Tokens:
    """The tokens of files, and of all that folders hold other than what to `ignore`.

    With no paths, the text is the source of the standard library. Without a tokenizer, the tokens
    of text are its bytes.
    """
    ignored = {path.resolve() for path in ignore}
    digests: dict[Path, str] = {}
    shards: list[Path] = []
    if not paths:
        root = Path(sysconfig.get_path("stdlib"))
        sources = [file for file in _walk(root, NOT_DEFAULT_TEXT, ()) if file.suffix == ".py"]
        digests = _usable(sources, None)
    for path in paths:
        if not path.exists():
            raise ValueError(f"--text {path} does not exist; give text files or folders")
        files = list(_walk(path, (), ignored)) if path.is_dir() else [path]
        own = [file for file in files if file.suffix.lower() in SHARD_SUFFIXES]
        # A folder of shards may have a README, and a folder of text may have a model's weights.
        if own and (token_dtype or vocab_size or len(own) == len(files)):
            _note_left_out([f"{file} is no token shard" for file in files if file not in own])
            shards += own
        elif found := _usable(files, field):
            digests |= found
        else:
            raise ValueError(f"--text {path} is empty: it holds no UTF-8 text")

    if shards and digests:
        both = f"{next(iter(digests))} and {shards[0]}"
        raise ValueError(f"--text must be all text or all token shards, got {both}")
    if shards:
        if vocab_size is None and tokenizer is None:
            raise ValueError(f"--text {shards[0]} needs --vocab-size or --tokenizer, as token ids")
        return of_shards(shards, token_dtype, vocab_size or tokenizing.vocabulary_of(tokenizer))
    if token_dtype or vocab_size:
        raise ValueError("--token-dtype and --vocab-size are for token shards, and --text has none")
    # A second copy of a file would put held-out text into training.
    distinct: dict[str, Path] = {}
    for file, digest in digests.items():
        distinct.setdefault(digest, file)
    if tokenizer is not None:
        return tokenizing.tokenized(
            {file: digest for digest, file in distinct.items()}, field, tokenizer
        )
    content = bytearray()
    for file in distinct.values():
        for piece in text.pieces(file, field):
            content += piece.encode()
    return Tokens.of_bytes(content)


def _walk(root: Path, skip: Collection[str], ignored: Collection[Path]) -> Iterator[Path]:
    """Files in an order that no file system changes, without hidden files and caches."""
    seen = set(ignored)  # a link can lead back up

    def refuse(error: OSError) -> None:
        raise error

    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted({n for n in folders if not n.startswith(NOT_TEXT_FOLDERS)} - set(skip))
        paths = [Path(folder, name) for name in sorted(files) if not name.startswith(".")]
        _note_left_out([f"{path} is a broken link" for path in paths if not path.exists()])
        yield from (path for path in paths if path.is_file() and path.resolve() not in ignored)


def _usable(files: list[Path], field: str | None) -> dict[Path, str]:
    """Each text's digest. A folder may hold pictures too, which are named and left out."""
    digests, problems = {}, []
    for file in files:
        try:
            if digest := text.digest(file, field):
                digests[file] = digest
        except text.NotText as error:
            problems.append(str(error))
    if problems and not digests:
        raise ValueError(problems[0])
    _note_left_out(problems)
    return digests


def _note_left_out(problems: list[str]) -> None:
    if problems:
        print(f"Leaving out {len(problems)} file(s), first: {problems[0]}", file=sys.stderr)
