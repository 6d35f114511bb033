"""Finds the data files among the paths after `--text`, and reads their tokens."""

import json
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Sequence
from mimetypes import guess_type
from pathlib import Path
from typing import TYPE_CHECKING

from capmoe.core.files import cache_folder
from capmoe.data.formats import NotText
from capmoe.data.shards import SUFFIXES, read_header
from capmoe.data.text import TextFile
from capmoe.data.tokens import Tokens, read_shards, tokenize, vocabulary_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# The default text omits installed packages, tests (which some distributions lack) and codec tables.
NOT_DEFAULT_TEXT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
LARGE_TEXT = 1 << 25  # more bytes than this stay out of the temporary folder, which may be memory
MEDIA = re.compile("image/|audio/|video/")
HIDDEN = (".", "__pycache__", "__MACOSX")
# A file of such a name describes a data set, and is no part of it unless it has the text's field.
METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|notice|citation|copying|meta|metadata|md5sums|sha256sums)(\.\w{1,4})?"
    r"|(dataset_infos?|dataset_dict|state|config|tokenizer\w*|special_tokens_map)\.json"
    r"|.*\.(idx|ds\.index|ds\.metadata|ds\.loss)|_success|_(committed|started)_\d+",
    re.IGNORECASE,
)
LeftOut = dict[Path, str]  # the reason for each file that is left out


def read_tokens(
    paths: Sequence[Path] = (),
    *,
    field: str | None = None,
    tokenizer: "Tokenizer | None" = None,
    token_dtype: str | None = None,
    vocab_size: int | None = None,
    ignore: Collection[Path] = (),
) -> Tokens:
    """Read the tokens of files and folders. Inside folders, skip the paths in `ignore`.

    With no paths, the text is the source of the standard library. Without a tokenizer, the tokens
    of text are its bytes.
    """
    ignored, wants_shards = {path.resolve() for path in ignore}, bool(token_dtype or vocab_size)
    texts, shards, left_out = list[TextFile](), list[Path](), LeftOut()
    if not paths:
        stdlib = _walk(Path(sysconfig.get_path("stdlib")), (), {}, NOT_DEFAULT_TEXT)
        texts = _read([TextFile(file, None) for file in stdlib if file.suffix == ".py"], (), {})
    for path in paths:
        if not (path.is_dir() or path.is_file()):
            problem = "is a pipe or a device" if path.exists() else "does not exist"
            raise ValueError(f"--text {path} {problem}; give files or folders")
        names = _walk(path, ignored, left_out) if path.is_dir() else [path]
        files = [TextFile(name, field) for name in names]
        new_shards, new_texts = _shards_or_texts(path, files, wants_shards, left_out)
        shards, texts = shards + new_shards, texts + new_texts

    if field and not any(text.reader for text in texts):
        raise ValueError("--field is for records such as JSON, CSV or Parquet, and --text has none")
    if shards and texts:
        raise ValueError(f"--text mixes text, {texts[0].path}, with token shards, {shards[0]}")
    if shards:
        if not (vocab_size := vocab_size or (tokenizer and vocabulary_of(tokenizer))):
            raise ValueError(f"--text {shards[0]} needs --vocab-size or --tokenizer, as token ids")
        tokens = read_shards(shards, token_dtype, vocab_size)
        _report(f"{len(tokens):,} tokens", shards, {part.path for part in tokens.parts}, left_out)
        return tokens
    if wants_shards:
        raise ValueError("--token-dtype and --vocab-size are for token shards, and --text has none")
    first = {text.digest: text for text in reversed(texts)}  # a copy would leak held-out text
    found, texts = [x.path for x in texts if paths], [x for x in texts if first[x.digest] is x]
    _report(_describe(texts), found, {text.path for text in texts}, left_out)
    if tokenizer is not None:
        return tokenize(texts, tokenizer)
    folder = cache_folder("text") if sum(text.size for text in texts) > LARGE_TEXT else None
    return Tokens.of_bytes((piece.encode() for text in texts for piece in text.pieces()), folder)


def _shards_or_texts(
    path: Path, files: list[TextFile], wants_shards: bool, left_out: LeftOut
) -> tuple[list[Path], list[TextFile]]:
    """Return the token shards among one path's files, or else those that hold text."""
    named = [file for file in files if path.is_dir() and METADATA_FILE.fullmatch(file.path.name)]
    metadata = {file.path: "metadata" for file in named if not file.has_text_field()}
    data = [file for file in files if file.path not in metadata]
    shards = [file.path for file in data if file.path.suffix.lower() in SUFFIXES]
    others = [file.path for file in data if file.path.suffix.lower() not in SUFFIXES]
    if shards and (wants_shards or not others):
        left_out |= metadata | dict.fromkeys(others, "not a token shard")
        return shards, []
    if shards and (any(map(read_header, shards)) or _size(shards) > _size(others)):
        raise ValueError(
            f"--text {path} could mean its token shards, such as {shards[0].name}, or its other "
            f"files, such as {others[0].name}: give --vocab-size for the shards, or name the files"
        )
    if any(file.reader for file in data):  # beside plain text, a README counts as text
        left_out |= metadata
        files = data
    texts = _read(files, metadata, left_out)
    if all(data and text.path in metadata for text in texts):
        raise ValueError(f"--text {path} is empty: it holds no UTF-8 text, except any README")
    return [], texts


def _walk(
    root: Path, ignored: Collection[Path], left_out: LeftOut, skip: Collection[str] = ()
) -> Iterator[Path]:
    """Yield the files in sorted order, without hidden files and caches."""
    seen = set(ignored)  # a symbolic link can form a loop

    def refuse(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        skipped = dict.fromkeys(_outside_index(Path(folder), {*folders, *names}), "not indexed")
        skipped |= {name: "hidden" for name in folders + names if name.startswith(HIDDEN)}
        left_out |= {Path(folder, name): reason for name, reason in skipped.items()}
        folders[:] = sorted(set(folders) - {*skipped, *skip})
        for path in (Path(folder, name) for name in sorted(names)):
            if not path.is_file():
                left_out[path] = "a broken link or a device"
            elif path not in left_out and path.resolve() not in ignored:
                yield path


def _outside_index(folder: Path, names: set[str]) -> set[str]:
    """What Hugging Face's libraries keep beside a data set: caches, and earlier saves' files."""
    if {"blobs", "snapshots"} <= names:  # in the hub's cache, the snapshots link to the blobs
        return names - {"snapshots"}
    tables = {name for name in names if name.endswith(".arrow")}
    try:
        if "dataset_dict.json" in names:
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return {name for name in names if (folder / name / "state.json").exists()} - {*splits}
        if not (tables and {"dataset_info.json", "state.json"} <= names):
            return {name for name in tables if re.fullmatch(r"cache-[0-9a-f]{16}.*", name)}
        index = json.loads((folder / "state.json").read_bytes())["_data_files"]
        listed = {entry["filename"] for entry in index}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"--text {folder} has an unreadable index ({error!r})") from None
    if missing := listed - tables:
        raise ValueError(f"--text {folder} lacks {min(missing)}, which its state.json lists")
    return tables - listed


def _read(files: list[TextFile], metadata: Collection[Path], left_out: LeftOut) -> list[TextFile]:
    """Read each file through, and return those with text. Others, such as images, are left out."""
    problems = {}
    for file in files:
        try:
            if not sum(map(len, file.pieces())):
                left_out[file.path] = "empty"
        except NotText as error:
            problems[file.path] = str(error)
            left_out[file.path] = "no text field" if file.reader else "not UTF-8 text"
    texts = [file for file in files if file.digest and file.size]
    unknown = [x for x in problems if x not in metadata and not MEDIA.match(guess_type(x)[0] or "")]
    if _size(unknown) > _size(text.path for text in texts if text.path not in metadata):
        advice = ". Such files are most of their folder: to read only the others, name them"
        raise ValueError(problems[max(unknown, key=os.path.getsize)] + advice * bool(texts))
    return texts


def _size(files: Iterable[Path]) -> int:
    return sum(map(os.path.getsize, files))


def _describe(texts: list[TextFile]) -> str:
    documents, size = sum(text.documents for text in texts), sum(text.size for text in texts)
    line = f"{documents:,} document(s) and {size:,} bytes"
    if fields := sorted({repr(name) for text in texts for name in text.fields}):
        line += f", from the field {' or '.join(fields)}"
    unread = sorted({repr(key) for text in texts for key in text.unread})
    return line + (f", without the turns' {', '.join(unread)}" if unread else "")


def _report(contents: str, found: list[Path], read: set[Path], left_out: LeftOut) -> None:
    reasons = left_out | dict.fromkeys(found, "a copy")
    rest = "".join(f" Left out {x}: {reason}." for x, reason in reasons.items() if x not in read)
    print(f"Read {len(read):,} file(s): {contents}.{rest}", file=sys.stderr)
