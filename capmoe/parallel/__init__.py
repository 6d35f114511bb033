"""Expert parallelism on torch.distributed."""

from capmoe.parallel.reduce import clip_grad_norm_, sum_stats
from capmoe.parallel.shard import expert_parallel, expert_parameters

__all__ = ["clip_grad_norm_", "expert_parallel", "expert_parameters", "sum_stats"]
