"""Time a whole model from one GGUF file on a CPU, beside llama.cpp if that is installed."""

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

import numpy as np
import torch
from torch import Tensor, nn

from capmoe.bench.report import Results, StorageCase
from capmoe.integrations.transformers import load_mapped
from capmoe.storage.mapping import MappedFile, Span

PROMPT_TOKENS, NEW_TOKENS, COLD_TOKENS = 128, 64, 8
# These are the values of `hints` and `predict` in each cold run.
COLD_RUNS = {"hints": (True, False), "no hints": (False, False), "hints, predict": (True, True)}
# An engine starts a sequence. It returns a function that takes tokens and gives the last logits.
Engine = Callable[[], Callable[[list[int]], Tensor]]


def _capmoe(model: nn.Module) -> Engine:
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
    """Feed `ids`. Return the tokens a second of prefill and of decoding, and the logits."""
    feed, started = engine(), time.perf_counter()
    logits, prefilled = [feed(ids[:prompt])], time.perf_counter()
    logits += [feed([token]) for token in ids[prompt:]]
    decoding = (len(ids) - prompt) / (time.perf_counter() - prefilled)
    return prompt / (prefilled - started), decoding, torch.stack(logits)


def _warm(path: Path, ids: list[int], rounds: int) -> Results:
    engines = {"capmoe": _capmoe(load_mapped(path))}
    engines["capmoe, exact=False"] = _capmoe(load_mapped(path, exact=False))
    engines["capmoe, predict"] = _capmoe(load_mapped(path, predict=True))
    if importlib.util.find_spec("llama_cpp"):
        engines["llama.cpp"] = _llama_cpp(path)
    # The first round is a warm-up, which compiles the kernels and reads the file.
    runs = [
        {name: _run(engine, ids, PROMPT_TOKENS) for name, engine in engines.items()}
        for _ in range(rounds + 1)
    ][1:]
    ours = runs[0]["capmoe"][2].log_softmax(1)
    results = {}
    for name in engines:
        log_probs = runs[0][name][2].log_softmax(1)
        results[name] = {
            "prompt_tokens_a_second": statistics.median(run[name][0] for run in runs),
            "tokens_a_second": statistics.median(run[name][1] for run in runs),
            "same_top_token": (log_probs.argmax(1) == ours.argmax(1)).float().mean().item(),
            "divergence": (ours.exp() * (ours - log_probs)).sum(1).mean().item(),
        }
    return results


def _cold(path: Path, ids: list[int], rounds: int) -> Results:
    """Time the first tokens after evicting the file from the page cache."""
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in COLD_RUNS}
    for name, (hints, predict) in list(COLD_RUNS.items()) * rounds:
        gc.collect()  # pages that an earlier model has mapped cannot be dropped
        model = load_mapped(path, hints=hints, predict=predict)
        _capmoe(model)()(ids[:1])
        for file in model.expert_file.catalog.files:
            Span(file, 0, file.size).evict()
        model.expert_file.report(reset=True)
        started = time.perf_counter()
        with warnings.catch_warnings():  # the pager mistakes the eviction for low memory
            warnings.filterwarnings("ignore", "the page cache is thrashing")
            _run(_capmoe(model), ids[:COLD_TOKENS], 1)
        rate = COLD_TOKENS / (time.perf_counter() - started)
        samples[name].append((rate, model.expert_file.report().device_bytes or 0))
        del model
    return {
        name: {
            "tokens_a_second": statistics.median(rate for rate, _ in runs),
            "device_bytes": statistics.median(size for _, size in runs),
        }
        for name, runs in samples.items()
    }


@torch.inference_mode()
def generation_cases(path: Path, rounds: int) -> Iterator[StorageCase]:
    tokenizer = getattr(load_mapped(path), "tokenizer", None)
    if tokenizer is None:
        raise ValueError(f"--model must be a GGUF file with a tokenizer, got {path}")
    ids = tokenizer(topics["assignment"]).input_ids[: PROMPT_TOKENS + NEW_TOKENS]
    details = {"file": path.name, "bytes": MappedFile(path).size}
    title = f"{path.name}, in the page cache: tokens a second, and logits against capmoe's"
    yield StorageCase("warm model", title, details, _warm(path, ids, rounds))
    title = f"{path.name}, from the disk: tokens a second"
    yield StorageCase("cold model", title, details, _cold(path, ids, rounds))
