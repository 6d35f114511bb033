"""Run the PTX that Triton emits on CPU tensors, and raise `Fault` on what a GPU would get wrong.

    with emulate(90) as gpu:
        layer(x)  # with backend="triton"
    print(gpu.launches)

Programs run one at a time, in a random order. A register is an array with an element for each
thread, so an instruction runs for all of a program's threads at once.

    driver.py       takes Triton's launches, and packs their arguments
    kernel.py       runs a kernel's programs, and follows their branches
    ptx.py          text to instructions
    instructions/   what each instruction does; one that is not there is a NotImplementedError
    program.py      what instructions work on: registers.py, memory.py, and asynchronous work
    races.py        the check of every load and store

Faults: an access that is misaligned or outside the launch's tensors; a race between warps or
programs; a read of unwritten shared memory; an asynchronous copy or wgmma that is not waited for or
not fenced; an invalid tensor map; a hang; a launch too large for the GPU.

It cannot see what ptxas does to the PTX, speed, races between the threads of one warp, weak memory
order, a wgmma's result being read too early, or how approximate instructions round. Its model of
PTX follows the manual, and has not been compared with a GPU.
"""

from tests.support.emulator.driver import ARCHS, emulate
from tests.support.emulator.races import Fault

__all__ = ["ARCHS", "Fault", "emulate"]
