"""Run the PTX that Triton emits on CPU tensors, and raise `Fault` on what a GPU would get wrong.

with emulate(90) as gpu:
    layer(x)  # with backend="triton"
print(gpu.launches)
"""

from tests.support.emulator.driver import ARCHS, emulate
from tests.support.emulator.memory import Fault

__all__ = ["ARCHS", "Fault", "emulate"]
