"""The state of the program that is running. A kernel has one, and reuses it for each program."""

import numpy as np

from tests.support.emulator.memory import GlobalMemory, SharedMemory
from tests.support.emulator.races import BEGAN, NOW, SYNCED, TICK, Fault
from tests.support.emulator.registers import Registers


class Program:
    def __init__(self, entry, threads, shared_bytes):
        self.threads, self.param_names = threads, entry.params
        self.registers = Registers(entry.register_bits, threads)
        self.clock = np.zeros(3, np.int64)
        self.global_memory = GlobalMemory(self.clock)
        self.shared = SharedMemory(self.clock, shared_bytes)
        self.warps = np.arange(threads) // 32
        self.everyone = np.ones(threads, bool)

    def start_launch(self, grid, params, tensors, rng):
        self.params, self.rng = dict(zip(self.param_names, params, strict=True)), rng
        self.registers.reset(grid)
        self.global_memory.attach(tensors)
        self.clock.fill(0)

    def start(self, program_ids):
        for axis, index in zip("xyz", program_ids, strict=True):
            self.registers[f"%ctaid.{axis}"].fill(index)
        self.shared.reset()
        self.clock[BEGAN] = self._tick()
        self.proxy_fence()
        self.barrier()
        # Asynchronous work, as the functions that end it: committed groups, then the open one.
        self.groups = {"cp.async": [[]], "cp.async.bulk": [[]], "wgmma": [[]]}
        self.mbarriers = {}

    def finish(self):
        for kind, groups in self.groups.items():
            if any(groups):
                raise Fault(f"exit before {kind} was waited for")
        if any(mbarrier.copies for mbarrier in self.mbarriers.values()):
            raise Fault("exit before a TMA load was waited for")

    def barrier(self):
        self.clock[SYNCED] = self._tick()

    def proxy_fence(self):
        """What was written up to now may be read by wgmma and TMA."""
        self.fenced = self._tick()

    def read_async(self, kind, addresses):
        """16 bytes from each address in shared memory, which stay in use until waited for."""
        values, end = self.shared.start_load(addresses, self.fenced)
        self.groups[kind][-1].append(end)
        return values

    def _tick(self):
        self.clock[NOW] += TICK
        return self.clock[NOW]
