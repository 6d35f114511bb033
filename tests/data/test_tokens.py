"""Token shards, tokenizers, and the split into training and held-out text."""

import tracemalloc

import numpy as np
import pytest
import torch

from capmoe.data.corpus import Corpus
from capmoe.data.sources import read_tokens
from capmoe.data.tokenizing import load_tokenizer
from capmoe.data.tokens import Tokens
from tests.support.texts import default_text, saved_tokenizer

IDS = np.arange(1000) * 7 % 900


def everything(tokens):
    return tokens.at(np.arange(len(tokens))).tolist()


@pytest.mark.parametrize("kind", ["uint16", "uint32", "npy", "2-D big-endian npy", "llm.c"])
def test_shards_of_every_kind_are_the_same_tokens(tmp_path, kind):
    for name, ids in (("a", IDS[:400]), ("b", IDS[400:]), ("copy", IDS[:400])):
        if kind.endswith("npy"):
            np.save(tmp_path / name, ids if kind == "npy" else ids.astype(">i4").reshape(-1, 20))
        elif kind == "llm.c":
            header = np.array([20240520, 1, len(ids)] + [0] * 253, "<i4").tobytes()
            (tmp_path / f"{name}.bin").write_bytes(header + ids.astype("<u2").tobytes())
        else:
            ids.astype(kind).tofile(tmp_path / f"{name}.bin")
    (tmp_path / "README.md").write_text("Shards")
    dtype = kind if kind.startswith("uint") else None
    assert everything(read_tokens([tmp_path], token_dtype=dtype, vocab_size=900)) == IDS.tolist()


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.bin", IDS.astype("<u2"), {"vocab_size": 899}, "has the token id 899"),
        ("a.bin", IDS.astype("<u2"), {"token_dtype": None}, "does not say.*--token-dtype"),
        ("a.bin", IDS.astype("<u2"), {"vocab_size": None}, "needs --vocab-size or --tokenizer"),
        ("a.bin", IDS.astype("<u2"), {"token_dtype": "uint32"}, "has the token id"),
        ("a.bin", IDS.astype("<u4"), {}, "looks like uint32"),
        ("a.bin", np.zeros(3, "u1"), {}, "is not a whole number"),
        ("a.bin", np.zeros(0, "u1"), {}, "is empty"),
        ("a.npy", IDS - 1, {}, "has the token id -1"),
        ("a.npy", IDS / 2, {}, "must hold integers"),
        ("a.npy", None, {}, "is not a NumPy array"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, name, content, options, message):
    path = tmp_path / name
    if content is None:
        path.write_text("text")
    else:
        (content.tofile if name.endswith("bin") else lambda path: np.save(path, content))(path)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read_tokens([path], **{"token_dtype": "uint16", "vocab_size": 900} | options)


def test_a_changed_shard_is_scanned_again(tmp_path):
    facts = []
    for ids in (IDS, IDS[::-1]):
        np.save(tmp_path / "a.npy", ids)
        facts.append(read_tokens([tmp_path], vocab_size=900).facts)
    assert facts[0] != facts[1]


def test_memory_does_not_grow_with_the_shards(tmp_path):
    peaks = []
    for size in (20_000_000, 200_000_000):
        with (tmp_path / "a.bin").open("wb") as file:
            file.truncate(size)
        tracemalloc.start()
        tokens = read_tokens([tmp_path], token_dtype="uint16", vocab_size=9)
        corpus = Corpus(tokens, context=8, batch_size=4)
        assert len(corpus.held_out(5)) == 5 and len(corpus.training_batches(9, 0)(8)) == 4
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.01 * peaks[0]


def test_text_is_tokenized_once(tmp_path, capsys):
    text = default_text()[:200_000].decode().rpartition("\n")[0].rstrip() + "\n"
    (tmp_path / "a.txt").write_text(text)
    tokenizer = load_tokenizer(str(saved_tokenizer(tmp_path / "tokenizer")))
    tokenizer.enable_truncation(10)
    for said in (True, False):
        tokens = read_tokens([tmp_path / "a.txt"], tokenizer=tokenizer)
        assert tokenizer.decode(everything(tokens)) == text
        assert ("Tokenizing" in capsys.readouterr().err) == said
    assert tokens.vocabulary == 300 and len(tokens) < len(text)
    with pytest.raises(ValueError, match=r"cannot load the tokenizer .*a\.txt"):
        load_tokenizer(str(tmp_path / "a.txt"))


@pytest.mark.parametrize("as_bytes", [True, False])
def test_no_held_out_token_is_trained_on(as_bytes):
    tokens = Tokens.of_bytes(bytes(range(250))) if as_bytes else Tokens([np.arange(250)], 250)
    corpus = Corpus(tokens, context=4, batch_size=2)
    batches = map(corpus.training_batches(2000, seed=0), range(2000))
    trained = set(torch.cat(list(batches)).flatten().tolist())
    held_out = set(torch.cat(corpus.held_out(99)).flatten().tolist())
    assert held_out == {*range(10), *range(100, 110), *range(200, 210)}
    assert trained == set(range(250)) - held_out


def test_the_least_text_gives_one_held_out_batch():
    (batch,) = Corpus(Tokens.of_bytes(bytes(400)), context=9, batch_size=4).held_out(9)
    assert batch.shape == (4, 10)
    with pytest.raises(ValueError, match=r"too short: it has 399 bytes.*at least 400"):
        Corpus(Tokens.of_bytes(bytes(399)), context=9, batch_size=4)
