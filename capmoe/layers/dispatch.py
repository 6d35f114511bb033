"""How a layer's tokens reach its experts, and how the outputs come back."""

from typing import Any, NamedTuple

from torch import Tensor

from capmoe._compat import replaced, waited_for
from capmoe.core.options import RouteOptions
from capmoe.core.records import Localize, Routed, Routing, RowPlan


class Dispatched(NamedTuple):
    """The work of the experts on this device."""

    tokens: Tensor
    gates: Tensor
    plan: RowPlan
    localize: Localize = None
    way_back: Any = None  # for `combine`

    def arrived(self) -> "Dispatched":
        """`dispatch` may return while the tokens are still on their way. This waits for them."""
        return self if self.way_back is None else replaced(self, tokens=waited_for(self.tokens))


class Dispatcher:
    """For experts on this device. `capmoe.parallel` has one for experts on other ranks."""

    is_local = True
    sharing = 1  # how many ranks share the running call's loss

    def dispatch(
        self,
        tokens: Tensor,
        routed: Routed,
        made: Routing | None,
        options: RouteOptions,
        backend: str,
    ) -> Dispatched:
        """`options` are the layer's, which a routing that was `made` elsewhere need not follow."""
        return Dispatched(tokens, routed.gates, routed.plan)

    def combine(self, outputs: Tensor, sent: Dispatched, backend: str) -> Tensor:
        """From the experts' outputs for `sent.tokens` to those for this call's tokens."""
        return outputs
