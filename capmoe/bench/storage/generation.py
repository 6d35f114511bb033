"""A whole model from one GGUF file on a CPU, beside llama.cpp where that is installed."""

import gc
import importlib
import importlib.util
import inspect
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capmoe.integrations.transformers import load_mapped
from capmoe.storage.paging.mapping import MappedFile, Span

PROMPT_TOKENS, NEW_TOKENS, COLD_TOKENS = 128, 64, 8
OPTIONS: dict[str, dict[str, Any]] = {
    "hints": {}, "no hints": {"hints": False}, "hints, predict": {"predict": True},
}  # fmt: skip
# Starts a sequence, and returns what feeds it tokens and gives the last one's logits.
Engine = Callable[[], Callable[[list[int]], Tensor]]


def _ours(model: Any) -> Engine:
    # transformers has renamed this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def start() -> Callable[[list[int]], Tensor]:
        cache = None

        def feed(ids: list[int]) -> Tensor:
            nonlocal cache
            output = model(torch.tensor([ids]), logits_to_keep=1, **{name: cache})
            cache = output[name]
            return output.logits[0, -1]

        return feed

    return start


def _llama_cpp(path: Path) -> Engine:
    library, threads = importlib.import_module("llama_cpp"), torch.get_num_threads()
    model = library.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)

    def feed(ids: list[int]) -> Tensor:
        model.eval(ids)
        logits = library.llama_get_logits_ith(model.ctx, -1)
        return torch.tensor(np.ctypeslib.as_array(logits, (model.n_vocab(),)))

    def start() -> Callable[[list[int]], Tensor]:
        model.reset()
        return feed

    return start


def _run(engine: Engine, ids: list[int], prompt: int) -> tuple[float, float, Tensor]:
    """Tokens a second of the prompt and after it, and the logits. All engines get the same text."""
    feed, began = engine(), time.perf_counter()
    logits, between = [feed(ids[:prompt])], time.perf_counter()
    logits += [feed([token]) for token in ids[prompt:]]
    decoding = (len(ids) - prompt) / (time.perf_counter() - between)
    return prompt / (between - began), decoding, torch.stack(logits)


def _warm(path: Path, ids: list[int], rounds: int) -> dict[str, Any]:
    engines = {"capmoe": _ours(load_mapped(path))}
    engines["capmoe, exact=False"] = _ours(load_mapped(path, exact=False))
    engines["capmoe, predict"] = _ours(load_mapped(path, predict=True))
    if importlib.util.find_spec("llama_cpp"):
        engines["llama.cpp"] = _llama_cpp(path)
    # The first round compiles and reads.
    runs = [
        {name: _run(engine, ids, PROMPT_TOKENS) for name, engine in engines.items()}
        for _ in range(rounds + 1)
    ][1:]
    ours = runs[0]["capmoe"][2].log_softmax(1)
    results = {}
    for name in engines:
        own = runs[0][name][2].log_softmax(1)
        results[name] = {
            "prompt_tokens_a_second": statistics.median(run[name][0] for run in runs),
            "tokens_a_second": statistics.median(run[name][1] for run in runs),
            "same_top_token": (own.argmax(1) == ours.argmax(1)).float().mean().item(),
            "divergence": (ours.exp() * (ours - own)).sum(1).mean().item(),
        }
    return results


def _cold(path: Path, ids: list[int], rounds: int) -> dict[str, Any]:
    """The first tokens after the file has left the page cache."""
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in OPTIONS}
    for name in list(OPTIONS) * rounds:
        gc.collect()  # pages that an earlier model has mapped cannot be dropped
        model = load_mapped(path, **OPTIONS[name])
        _ours(model)()(ids[:1])
        for file in model.expert_file.catalog.files:
            Span(file, 0, file.size).evict()
        model.expert_file.report(reset=True)
        began = time.perf_counter()
        with warnings.catch_warnings():  # the pager takes our eviction for a lack of memory
            warnings.filterwarnings("ignore", "the page cache is thrashing")
            _run(_ours(model), ids[:COLD_TOKENS], 1)
        rate = COLD_TOKENS / (time.perf_counter() - began)
        samples[name].append((rate, model.expert_file.report().device_bytes or 0))
        del model
    return {
        name: {
            "tokens_a_second": statistics.median(rate for rate, _ in own),
            "device_bytes": statistics.median(size for _, size in own),
        }
        for name, own in samples.items()
    }


@torch.inference_mode()
def generation_cases(path: Path, rounds: int) -> Iterator[dict[str, Any]]:
    tokenizer = getattr(load_mapped(path), "tokenizer", None)
    if tokenizer is None:
        raise ValueError(f"--model must be a GGUF file with a tokenizer, got {path}")
    ids = tokenizer(topics["assignment"]).input_ids[: PROMPT_TOKENS + NEW_TOKENS]
    about = {"file": path.name, "bytes": MappedFile(path).size}
    yield {"what": "warm model", **about, "results": _warm(path, ids, rounds)}
    yield {"what": "cold model", **about, "results": _cold(path, ids, rounds)}
