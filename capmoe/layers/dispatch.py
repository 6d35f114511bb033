"""How a layer's rows reach its experts."""

from torch import Tensor, nn

from capmoe.core.options import RouteOptions
from capmoe.core.records import RowPlan


class Dispatcher:
    """For experts on this device. `capmoe.parallel` has one for experts on other ranks."""

    is_local = True

    def __call__(
        self,
        experts: nn.Module,
        tokens: Tensor,
        gates: Tensor,
        plan: RowPlan,
        options: RouteOptions,
        backend: str,
    ) -> Tensor:
        """Each token's sum of gate * expert(token): [T, d] and [T, k] to [T, d]."""
        return experts(tokens, gates, plan, backend)

    def shortcut(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """The layer's whole output, where its experts know a quicker way to it."""
        return None

    def check_fits(self, top_k: int, capacity: int, options: RouteOptions) -> None:
        """Raise if a routing that was made elsewhere is more than the layer's `options` allow."""

    def check_replacement(self, old: nn.Module, new: nn.Module) -> None:
        """Raise if the layer's experts cannot be replaced by these."""
