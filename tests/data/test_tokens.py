"""Token shards, tokenizers, and the split into training and held-out text."""

import json
import os
import shutil
import tracemalloc
import types
import warnings

import numpy as np
import pytest
import torch

from capmoe.core.files import cache_folder
from capmoe.data.corpus import Corpus
from capmoe.data.shards import TOKEN_DTYPES
from capmoe.data.sources import read_tokens
from capmoe.data.tokens import Tokens, load_tokenizer
from tests.support.texts import default_text, saved_tokenizer

IDS = np.arange(1000) * 7 % 900


def all_ids(tokens):
    return tokens.at(np.arange(len(tokens))).tolist()


def llm_c(ids, count):
    return np.array([20240520, 1, count] + [0] * 253, "<i4").tobytes() + ids.astype("<u2").tobytes()


def write_shard(stem, ids, kind):
    if kind.endswith("npy"):
        np.save(stem, ids if kind == "npy" else ids.astype(">i4").reshape(-1, 20))
    elif kind == "llm.c":
        stem.with_suffix(".bin").write_bytes(llm_c(ids, len(ids)))
    elif kind == "Megatron":
        with warnings.catch_warnings(action="ignore"):
            megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
        builder = megatron.IndexedDatasetBuilder(f"{stem}.bin", np.int32)
        builder.add_document(torch.tensor(ids), [100, len(ids) - 100])
        builder.finalize(f"{stem}.idx")
    elif kind == "datatrove":
        ids.astype("<u4").tofile(f"{stem}.ds")
        stem.with_suffix(".ds.metadata").write_text(f"gpt2|4\n{len(ids)}\n1 kT")
    else:  # OLMo gives raw ids NumPy's suffix
        ids.astype(kind).tofile(f"{stem}.npy" if kind == "uint32" else f"{stem}.bin")


@pytest.mark.parametrize(
    "kind",
    [*TOKEN_DTYPES[1:], "npy", "2-D big-endian npy", "llm.c", "Megatron", "datatrove"],
)
def test_shards_of_every_kind_are_the_same_tokens(tmp_path, kind):
    for name, ids in (("a", IDS[:400]), ("b", IDS[400:]), ("copy", IDS[:400])):
        write_shard(tmp_path / name, ids, kind)
    (tmp_path / "README.md").write_text("Shards")
    options = {"token_dtype": kind if kind in TOKEN_DTYPES else None}
    tokenizer = types.SimpleNamespace(get_vocab=lambda: {"last": 899})
    for vocabulary in ({"tokenizer": tokenizer}, {"vocab_size": 900}):
        assert all_ids(read_tokens([tmp_path], **options, **vocabulary)) == IDS.tolist()


def test_a_folder_of_shards_and_text_is_refused_by_both_names(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    (tmp_path / "book.txt").write_text("text")
    with pytest.raises(ValueError, match=r"could mean .* ids\.npy, or .* book\.txt"):
        read_tokens([tmp_path])


@pytest.mark.parametrize("how", ["replaced", "rewritten"])
def test_a_shard_that_changes_stops_the_reading(tmp_path, how):
    np.save(tmp_path / "a.npy", IDS)
    os.utime(tmp_path / "a.npy", (0, 0))
    tokens = read_tokens([tmp_path], vocab_size=900)
    np.save(tmp_path / ("b.npy" if how == "replaced" else "a.npy"), IDS[::-1])
    if how == "replaced":
        (tmp_path / "b.npy").replace(tmp_path / "a.npy")
    with pytest.raises(ValueError, match=r"a\.npy has changed"):
        all_ids(tokens)


def test_the_cache_may_be_damaged_or_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPMOE_CACHE", str(cache := tmp_path / "cache"))
    (tmp_path / "a.txt").write_bytes(default_text()[:50_000])
    np.save(tmp_path / "a.npy", IDS)
    tokenizer = load_tokenizer(str(saved_tokenizer(tmp_path / "tokenizer")))

    def read():
        return [
            read_tokens([tmp_path / name], vocab_size=size, tokenizer=tokenizer)
            for name, size in (("a.txt", None), ("a.npy", 900))
        ]

    expected = [(tokens.fingerprint, all_ids(tokens)) for tokens in read()]
    (ids,), (scan,) = cache.glob("tokens/*.bin"), cache.glob("shards/*")
    ids.write_bytes(ids.read_bytes()[:-4096] + bytes(4096))
    scan.write_bytes(scan.read_bytes()[:30] + bytes(4) + scan.read_bytes()[34:])
    again = read()
    shutil.rmtree(cache)
    assert [(tokens.fingerprint, all_ids(tokens)) for tokens in again] == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.bin", IDS.astype("<u2"), {"vocab_size": 899}, "has the token id 899"),
        ("a.bin", IDS.astype("<u2"), {"token_dtype": None}, "does not say.*--token-dtype"),
        ("a.bin", IDS.astype("<u2"), {"vocab_size": None}, "needs --vocab-size or --tokenizer"),
        ("a.bin", IDS.astype("<u2"), {"token_dtype": "uint32"}, "has the token id"),
        ("a.bin", IDS.astype("<u4"), {}, "looks like ids that are wider than uint16"),
        ("a.bin", IDS.astype("<i8"), {"token_dtype": "uint32"}, "looks like ids that are wider"),
        ("a.bin", np.frombuffer(llm_c(IDS, 1001), "u1"), {}, "should have 1,001 token ids"),
        ("a.npy", IDS.astype("u4"), {}, "holds uint32, not --token-dtype uint16"),
        ("a.npy", IDS.reshape(2, -1).T, {}, "has an unusable header.*Fortran order"),
        ("a.bin", np.zeros(3, "u1"), {}, "is empty, or is not a whole number"),
        ("a.bin", np.zeros(0, "u1"), {}, "is empty"),
        ("a.npy", IDS - 1, {"token_dtype": None}, "has the token id -1"),
        ("a.npy", IDS / 2, {}, "has an unusable header.*must hold integers"),
        ("a.npy", None, {"token_dtype": None}, "does not say what it holds"),
    ],
)
def test_a_bad_shard_is_refused_by_name(tmp_path, name, content, options, message):
    path = tmp_path / name
    if content is None:
        path.write_text("text")
    else:
        (content.tofile if name.endswith("bin") else lambda path: np.save(path, content))(path)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read_tokens([path], **{"token_dtype": "uint16", "vocab_size": 900} | options)


def test_a_changed_shard_is_scanned_again(tmp_path):
    fingerprints = []
    for ids in (IDS, IDS[::-1]):
        np.save(tmp_path / "a.npy", ids)
        fingerprints.append(read_tokens([tmp_path], vocab_size=900).fingerprint)
    assert fingerprints[0] != fingerprints[1]


def test_memory_does_not_grow_with_the_shards(tmp_path):
    peaks = []
    for size in (20_000_000, 80_000_000):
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
    for is_first_read in (True, False):
        tokens = read_tokens([tmp_path / "a.txt"], tokenizer=tokenizer)
        assert tokenizer.decode(all_ids(tokens)) == text
        assert ("Tokenizing" in capsys.readouterr().err) == is_first_read
    assert tokens.vocabulary == 300 and len(tokens) < len(text)
    with pytest.raises(ValueError, match=r"cannot load the tokenizer .*a\.txt"):
        load_tokenizer(str(tmp_path / "a.txt"))


@pytest.mark.parametrize("kind", ["bytes", "marks the start"])
def test_a_long_line_is_cut_without_changing_its_ids(tmp_path, kind):
    tokenizers = pytest.importorskip("tokenizers")
    line = " ".join(default_text()[:500_000].decode().split()) + "\n"
    if kind == "bytes":
        tokenizer = load_tokenizer(str(saved_tokenizer(tmp_path / "tokenizer")))
    else:  # as Llama 2's tokenizer does
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.normalizer = tokenizers.normalizers.Prepend("▁")
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False)
        tokenizer.train_from_iterator([line], trainer)
    (tmp_path / "a.txt").write_text(line)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": line}))
    expected = tokenizer.encode(line).ids
    for name in ("a.txt", "a.jsonl"):
        shutil.rmtree(cache_folder("tokens"))
        assert all_ids(read_tokens([tmp_path / name], tokenizer=tokenizer)) == expected


@pytest.mark.parametrize("as_bytes", [True, False])
def test_no_held_out_token_is_trained_on(as_bytes):
    tokens = Tokens.of_bytes([bytes(range(250))]) if as_bytes else Tokens([np.arange(250)], 250, {})
    corpus = Corpus(tokens, context=4, batch_size=2)
    batches = map(corpus.training_batches(2000, seed=0), range(2000))
    trained = set(torch.cat(list(batches)).flatten().tolist())
    held_out = set(torch.cat(corpus.held_out(99)).flatten().tolist())
    assert held_out == {*range(10), *range(100, 110), *range(200, 210)}
    assert trained == set(range(250)) - held_out


def test_the_shortest_allowed_text_gives_one_held_out_batch():
    (batch,) = Corpus(Tokens.of_bytes([bytes(400)]), context=9, batch_size=4).held_out(9)
    assert batch.shape == (4, 10)
    with pytest.raises(ValueError, match=r"too short: it has 399 bytes.*at least 400"):
        Corpus(Tokens.of_bytes([bytes(399)]), context=9, batch_size=4)
