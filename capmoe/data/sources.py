"""Finds the data files among the paths after `--text`, and reads their tokens."""

import mimetypes
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from capmoe.data import text
from capmoe.data.formats import NoRecords, NotText
from capmoe.data.shards import SUFFIXES, read_header
from capmoe.data.tokens import Tokens, read_shards, tokenize, vocabulary_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# The default text omits installed packages, tests (which some distributions lack) and codec tables.
NOT_DEFAULT_TEXT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
NOT_TEXT_FOLDERS = (".", "__pycache__", "__MACOSX")
# These files describe a data set, and are not part of it.
METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|notice|citation|copying|meta|metadata|md5sums|sha256sums)(\.\w{1,4})?"
    r"|(dataset_infos?|dataset_dict|state|config|tokenizer\w*|special_tokens_map)\.json"
    r"|.*\.(idx|ds\.index|ds\.metadata|ds\.loss)|_success|_(committed|started)_\d+",
    re.IGNORECASE,
)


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
    ignored = {path.resolve() for path in ignore}
    digests: dict[Path, str] = {}
    shards: list[Path] = []
    wants_shards = bool(token_dtype or vocab_size)
    if not paths:
        root = Path(sysconfig.get_path("stdlib"))
        sources = [file for file in _walk(root, NOT_DEFAULT_TEXT, ()) if file.suffix == ".py"]
        digests = _text_digests(sources, None)
    for path in paths:
        if not path.exists():
            raise ValueError(f"--text {path} does not exist; give text files or folders")
        if not (path.is_dir() or path.is_file()):
            raise ValueError(
                f"--text {path} is a pipe or a device, which cannot be read twice: give a file"
            )
        files = list(_walk(path, (), ignored)) if path.is_dir() else [path]
        new_shards, new_digests = _shards_or_texts(path, files, field, wants_shards)
        shards, digests = shards + new_shards, digests | new_digests

    if field and not any(map(text.has_records, digests)):
        raise ValueError("--field is for records such as JSON, CSV or Parquet, and --text has none")
    if shards and digests:
        both = f"{next(iter(digests))} and {shards[0]}"
        raise ValueError(f"--text must be all text or all token shards, got {both}")
    if shards:
        if not vocab_size and tokenizer is not None:
            vocab_size = vocabulary_of(tokenizer)
        if not vocab_size:
            raise ValueError(f"--text {shards[0]} needs --vocab-size or --tokenizer, as token ids")
        return read_shards(shards, token_dtype, vocab_size)
    if wants_shards:
        raise ValueError("--token-dtype and --vocab-size are for token shards, and --text has none")
    # A second copy of a file would put held-out text into training.
    distinct: dict[str, Path] = {}
    for file, digest in digests.items():
        distinct.setdefault(digest, file)
    digests = {file: digest for digest, file in distinct.items()}
    if tokenizer is not None:
        return tokenize(digests, field, tokenizer)
    return Tokens.of_bytes(piece.encode() for _, piece in text.pieces_of_all(digests, field))


def _shards_or_texts(
    path: Path, files: list[Path], field: str | None, wants_shards: bool
) -> tuple[list[Path], dict[Path, str]]:
    """Return the token shards among one path's files, or else the digests of its text files."""
    data = [file for file in files if not (path.is_dir() and METADATA_FILE.fullmatch(file.name))]
    shards = [file for file in data if file.suffix.lower() in SUFFIXES]
    others = [file for file in data if file.suffix.lower() not in SUFFIXES]
    if shards and (wants_shards or not others):
        _note_left_out([f"{file} is no token shard" for file in others])
        return shards, {}
    if shards and (any(map(read_header, shards)) or _size(shards) > _size(others)):
        raise ValueError(
            f"--text {path} could mean its token shards, such as {shards[0].name}, or its other "
            f"files, such as {others[0].name}: give --vocab-size for the shards, or name the files"
        )
    # Beside plain text a README counts as text, unless it is the only file that can be read.
    candidates = files if not any(map(text.has_records, others)) else data
    digests = _text_digests(candidates, field, set(files) - set(data) if data else ())
    if not digests:
        raise ValueError(f"--text {path} is empty: it holds no UTF-8 text")
    plain = [file for file in digests if not text.has_records(file)]
    if plain and len(plain) < len(digests):
        print(
            f"Reading {len(plain)} other file(s) beside records, first: {plain[0]}", file=sys.stderr
        )
    return [], digests


def _walk(root: Path, skip: Collection[str], ignored: Collection[Path]) -> Iterator[Path]:
    """Yield the files in sorted order, without hidden files and caches."""
    seen = set(ignored)  # a symbolic link can form a loop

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


def _text_digests(
    files: list[Path], field: str | None, metadata: Collection[Path] = ()
) -> dict[Path, str]:
    """Return each text file's digest. Other files, such as images, are reported and left out."""
    digests, problems = {}, {}
    for file in files:
        try:
            if digest := text.digest(file, field):
                digests[file] = digest
        except NotText as error:
            if text.has_records(file) and not isinstance(error, NoRecords):
                raise  # leaving out a file of records would lose data
            problems[file] = str(error)
    if problems and all(file in metadata for file in digests):
        raise ValueError(next(iter(problems.values())))
    unknown = [file for file in problems if file not in metadata and not _is_media(file)]
    if _size(unknown) > _size(digests):
        raise ValueError(
            f"{problems[max(unknown, key=os.path.getsize)]}. That would leave the smaller part "
            f"of its folder, such as {next(iter(digests)).name}: if that is meant, name those files"
        )
    _note_left_out(list(problems.values()))
    return digests


def _size(files: Iterable[Path]) -> int:
    return sum(map(os.path.getsize, files))


def _is_media(file: Path) -> bool:
    return (mimetypes.guess_type(file)[0] or "").startswith(("image/", "audio/", "video/"))


def _note_left_out(problems: list[str]) -> None:
    if problems:
        print(f"Leaving out {len(problems)} file(s), first: {problems[0]}", file=sys.stderr)
