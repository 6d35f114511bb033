"""Finds the task that `module:function` names."""

import importlib
import inspect
import os
import sys

from capmoe.core.state import forked_rng
from capmoe.sweep.fingerprints import code_fingerprint
from capmoe.sweep.task import Task


def load_task(spec: str) -> tuple[Task, str]:
    """The task, and a fingerprint of the code that defines it."""
    module_name, _, function_name = spec.partition(":")
    names = [*module_name.split("."), function_name]
    if not all(name.replace("-", "_").isidentifier() for name in names) or ".py:" in spec:
        raise ValueError(
            f"the task must be module:function, such as my_task:make for the function make in "
            f"./my_task.py, got {spec!r}"
        )
    # `python -m` looks in the current directory, but a console script does not.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    # Seeded, so that data drawn at random is the same when the sweep resumes.
    with forked_rng(2**31):
        try:
            module = importlib.import_module(module_name)
        except (ImportError, SyntaxError) as error:
            raise ValueError(f"cannot import the task {spec!r}: {error}") from None
        function = getattr(module, function_name, None)
        if not callable(function):
            raise ValueError(f"the module {module_name!r} has no function {function_name!r}")
        task = function()
    if not isinstance(task, Task):
        raise TypeError(f"{spec} must return a capmoe.sweep.Task, got {type(task).__name__}")
    return task, code_fingerprint(inspect.getsource(module), function_name)
