"""Runs the `capmoe` command, but the last rank kills itself in the step $DIE_IN_STEP."""

import os
import signal

from capmoe.cli import main
from capmoe.sweep import Run

if __name__ == "__main__":
    steps, is_last = Run.steps, int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1

    def until_killed(*arguments):
        for step in steps(*arguments):
            if is_last and str(step) == os.environ.get("DIE_IN_STEP"):
                os.kill(os.getpid(), signal.SIGKILL)
            yield step

    Run.steps = until_killed
    raise SystemExit(main())
