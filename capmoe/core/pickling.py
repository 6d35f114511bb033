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
    "LogFrontier": "capmoe.logs.frontier:LogFrontier",
    "Point": "capmoe.frontiers.points:Point",
    "LayerCounts": "capmoe.frontiers.points:LayerCounts",
    "PoolCounts": "capmoe.frontiers.points:PoolCounts",
    "PositionCounts": "capmoe.frontiers.points:PositionCounts",
    # The transformers integration.
    "Origin": f"{_TRANSFORMERS}.modules:Origin",
    "ConvertedBlock": f"{_TRANSFORMERS}.modules:ConvertedBlock",
    "GptOssBlock": f"{_TRANSFORMERS}.modules:GptOssBlock",
    "OwnRouterLayer": f"{_TRANSFORMERS}.modules:OwnRouterLayer",
    "Upcycled": f"{_TRANSFORMERS}.modules:Upcycled",
    "AdoptedRouter": f"{_TRANSFORMERS}.modules:AdoptedRouter",
    "AdoptedExperts": f"{_TRANSFORMERS}.modules:AdoptedExperts",
    "LimitedExperts": f"{_TRANSFORMERS}.modules:LimitedExperts",
    "DecoderForward": f"{_TRANSFORMERS}.hooks:DecoderForward",
    "Generate": f"{_TRANSFORMERS}.hooks:Generate",
    "GetStoppingCriteria": f"{_TRANSFORMERS}.hooks:GetStoppingCriteria",
    "SavePretrained": f"{_TRANSFORMERS}.hooks:SavePretrained",
    "LoadHook": f"{_TRANSFORMERS}.hooks:LoadHook",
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
    # The transformers integration. `Upcycled` is still found in upcycling.py, which imports it.
    f"{_TRANSFORMERS}.blocks:_blank": f"{__name__}:_empty_with_mixin",
    f"{_TRANSFORMERS}.blocks:AdoptedExperts": CLASSES["AdoptedExperts"],
    f"{_TRANSFORMERS}.blocks:AdoptedRouter": CLASSES["AdoptedRouter"],
    f"{_TRANSFORMERS}.blocks:BiasedBlock": CLASSES["ConvertedBlock"],
    f"{_TRANSFORMERS}.blocks:ConvertedBlock": CLASSES["ConvertedBlock"],
    f"{_TRANSFORMERS}.blocks:DeepseekBlock": CLASSES["ConvertedBlock"],
    f"{_TRANSFORMERS}.blocks:GptOssBlock": CLASSES["GptOssBlock"],
    f"{_TRANSFORMERS}.blocks:MixtralBlock": CLASSES["ConvertedBlock"],
    f"{_TRANSFORMERS}.checkpoints:accept_saved_keys": f"{_TRANSFORMERS}.hooks:LOAD_HOOK",
    f"{_TRANSFORMERS}.checkpoints:Save": CLASSES["SavePretrained"],
    f"{_TRANSFORMERS}.own_router:Capacity": CLASSES["OwnRouterLayer"],
    f"{_TRANSFORMERS}.own_router:LimitedExperts": CLASSES["LimitedExperts"],
    f"{_TRANSFORMERS}.own_router:OwnRouterLayer": CLASSES["OwnRouterLayer"],
    f"{_TRANSFORMERS}.wiring:_Generate": CLASSES["Generate"],
    f"{_TRANSFORMERS}.wiring:_MaskedForward": CLASSES["DecoderForward"],
    f"{_TRANSFORMERS}.wiring:_Padding": f"{_TRANSFORMERS}.hooks:ReleasedPaddingHooks",
}
_KEYS = {path: key for key, path in CLASSES.items()}


class Pickled:
    """A base for classes in `CLASSES`. A user's subclass is pickled in the usual way."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        kind, *base = vars(type(self)).get("_mixin_and_base", [type(self)])
        key = _KEYS.get(f"{kind.__module__}:{kind.__qualname__}")
        if key is None:
            return super().__reduce_ex__(protocol)
        return _unpickle, (key, VERSION, *base), self.__getstate__()


@functools.cache
def with_mixin(mixin: type, base: type) -> type:
    """A subclass of another library's `base`, which can be pickled if `mixin` is in `CLASSES`."""
    return type(f"Capmoe{base.__name__}", (mixin, base), {"_mixin_and_base": (mixin, base)})


def _empty_with_mixin(mixin: type, base: type) -> object:
    return object.__new__(with_mixin(mixin, base))


def _unpickle(key: str, version: int, base: type | None = None) -> object:
    """An empty instance, to which pickle then gives its state."""
    if version > VERSION or key not in CLASSES:
        raise ValueError(f"this {key} was pickled by a later capmoe: upgrade capmoe to open it")
    kind = pkgutil.resolve_name(CLASSES[key])
    return object.__new__(kind) if base is None else _empty_with_mixin(kind, base)


_unpickle.__module__ = "capmoe"


def provide_released_names() -> None:
    """Let pickle find each of `RELEASED_NAMES`. Import their surviving modules first."""
    for module in {name.partition(":")[0] for name in RELEASED_NAMES}:
        namespace = vars(sys.modules.setdefault(module, types.ModuleType(module)))
        namespace["__getattr__"] = functools.partial(_released_class, module)


def _released_class(module: str, name: str) -> object:
    if (path := RELEASED_NAMES.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(path)
