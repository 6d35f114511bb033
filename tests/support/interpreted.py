"""Run MODULE in the strict interpreter: python -m tests.support.interpreted MODULE [ARG ...]"""

import os
import runpy
import sys

from tests.support import strict_interpreter

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    strict_interpreter.install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
