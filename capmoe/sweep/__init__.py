"""The capacity sweep. A task for `capmoe sweep module:function` is a function returning a Task."""

# `import capmoe` passes through here, so nothing below may load matplotlib or rich.
from capmoe.sweep.task import Run, Task

__all__ = ["Run", "Task"]
