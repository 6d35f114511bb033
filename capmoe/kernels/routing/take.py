"""Routing, stage 1, for choices that were made elsewhere. It leaves what `choose` would."""

import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Choices, Routed
from capmoe.kernels import tiles
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.choose import Partials, router_constants, store_choices, store_partials
from capmoe.kernels.routing.scores import real_tokens


@triton.jit(do_not_specialize=["T", "R", "tokens_per_program"])
def take_kernel(
    given_ptr, weights_ptr, mask_ptr, experts_ptr, scores_ptr, gates_ptr, slots_ptr, rows_ptr,
    assignments_ptr, counts_ptr, loads_ptr, probs_ptr, tallies_ptr, T, R, tokens_per_program,
    E: tl.constexpr, K: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    experts = tl.arange(0, triton.next_power_of_2(E))
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    counts = tl.zeros((BLOCK_T, experts.shape[0]), tl.int32)
    loads = tl.zeros_like(counts)
    num_real = tl.zeros((BLOCK_T,), tl.float32)
    num_usable = tl.zeros((BLOCK_T,), tl.float32)

    begin = tl.program_id(0) * tokens_per_program
    for first in range(begin, tl.minimum(begin + tokens_per_program, T), BLOCK_T):
        tokens = first + tl.arange(0, BLOCK_T)
        real = real_tokens(mask_ptr, tokens, T)
        routed = real if loads_ptr is None else tokens < T
        assignments = tokens[:, None] * K + choices
        inside = (tokens < T)[:, None] & (choices < K)
        given = tl.load(given_ptr + assignments, inside, -1)
        weights = tl.load(weights_ptr + assignments, inside, 0.0)
        named = (given >= 0) & (given < E) & routed[:, None]
        broken = tl.max((named & ~(weights < float("inf"))).to(tl.int32), 1) > 0
        asked = named & ~broken[:, None] & (weights > -float("inf"))

        wishes = tl.where(asked, given, -1).to(tl.int32)
        for choice in range(K):
            wish = tl.max(tl.where(choices == choice, wishes, -1), 1)
            asks = experts[None, :] == wish[:, None]
            counts += asks.to(tl.int32)
            if loads_ptr is not None:
                loads += (asks & real[:, None]).to(tl.int32)
        num_real += real.to(tl.float32)
        num_usable += (real & ~broken).to(tl.float32)

        scores = tl.where(broken[:, None], float("nan"), tl.where(asked, weights, 0.0))
        tl.store(experts_ptr + assignments, given, inside)
        store_choices(
            scores, scores, asked, assignments, inside,
            scores_ptr, gates_ptr, slots_ptr, rows_ptr, assignments_ptr, R,
        )  # fmt: skip

    store_partials(
        counts, loads, 0.0, num_real, num_usable, 0.0,
        counts_ptr, loads_ptr, probs_ptr, tallies_ptr, E,
    )  # fmt: skip


def take(choices: Choices, mask: Tensor | None, options: RouteOptions, out: Routed) -> Partials:
    num_experts = out.load.shape[0]
    block = router_constants(num_experts, options)["BLOCK_T"]
    partials = Partials.empty(out, block, options)
    launch(
        take_kernel, (len(partials.counts),),
        *choices, mask, out.experts, out.scores, out.gates, out.slots, out.row_of_assignment,
        out.assignment_of_row, partials.counts, partials.loads, partials.probs, partials.tallies,
        out.slots.shape[0], out.assignment_of_row.shape[0], partials.tokens_per_program,
        E=num_experts, K=options.top_k, BLOCK_T=block, num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
    return partials
