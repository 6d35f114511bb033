"""What comes before a `Step`, without torch's cost for each small operation."""

from typing import Any

import numpy as np

from capmoe.storage.cpu.products import jit


@jit
def dropless_plan(logits: Any, top_k: int, sigmoid: bool, normalize: bool, scale: float) -> Any:
    """The gates, offsets and assignments of plain top-k routing. The logits must be finite."""
    tokens, num_experts = logits.shape
    experts, gates = np.empty((tokens, top_k), np.int32), np.empty((tokens, top_k), np.float32)
    offsets = np.zeros(num_experts + 1, np.int32)
    for token in range(tokens):
        left = logits[token].copy()
        for choice in range(top_k):
            experts[token, choice] = best = left.argmax()  # the lower one on a tie
            left[best] = -np.inf
            offsets[best + 1] += 1
        own = logits[token].astype(np.float64)
        strengths = -np.logaddexp(0.0, -own) if sigmoid else own
        chosen = strengths[experts[token]]
        if normalize or not sigmoid:
            peak = chosen[0]
            chosen -= peak + np.log(np.exp((chosen if normalize else strengths) - peak).sum())
        for choice in range(top_k):
            gates[token, choice] = scale * np.exp(chosen[choice])
    for expert in range(num_experts):
        offsets[expert + 1] += offsets[expert]
    assignments, ends = np.empty(tokens * top_k, np.int32), offsets.copy()
    for assignment, expert in enumerate(experts.ravel()):
        assignments[ends[expert]] = assignment
        ends[expert] += 1
    return gates, offsets, assignments


@jit
def all_finite(values: Any) -> Any:
    return np.isfinite(values).all()
