"""What every command shares: exit codes, and errors in one line."""

import argparse
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

CHECK_FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    """Runs the function that `set_defaults(command=...)` names. Bad input is one line of error."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: error: {message}\n")

    def run(self, argv: Sequence[str] | None) -> int:
        args = self.parse_args(argv)
        try:
            return args.command(args) or 0
        except KeyboardInterrupt:
            print(f"{self.prog}: interrupted{getattr(args, 'resume_hint', '')}", file=sys.stderr)
            return INTERRUPTED
        except (ValueError, TypeError, OSError) as error:
            if sys.flags.dev_mode:
                raise
            message = " ".join(str(error).splitlines())
            print(f"{self.prog}: error: {message}{_line_in_task(error, args)}", file=sys.stderr)
            return BAD_INPUT


def _line_in_task(error: Exception, args: argparse.Namespace) -> str:
    """With no traceback, the author of a task still needs to know which line failed."""
    module = (getattr(args, "task", None) or "").partition(":")[0]
    lines = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == module
    ]
    return lines[-1] if lines else ""


def need_extra(extra: str, *packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise ValueError(f"this needs {' and '.join(missing)}: install capmoe's {extra} extra")
