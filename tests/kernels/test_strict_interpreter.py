"""The interpreter must catch what the other tests rely on it to catch."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.interpreter


@triton.jit
def fill(out_ptr, STRIDE: tl.constexpr):
    tl.store(out_ptr + tl.program_id(0) * STRIDE + tl.arange(0, 4), 1.0)


@pytest.mark.parametrize(("stride", "fault"), [(5, "out of bounds"), (3, "races")])
def test_a_fault_is_loud(stride, fault):
    fill[(2,)](torch.zeros(8), 4)
    with pytest.raises(triton.runtime.errors.InterpreterError, match=fault):
        fill[(2,)](torch.zeros(8), stride)
