"""Time a whole model from one GGUF file on a CPU, beside llama.cpp if that is installed."""

import gc
import importlib.util
import inspect
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

from capmoe.bench.report import Report, Results
from capmoe.integrations.transformers import load_mapped
from capmoe.storage.mapping import MappedFile, Span

PROMPT_TOKENS, NEW_TOKENS, COLD_TOKENS = 128, 64, 8
# These are the values of `hints` and `predict` in each cold run.
COLD_RUNS = {"hints": (True, False), "no hints": (False, False), "hints, predict": (True, True)}
# An engine feeds one sequence to its model in chunks, and yields the last logits of each chunk.
Engine = Callable[[list[list[int]]], Iterator[Tensor]]


def _capmoe(model: nn.Module, chunks: list[list[int]]) -> Iterator[Tensor]:
    # transformers has renamed this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = None
    for ids in chunks:
        output = model(torch.tensor([ids]), logits_to_keep=1, **{name: cache})
        cache = output[name]
        yield output.logits[0, -1]


def _llama_cpp(path: Path) -> Engine:
    library, threads = importlib.import_module("llama_cpp"), torch.get_num_threads()
    model = library.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)

    def feed(chunks: list[list[int]]) -> Iterator[Tensor]:
        model.reset()
        for ids in chunks:
            model.eval(ids)
            logits = library.llama_get_logits_ith(model.ctx, -1)
            yield torch.tensor(np.ctypeslib.as_array(logits, (model.n_vocab(),)))

    return feed


def _run(engine: Engine, ids: list[int]) -> tuple[dict[str, float], Tensor]:
    """Feed a prompt and then single tokens. Return the speed of each, and the log probabilities."""
    steps = engine([ids[:PROMPT_TOKENS], *([token] for token in ids[PROMPT_TOKENS:])])
    started = time.perf_counter()
    logits, prefilled = [next(steps)], time.perf_counter()
    logits += steps
    speeds = {
        "prompt_tokens_a_second": PROMPT_TOKENS / (prefilled - started),
        "tokens_a_second": (len(logits) - 1) / (time.perf_counter() - prefilled),
    }
    return speeds, torch.stack(logits).log_softmax(1)


def _medians(rounds: list[dict[str, dict[str, float]]]) -> dict[str, dict[str, float]]:
    """The median over the rounds of each metric of each contestant."""
    return {
        name: {metric: median(rows[name][metric] for rows in rounds) for metric in row}
        for name, row in rounds[0].items()
    }


def _warm(path: Path, ids: list[int], rounds: int) -> Results:
    engines: dict[str, Engine] = {
        "capmoe": partial(_capmoe, load_mapped(path)),
        "capmoe, exact=False": partial(_capmoe, load_mapped(path, exact=False)),
        "capmoe, predict": partial(_capmoe, load_mapped(path, predict=True)),
    }
    if importlib.util.find_spec("llama_cpp"):
        engines["llama.cpp"] = _llama_cpp(path)
    # This first run also compiles the kernels and reads the file.
    log_probs = {name: _run(engine, ids)[1] for name, engine in engines.items()}
    results = _medians([{n: _run(e, ids)[0] for n, e in engines.items()} for _ in range(rounds)])
    ours = log_probs["capmoe"]
    for name, theirs in log_probs.items():
        results[name]["divergence"] = (ours.exp() * (ours - theirs)).sum(1).mean().item()
    return results


def _cold(path: Path, ids: list[int], hints: bool, predict: bool) -> dict[str, float]:
    """Time the first tokens after evicting the file from the page cache."""
    gc.collect()  # pages that an earlier model has mapped cannot be dropped
    model = load_mapped(path, hints=hints, predict=predict)
    list(_capmoe(model, [ids[:1]]))
    for file in model.expert_file.catalog.files:
        Span(file, 0, file.size).evict()
    model.expert_file.report(reset=True)
    started = time.perf_counter()
    with warnings.catch_warnings():  # the pager mistakes the eviction for low memory
        warnings.filterwarnings("ignore", "the page cache is thrashing")
        list(_capmoe(model, [[token] for token in ids[:COLD_TOKENS]]))
    rate = COLD_TOKENS / (time.perf_counter() - started)
    return {"tokens_a_second": rate, "device_bytes": model.expert_file.report().device_bytes or 0}


@torch.inference_mode()
def bench_model(path: Path, report: Report) -> None:
    tokenizer, rounds = getattr(load_mapped(path), "tokenizer", None), report.settings.rounds
    if tokenizer is None:
        raise ValueError(f"--model must be a GGUF file with a tokenizer, got {path}")
    ids = tokenizer(topics["assignment"]).input_ids[: PROMPT_TOKENS + NEW_TOKENS]
    file = {"file": path.name, "bytes": MappedFile(path).size}
    title = f"{path.name}, in the page cache, with the KL divergence from capmoe's logits"
    report.add(title, {"what": "warm model", **file, "results": _warm(path, ids, rounds)})
    runs = COLD_RUNS.items()
    cold = [{name: _cold(path, ids, *how) for name, how in runs} for _ in range(rounds)]
    title = f"{path.name}, from the disk"
    report.add(title, {"what": "cold model", **file, "results": _medians(cold)})
