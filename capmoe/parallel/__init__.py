"""Expert parallelism on torch.distributed."""

from capmoe.core.stats import sum_stats
from capmoe.parallel.gradients import clip_grad_norm_
from capmoe.parallel.shard import expert_parallel, expert_parameters

__all__ = ["clip_grad_norm_", "expert_parallel", "expert_parameters", "sum_stats"]
