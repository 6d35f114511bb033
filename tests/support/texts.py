"""Text and a tokenizer for tests."""

import functools

import pytest

from capmoe.data.sources import read_tokens


def text_of(paths=(), **options):
    return read_tokens(paths, **options).parts[0].take(slice(None)).tobytes()


default_text = functools.cache(text_of)


def saved_tokenizer(folder, size=300):
    """Save a small byte-level BPE tokenizer in the folder, and return the folder."""
    tokenizer = pytest.importorskip("tokenizers").ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([default_text()[:20_000].decode()], size, show_progress=False)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
