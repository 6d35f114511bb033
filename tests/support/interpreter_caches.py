"""Caches for what Triton's interpreter builds again at every operation or launch.

On the tests' small tensors that work takes longer than the arithmetic. Each cache holds what
Triton's own code returned the first time, so nothing here changes a result.
"""

import functools
import inspect


def _remember_attributes(cls, key_of, own):
    """Runs `cls.__init__` once for each key. Later objects copy its attributes, but for `own`."""
    stock, seen = cls.__init__, {}

    def init(self, first, second):
        key = key_of(first, second)
        if key not in seen:
            stock(self, first, second)
            seen[key] = dict(vars(self))
        vars(self).update(seen[key])
        setattr(self, own, first)

    cls.__init__ = init


def _block_key(element, shape):
    return element.name, *[getattr(size, "value", size) for size in shape]


def install():
    import triton.language as tl
    from triton.runtime import interpreter

    _remember_attributes(tl.block_type, _block_key, own="element_ty")
    _remember_attributes(tl.tensor, lambda handle, kind: kind.name, own="handle")

    stock_dtype, dtypes = interpreter._get_np_dtype, {}

    def numpy_dtype(kind):
        if kind.name not in dtypes:
            dtypes[kind.name] = stock_dtype(kind)
        return dtypes[kind.name]

    interpreter._get_np_dtype = numpy_dtype

    @functools.cache
    def builtins_of(owner):
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch_builtins(owner, builder, scope):
        for name in builtins_of(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):  # not if already patched
                interpreter._patch_attr(owner, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtins
