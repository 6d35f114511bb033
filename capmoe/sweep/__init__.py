"""The capacity sweep. A task for `capmoe sweep module:function` is a function returning a Task."""

# `import capmoe` runs this file, so the imports below must not load matplotlib or rich.
from capmoe.sweep.task import Run, Task

__all__ = ["Run", "Task"]
