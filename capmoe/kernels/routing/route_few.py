"""All of routing in one launch, for a decoding step, where launches cost more than the work.

One program runs the usual stages, with a barrier where they would start a new launch. It sorts all
experts' keys at once: a key holds the expert, then the inverted score, then the assignment's index.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Choices, Routed, RouteInputs
from capmoe.kernels import tiles
from capmoe.kernels.device import next_power_of_2
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.choose import choose_kernel, copy_choices_kernel, router_constants
from capmoe.kernels.routing.group import sort_key, summarize
from capmoe.kernels.routing.pools import first_position, free_slots, rows_before
from capmoe.kernels.routing.rank import LAST_KEY, place
from capmoe.kernels.routing.reroute import admit_kernel, propose_kernel

INDEX_BITS = tl.constexpr(16)
EXPERT_SHIFT = tl.constexpr(48)


@triton.jit
def _pool_offsets(
    keys, expert, starts_ptr, filled_ptr, layout_ptr, out, E: tl.constexpr, POOL: tl.constexpr
):
    """Store the row offsets under pools. A sort by pool finds the first key that each refuses."""
    first, last = first_position(expert, layout_ptr, E, POOL), keys.shape[0] - 1
    pooled = first.to(tl.int64) << EXPERT_SHIFT | keys & (2**EXPERT_SHIFT - 1)
    pooled = tl.where(keys == LAST_KEY, keys, pooled)
    free = free_slots(tl.load(out.totals + 2), filled_ptr, first, layout_ptr, E, POOL)
    # If all of a pool's keys fit, `refused` is a later pool's key, which is larger than them all.
    cut = rows_before(first, starts_ptr, layout_ptr, E) + free
    refused = tl.gather(tl.sort(pooled), tl.minimum(cut, last).to(tl.int32), 0)
    kept = pooled < tl.where(cut > last, LAST_KEY, refused)
    experts = tl.arange(0, triton.next_power_of_2(E))
    ends = tl.load(starts_ptr + 1 + experts, experts < E, 0)
    rows = tl.gather(tl.cumsum(kept.to(tl.int32), 0), tl.maximum(ends - 1, 0), 0)
    tl.store(out.offsets + 1 + experts, tl.where(ends > 0, rows, 0), experts < E)
    tl.debug_barrier()


@triton.jit
def _fill_slots(
    out, counts_ptr, loads_ptr, probs_ptr, sums_ptr, starts_ptr, filled_ptr, layout_ptr, T, factor,
    E: tl.constexpr, K: tl.constexpr, BY_POSITION: tl.constexpr, POOL: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """Do the work of `group`, `rank` and `assign_pool_slots` for the choices in `out`."""
    tl.debug_barrier()
    experts = tl.arange(0, triton.next_power_of_2(E))
    counts = tl.load(counts_ptr + experts, experts < E, 0)
    summarize(
        counts, loads_ptr, probs_ptr, sums_ptr, starts_ptr, filled_ptr, out, 1, factor, E, K, 1, 1
    )
    places = tl.arange(0, KEYS)
    inside = places < T * K
    asked = tl.load(out.row_of_assignment + places, inside, -1) == 0
    keys = tl.load(out.experts + places, inside, 0) << EXPERT_SHIFT | places
    if not BY_POSITION:
        keys |= (sort_key(out.scores, places, inside) + 2**31) << INDEX_BITS
    keys = tl.sort(tl.where(asked, keys, LAST_KEY))

    tl.debug_barrier()
    live = keys != LAST_KEY
    expert = tl.where(live, keys >> EXPERT_SHIFT, 0).to(tl.int32)
    if POOL > 1:
        _pool_offsets(keys, expert, starts_ptr, filled_ptr, layout_ptr, out, E, POOL)
    assignments = keys.to(tl.int32) & (2**INDEX_BITS - 1)
    plan = out.offsets, out.slots, out.gates, out.row_of_assignment, out.assignment_of_row
    place(assignments, places - tl.load(starts_ptr + expert), live, expert, plan)


@triton.jit(do_not_specialize=["T", "R", "numerator", "denominator", "min_capacity"])
def route_few_kernel(
    logits_ptr, given, mask_ptr, bias_ptr, forced_ptr, layout_ptr, out, new, filled_ptr,
    counts_ptr, probs_ptr, T, R, scale, numerator, denominator, min_capacity,
    E: tl.constexpr, K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BY_POSITION: tl.constexpr,
    REROUTE: tl.constexpr, POOL: tl.constexpr, ROUTES_PADDING: tl.constexpr,
    BLOCK_T: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # `new` takes each round's rerouting proposals.
    # Two tensors hold all the stages' temporaries, since each allocation costs the host time.
    starts_ptr, sums_ptr = counts_ptr + 2 * E, probs_ptr + E
    loads_ptr = counts_ptr + E if ROUTES_PADDING else None
    topk_ptr = out.topk_experts if REROUTE > 0 else None
    factor = numerator, denominator, min_capacity
    if logits_ptr is None:
        copy_choices_kernel(
            given.experts, given.weights, mask_ptr, out.experts, out.scores, out.gates, out.slots,
            out.row_of_assignment, out.assignment_of_row, counts_ptr, loads_ptr, probs_ptr,
            sums_ptr, T, R, T, E, K, BLOCK_T,
        )  # fmt: skip
    else:
        choose_kernel(
            logits_ptr, mask_ptr, bias_ptr, forced_ptr, out.experts, topk_ptr, out.scores,
            out.gates, out.slots, out.row_of_assignment, out.assignment_of_row, counts_ptr,
            loads_ptr, probs_ptr, sums_ptr, T, R, T, scale, E, K, NORMALIZE, SIGMOID, GROUPS,
            TOP_GROUPS, BLOCK_T,
        )  # fmt: skip
    _fill_slots(
        out, counts_ptr, loads_ptr, probs_ptr, sums_ptr, starts_ptr, None, layout_ptr, T, factor,
        E, K, BY_POSITION, POOL, KEYS,
    )  # fmt: skip
    if REROUTE > 0:
        for _ in range(REROUTE):
            tl.debug_barrier()
            propose_kernel(
                logits_ptr, mask_ptr, bias_ptr, layout_ptr, out.offsets, out.totals, topk_ptr,
                out.experts, out.slots, filled_ptr, new.experts, new.scores, new.gates,
                new.row_of_assignment, counts_ptr, T, T, scale, E, K, NORMALIZE, SIGMOID, GROUPS,
                TOP_GROUPS, POOL, BLOCK_T,
            )  # fmt: skip
            _fill_slots(
                new, counts_ptr, None, probs_ptr, sums_ptr, starts_ptr, filled_ptr, layout_ptr,
                T, factor, E, K, BY_POSITION, POOL, KEYS,
            )  # fmt: skip
            tl.debug_barrier()
            admit_kernel(
                new.experts, new.scores, new.gates, new.slots, new.row_of_assignment,
                new.offsets, filled_ptr, out.offsets, out.experts, out.scores, out.gates, out.slots,
                out.row_of_assignment, out.assignment_of_row, T * K, E, KEYS,
            )  # fmt: skip


@functools.lru_cache(maxsize=256)
def _constants(num_tokens: int, num_experts: int, options: RouteOptions) -> dict[str, int]:
    most_tokens = next(most for most in tiles.FEW_TOKENS if most >= num_tokens)
    constants = router_constants(num_experts, options)
    block, warps = tiles.few_tokens_block(most_tokens, constants["BLOCK_T"], options.reroute > 0)
    return constants | {
        "BY_POSITION": bool(options.by_position),
        "REROUTE": options.reroute,
        "POOL": options.competing_experts,
        "ROUTES_PADDING": bool(options.routes_padding),
        "KEYS": most_tokens * next_power_of_2(options.top_k),
        "BLOCK_T": block,
        "num_warps": warps,
    }


def route_few(
    source: Tensor | Choices, inputs: RouteInputs, options: RouteOptions, out: Routed
) -> None:
    """Route from logits, or from given choices."""
    logits, choices = (source, None) if isinstance(source, Tensor) else (None, source)
    num_tokens, num_experts = out.slots.shape[0], out.load.shape[0]
    new = filled = None
    if options.reroute:
        new = Routed.empty(out.scores, num_experts, options._replace(reroute=0))
        filled = out.offsets.new_empty(num_experts + 1)
    launch(
        route_few_kernel, (1,),
        logits, choices, inputs.mask, inputs.bias, inputs.forced, inputs.layout, out, new, filled,
        out.offsets.new_empty(3 * num_experts + 1), out.scores.new_empty(num_experts + 3),
        num_tokens, out.assignment_of_row.shape[0], options.gate_scale,
        options.factor_numerator, options.factor_denominator, options.min_capacity,
        **_constants(num_tokens, num_experts, options),
    )  # fmt: skip
