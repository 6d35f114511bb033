"""Run MODULE on an emulated GPU: python -m tests.support.emulated ARCH MODULE [ARG ...]"""

import os
import runpy
import sys

if __name__ == "__main__":
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it when it is imported
    from tests.support.emulator import emulate

    _, arch, *sys.argv = sys.argv
    with emulate(int(arch)):
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
