"""`load_mapped` and `capmoe generate` on one GGUF file."""

import numpy as np
import pytest
import torch

import capmoe
from capmoe.cli import main
from tests.support.compare import assert_near
from tests.support.gguf_models import ARCHITECTURES, tokenizer_keys, written
from tests.support.marks import exhaustive
from tests.support.stored import gguf, write_gguf
from tests.support.texts import default_text

# isort: split
from capmoe.integrations.transformers import convert, load_mapped
from capmoe.storage import export

IDS = torch.randint(2, 300, (2, 20), generator=torch.Generator().manual_seed(0))
YARN = (
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    | {"rope.scaling.original_context_length": 64},
)
CASES = [(name, None, None) for name in ARCHITECTURES] + [("qwen3moe", *YARN)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


# `make test` runs each architecture once, and the two types take turns.
@pytest.mark.parametrize(
    ("architecture", "rope", "keys", "kind"),
    [
        (*case, kind) if (n + turn) % 2 == 0 else exhaustive(*case, kind)
        for n, case in enumerate(CASES)
        for turn, kind in enumerate(["Q8_0", "F32"])
    ],
)
def test_the_loaded_model_is_the_one_that_was_written(path, architecture, rope, keys, kind):
    expected, model = written(architecture, path, kind, keys, rope=rope), load_mapped(path)
    assert type(model) is type(expected)
    assert_near([model(IDS).logits], [expected(IDS).logits], 1e-5)
    inputs = {"input_ids": IDS, "attention_mask": (torch.arange(20) > IDS[:, :1] % 7).long()}
    ours, theirs = (m.generate(**inputs, max_new_tokens=5) for m in (model, expected))
    assert torch.equal(ours, theirs) and capmoe.stats(model).tokens == 2 * 2
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    dense = sum(p.nbytes for name, p in expected.named_parameters() if "experts" not in name)
    assert held < (1.01 if kind == "F32" else 0.6) * dense


@pytest.mark.parametrize(("architecture", "rope", "keys"), CASES)
def test_the_logits_are_llama_cpps(path, architecture, rope, keys):
    llama_cpp = pytest.importorskip("llama_cpp")
    written(architecture, path, keys=keys, rope=rope)
    theirs = llama_cpp.Llama(str(path), logits_all=True, verbose=False, type_k=0, type_v=0)
    theirs.eval(IDS[0].tolist())
    assert_near([load_mapped(path)(IDS).logits[0]], [torch.tensor(theirs.scores[:20])], 2e-3)


def test_the_stated_routing_is_used(path):
    keys = {"expert_weights_scale": 2.5, "expert_weights_norm": False, "expert_gating_func": 2}
    expected = convert(written("qwen3moe", path, keys=keys))
    for block in expected.model.layers:
        block.mlp.gate_scale, block.mlp.normalize_gates, block.mlp.score = 2.5, False, "sigmoid"
    assert_near([load_mapped(path)(IDS).logits], [expected(IDS).logits], 1e-5)


def test_a_scale_of_zero_is_no_scale(path):
    logits, names = [], ("attention.scale", "embedding_scale", "residual_scale")
    for values in ([0.0] * 3, [0.25, 1.0, 1.0]):
        written("granitemoe", path, "Q8_0", dict(zip(names, values, strict=True)))
        (model := load_mapped(path)).tie_weights()
        logits.append(model(IDS).logits)
    assert torch.equal(*logits)


def test_a_chat_starts_and_ends_as_in_llama_cpp(path, capsys):
    tokens, merges = (tokenizer_keys()[f"tokenizer.ggml.{key}"] for key in ("tokens", "merges"))
    keys = {"tokens": [*tokens[:-1], "<|im_end|>"], "merges": merges[:-1], "add_bos_token": True}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    for template in ("a", "<s>a"):
        written("llama", path, keys=keys | {"tokenizer.chat_template": template})
        assert main(["generate", str(path), "--prompt", "", "--max-new-tokens", "1"]) == 0
        assert "prompt: 2 tokens" in capsys.readouterr().err
    assert load_mapped(path).generation_config.eos_token_id == [1, 299]


def test_a_folder_without_a_tokenizer_is_refused(path, capsys):
    written("qwen3moe", path).save_pretrained(path.parent)
    assert main(["generate", str(path.parent), "--prompt", "a"]) == 2
    assert "holds no tokenizer" in capsys.readouterr().err


def test_a_file_loads_in_bf16(path):
    expected = written("granitemoe", path, "Q8_0")(IDS).logits
    logits = load_mapped(path, dtype=torch.bfloat16)(IDS).logits
    assert logits.dtype == torch.bfloat16
    assert_near([logits], [expected], 0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"attention.sliding_window": 4}}, "states llama.attention.sliding_window = 4"),
        ({"keys": {"rope.dimension_count": 8}}, "states llama.rope.dimension_count = 8"),
        ({"keys": {"rope.scaling.type": "longrope"}}, "states llama.rope.scaling.type = longrope"),
        ({"keys": {"attention.causal": False}}, "states llama.attention.causal = False"),
        ({"keys": {"expert_gating_func": 4}}, "states llama.expert_gating_func = 4"),
        ({"keys": {"block_count": 3}}, r"has 3 layers, and experts in \[0, 1\]"),
        ({"keys": {"embedding_length": None}}, "embedding_length must be a positive number"),
        ({"keys": {"attention.head_count_kv": 0}}, "head_count_kv must be a positive number"),
        ({"keys": {"rope.freq_base": 0.0}}, "freq_base must be a positive number"),
        ({"keys": {"block_count": float("inf")}}, "block_count must be a positive number"),
        ({"tensors": {"blk.1.attn_q.weight": None}}, "blk.1.attn_q.weight is missing"),
        ({"tensors": {"rope_freqs.weight": np.ones(8, "f")}}, "rope_freqs.weight has no place"),
    ],
)
def test_nothing_in_the_file_is_ignored(path, changes, message):
    written("llama", path, **changes)
    with pytest.raises(ValueError, match=f"model.gguf.*{message}"):
        load_mapped(path)


def test_other_files_are_refused_by_name(path):
    export(convert(written("llama", path)), path, routed="F32")
    with pytest.raises(ValueError, match="holds only experts"):
        load_mapped(path)
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    write_gguf(path, "glm4moe", tensors)
    with pytest.raises(ValueError, match="is a glm4moe model, and capmoe loads only granitemoe"):
        load_mapped(path)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", ["a", "Ġ", "Ġ1234", "'", "S"]),
        ("refact", ["a", "ĠĠ", "1", "2", "3", "4", "'", "S"]),
        ("qwen2", ["a", "Ġ", "Ġ", "1", "2", "3", "4", "'S"]),
        ("llama-bpe", ["a", "Ġ", "Ġ", "123", "4", "'S"]),
    ],
)
def test_a_byte_level_tokenizer_splits_as_llama_cpp_does(path, pre, pieces):
    written("llama", path, keys={"tokenizer.ggml.pre": pre})
    tokenizer, text = load_mapped(path).tokenizer, default_text()[:300].decode() + " é , 🙂</s>"
    split = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("a  1234'S")
    assert [piece for piece, _ in split] == pieces
    ids = tokenizer(text).input_ids
    assert ids[-1] == 1 and tokenizer.decode(ids) == "<s>" * (pre == "llama-bpe") + text


def test_a_sentencepiece_tokenizer_encodes_and_decodes(path):
    tokens = ["<s>", "</s>", "<unk>", "▁", "a", "b", "ab", "▁a", "<0xC3>", "<0xA9>"]
    keys = {
        "model": "llama", "tokens": tokens, "scores": [0.0] * 6 + [-1.0, -2.0, 0.0, 0.0],
        "token_type": [3, 3, 2] + [1] * 5 + [6, 6], "unknown_token_id": 2, "merges": None,
    }  # fmt: skip
    written("llama", path, keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    tokenizer = load_mapped(path).tokenizer
    assert tokenizer("ab aé").input_ids == [0, 3, 6, 7, 8, 9]
    assert tokenizer.decode([0, 3, 6, 7, 8, 9, 1], skip_special_tokens=True) == "ab aé"


@pytest.mark.parametrize(("source", "flags"), [("file", []), ("folder", ["--raw"]), ("folder", [])])
def test_generate_prints_the_text_and_a_report(path, capsys, source, flags):
    expected, tokenizer = written("qwen2moe", path, "Q8_0"), load_mapped(path).tokenizer
    if source == "folder":
        for part in (expected, tokenizer):
            part.save_pretrained(path.parent)
    ids = tokenizer("import" if flags else "<s>import</s><s>", return_tensors="pt").input_ids
    new = expected.generate(ids, max_new_tokens=8)[0, ids.shape[1] :]
    model = str(path if source == "file" else path.parent)
    argv = ["generate", model, "--prompt", "import", "--max-new-tokens", "8", "--device", "cpu"]
    assert main([*argv, *flags]) == 0
    text, report = capsys.readouterr()
    assert text == tokenizer.decode(new, skip_special_tokens=True) + "\n"
    assert f"prompt: {ids.shape[1]} tokens" in report and "generated: 8 tokens, at " in report
    assert "hit rate: " in report


def test_sampling_follows_the_seed(path, capsys):
    written("llama", path, "Q8_0")
    texts, argv = [], ["generate", str(path), "--prompt", "a", "--max-new-tokens", "8"]
    for seed in "112":
        assert main([*argv, "--temperature", "1", "--seed", seed]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("keys", "flags", "message"),
    [
        ({}, ["--prompt", "", "--raw"], "--prompt must have from 1 to 255 tokens, got 0"),
        ({}, ["--prompt", "\1" * 256, "--raw"], "got 256"),
        ({}, ["--prompt", "a", "--temperature", "-1"], "--temperature must be at least 0"),
        ({"tokenizer.chat_template": "{% if"}, ["--prompt", "a"], "try --raw"),
        ({"tokenizer.ggml.pre": "other"}, ["--prompt", "a"], "it splits text as other"),
        ({"tokenizer.ggml.merges": None}, ["--prompt", "a"], "it lacks tokenizer.ggml.merges"),
        (dict.fromkeys(tokenizer_keys()), ["--prompt", "a"], "holds no tokenizer"),
    ],
)
def test_bad_input_to_generate_is_refused(path, capsys, keys, flags, message):
    written("llama", path, keys=keys)
    assert main(["generate", str(path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_frontier_takes_the_file(path, capsys):
    written("granitemoe", path, "Q8_0")
    path.with_name("text").write_bytes(default_text()[:2000])
    flags = ["--text", path.with_name("text"), "--out", path.with_name("out"), "--factors", 0.5]
    assert main(list(map(str, ["frontier", path, *flags, "--tokens-per-batch", 64]))) == 0
    assert "perplexity" in capsys.readouterr().out


def test_a_batch_of_prompts_generates_what_each_does_alone(path):
    written("qwen3moe", path)
    model, prompts = load_mapped(path), ["hi", "def something long here", "import os"]

    def new_tokens(text):
        inputs = model.tokenizer(text, return_tensors="pt", padding=True)
        return model.generate(**inputs, max_new_tokens=6, min_new_tokens=6)[:, -6:].tolist()

    assert new_tokens(prompts) == [new_tokens(prompt)[0] for prompt in prompts]


@pytest.mark.parametrize("flags", [[], ["--temperature", "50"]], ids=["greedy", "sampling"])
def test_a_checkpoints_own_penalties_and_cut_offs_do_not_apply(path, capsys, flags):
    model, tokenizer = written("qwen2moe", path), load_mapped(path).tokenizer
    ids, temperature = tokenizer("import", return_tensors="pt").input_ids, {"temperature": 50.0}
    torch.manual_seed(0)
    plain = {"do_sample": True, "top_k": 0, **temperature} if flags else {}
    new = model.generate(ids, max_new_tokens=12, **plain)[0, ids.shape[1] :]
    model.generation_config.update(repetition_penalty=9.0, top_p=0.1, do_sample=True)
    for part in (model, tokenizer):
        part.save_pretrained(path.parent)
    argv = ["generate", str(path.parent), "--prompt", "import", "--raw", "--max-new-tokens", "12"]
    assert main([*argv, "--device", "cpu", *flags]) == 0
    assert capsys.readouterr().out == tokenizer.decode(new, skip_special_tokens=True) + "\n"


def test_first_spaces_are_printed_and_a_stop_token_is_not(path, capsys):
    tokens = ["<unk>", "<s>", "</s>", "a", *(f"\u2581{chr(0x4E00 + n)}" for n in range(296))]
    keys = {"model": "llama", "tokens": tokens, "scores": [0.0] * 300, "bos_token_id": 1}
    keys |= {"token_type": [2, 3, 3] + [1] * 297, "eos_token_id": 2}

    def write(**more):
        named = {f"tokenizer.ggml.{key}": value for key, value in (keys | more).items()}
        return written("llama", path, keys=named)

    model, ids = write(), load_mapped(path).tokenizer("a", return_tensors="pt").input_ids
    new = model.generate(ids, max_new_tokens=8, eos_token_id=None)[0, ids.shape[1] :].tolist()
    stop = next(token for token in new if token != new[0])
    write(eot_token_id=stop)
    assert main(["generate", str(path), "--prompt", "a", "--raw", "--device", "cpu"]) == 0
    expected = "".join(tokens[token] for token in new[: new.index(stop)])
    assert capsys.readouterr().out == expected.replace("\u2581", " ") + "\n"
