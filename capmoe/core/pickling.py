"""Pickles that survive a redesign.

A pickle normally names the module and class of each object in it. Ours name only
`capmoe._unpickle`, with a version and a key of `CLASSES`, so a class can move or be renamed.
"""

import functools
import pkgutil
import sys
import types
from typing import SupportsIndex

VERSION = 1
_TRANSFORMERS = "capmoe.integrations.transformers"
# Pickles hold these keys, so a key never changes. Its path follows the class.
CLASSES = {
    "MoE": "capmoe.layers.moe:MoE",
    "Router": "capmoe.layers.router:Router",
    "BiasHolder": "capmoe.layers.router:BiasHolder",
    "Experts": "capmoe.layers.experts:Experts",
    "SharedExpert": "capmoe.layers.experts:SharedExpert",
    "Dispatcher": "capmoe.layers.dispatch:Dispatcher",
    "AllToAllDispatcher": "capmoe.parallel.dispatch:AllToAllDispatcher",
    "Routing": "capmoe.core.records:Routing",
    "Stats": "capmoe.core.stats:Stats",
    # Results of the analysis.
    "Frontier": "capmoe.frontiers.result:Frontier",
    "Point": "capmoe.frontiers.points:Point",
    "LayerCounts": "capmoe.frontiers.points:LayerCounts",
    "PoolCounts": "capmoe.frontiers.points:PoolCounts",
    "PositionCounts": "capmoe.frontiers.points:PositionCounts",
    # The transformers integration.
    "ConvertedBlock": f"{_TRANSFORMERS}.blocks:ConvertedBlock",
    "OwnRouterLayer": f"{_TRANSFORMERS}.own_router:OwnRouterLayer",
}
_ATTRIBUTES_ONLY = "types:SimpleNamespace"
# Up to 0.3.0, pickles named modules and classes. These are the ones that are gone, each with the
# path of what takes its place.
RELEASED_NAMES = {
    "capmoe.counts:Stats": CLASSES["Stats"],
    "capmoe.records:Routing": CLASSES["Routing"],
    "capmoe.layers.choice_bias:BiasState": _ATTRIBUTES_ONLY,
    "capmoe.layers.padding:MaskSupply": _ATTRIBUTES_ONLY,
    "capmoe.layers.router:ChoiceBias": CLASSES["BiasHolder"],
    "capmoe.layers.router:HoldsBias": CLASSES["BiasHolder"],
    "capmoe.layers.shared:SharedExpert": CLASSES["SharedExpert"],
    "capmoe.parallel.exchange:Exchange": CLASSES["AllToAllDispatcher"],
    "capmoe.parallel.local:LocalForward": _ATTRIBUTES_ONLY,
    # Results of the analysis.
    "capmoe.frontiers.criteria:Frontier": CLASSES["Frontier"],
    "capmoe.sweep.gate:Frontier": CLASSES["Frontier"],
    "capmoe.sweep.points:Point": CLASSES["Point"],
    "capmoe.sweep.points:LayerCounts": CLASSES["LayerCounts"],
    # The transformers integration.
    f"{_TRANSFORMERS}.blocks:BiasedBlock": CLASSES["ConvertedBlock"],
    f"{_TRANSFORMERS}.blocks:DeepseekBlock": CLASSES["ConvertedBlock"],
    f"{_TRANSFORMERS}.blocks:MixtralBlock": CLASSES["ConvertedBlock"],
    f"{_TRANSFORMERS}.own_router:Capacity": CLASSES["OwnRouterLayer"],
    f"{_TRANSFORMERS}.wiring:_Padding": f"{_TRANSFORMERS}.wiring:PaddingHooks",
}
# These modules still exist, but `import capmoe` does not import them.
_IMPORTED_LATER = {f"{_TRANSFORMERS}.{name}" for name in ("blocks", "own_router", "wiring")}
_KEYS = {path: key for key, path in CLASSES.items()}


class Pickled:
    """A base for classes in `CLASSES`. A user's subclass is pickled in the usual way."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        key = _KEYS.get(f"{type(self).__module__}:{type(self).__qualname__}")
        if key is None:
            return super().__reduce_ex__(protocol)
        return _unpickle, (key, VERSION), self.__getstate__()


def _unpickle(key: str, version: int) -> object:
    """An empty instance, to which pickle then gives its state."""
    if version > VERSION or key not in CLASSES:
        raise ValueError(f"this {key} was pickled by a later capmoe: upgrade capmoe to open it")
    return object.__new__(pkgutil.resolve_name(CLASSES[key]))


_unpickle.__module__ = "capmoe"


def provide_released_names() -> None:
    """Let pickle find each of `RELEASED_NAMES`. Call it again after importing more modules."""
    for module in {name.partition(":")[0] for name in RELEASED_NAMES}:
        if module in sys.modules or module not in _IMPORTED_LATER:
            namespace = vars(sys.modules.setdefault(module, types.ModuleType(module)))
            namespace["__getattr__"] = functools.partial(_released_class, module)


def _released_class(module: str, name: str) -> object:
    if (path := RELEASED_NAMES.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(path)
