"""What each PTX instruction does. Importing a module here adds its instructions to the table."""

from tests.support.emulator.instructions import (  # noqa: F401
    arithmetic,
    conversions,
    matmul,
    synchronization,
    tma,
    transfers,
)
from tests.support.emulator.instructions.table import Step

__all__ = ["Step"]
