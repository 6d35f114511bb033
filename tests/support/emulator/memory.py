"""Global and shared memory: their bytes, their bounds, and the stamps that `races` checks."""

import ctypes

import numpy as np

from tests.support.emulator import races
from tests.support.emulator.races import IN_FLIGHT, NOW, READ, SEVERAL, WRITTEN, Fault

WIDEST_ACCESS = 16
_ADDRESS_SPACE = ctypes.c_uint8 * 2**56


class Memory:
    """`spans` has a row for each range of valid addresses: see `races._locate`.

    There is a stamp for every 2 ** grain bytes. That is the kernel's narrowest store, so no store
    covers part of one.
    """

    def __init__(self, clock):
        self.clock, self.grain = clock, WIDEST_ACCESS.bit_length() - 1
        self.data = self.spans = self.stamps = None

    def expect_stores(self, width):
        self.grain = min(self.grain, width.bit_length() - 1)

    def load(self, addresses, active, warps, values):
        return races.load(
            self.data, self.spans, self.stamps, self.grain, self.clock,
            addresses, active, warps, values,
        )  # fmt: skip

    def store(self, addresses, active, warps, values):
        races.store(
            self.data, self.spans, self.stamps, self.grain, self.clock,
            addresses, active, warps, values,
        )  # fmt: skip


class GlobalMemory(Memory):
    """The launch's own tensors, in place."""

    def attach(self, tensors):
        tensors = [tensor for tensor in tensors if tensor.numel()]
        self.origin = min((tensor.data_ptr() for tensor in tensors), default=WIDEST_ACCESS)
        # An access that no thread takes part in lies within any span, even this empty one.
        spans, to_stamps, stamped_bytes = [(self.origin, self.origin, 0, 0)], {}, 0
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in to_stamps:  # views of one storage share its stamps
                start = storage.data_ptr() // WIDEST_ACCESS * WIDEST_ACCESS
                to_stamps[storage.data_ptr()] = stamped_bytes - start
                stamped_bytes += (storage.nbytes() // WIDEST_ACCESS + 2) * WIDEST_ACCESS
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            end = tensor.data_ptr() + (last + 1) * tensor.element_size()
            spans.append((tensor.data_ptr(), end, -self.origin, to_stamps[storage.data_ptr()]))
        self.spans = np.array(spans, np.int64)
        self.stamps = np.zeros((2, stamped_bytes >> self.grain), np.int32)
        # One view from the lowest tensor on. Only the bytes within `spans` are ever touched.
        self.data = np.frombuffer(_ADDRESS_SPACE.from_address(self.origin), np.uint8)

    def peek(self, addresses, active, values):
        """A load that leaves no stamp and cannot race: the first half of an atomic operation."""
        races.peek(self.data, self.spans, addresses, active, values)

    def detach(self):
        self.data = self.spans = self.stamps = None


class SharedMemory(Memory):
    def __init__(self, clock, size):
        super().__init__(clock)
        self.data = np.zeros(size + -size % WIDEST_ACCESS, np.uint8)
        self.spans = np.array([(0, size, 0, 0)], np.int64)

    def reset(self):
        self.stamps = np.zeros((2, len(self.data) >> self.grain), np.int32)
        self._readers = np.zeros(len(self.data) // WIDEST_ACCESS, np.int32)
        self._reads_in_flight = 0

    def load(self, addresses, active, warps, values):
        """Returns the newest stamp of the writes that it read."""
        oldest, newest = super().load(addresses, active, warps, values)
        if oldest == 0:
            raise Fault("read of shared memory that was never written")
        return newest

    def store(self, addresses, active, warps, values):
        super().store(addresses, active, warps, values)
        if self._reads_in_flight and self._readers[addresses[active] // WIDEST_ACCESS].any():
            raise Fault("write to shared memory that a wgmma or a TMA store still reads")

    def start_store(self, addresses, active, warps, values):
        """An asynchronous store. Returns a function that ends it, as if written at a given time."""
        self.store(addresses, active, warps, values)
        where = self.stamps[WRITTEN], self.grain, addresses.copy(), active.copy(), values.shape[1]
        races.restamp(*where, IN_FLIGHT, warps)
        return lambda time: races.restamp(*where, time, warps)

    def start_load(self, addresses, fenced):
        """An asynchronous load of 16 bytes from each address, and a function that ends it."""
        values = np.empty((len(addresses), WIDEST_ACCESS), np.uint8)
        active, warps = acting_as(SEVERAL, len(addresses))
        if self.load(addresses, active, warps, values) >= fenced:
            raise Fault("asynchronous read after a write with no fence.proxy.async between")
        pieces = addresses // WIDEST_ACCESS
        self._readers[pieces] += 1
        self._reads_in_flight += 1

        def end():
            self._readers[pieces] -= 1
            self._reads_in_flight -= 1
            where = self.stamps[READ], self.grain, addresses, active, WIDEST_ACCESS
            races.restamp(*where, self.clock[NOW], warps)

        return values, end


def acting_as(warp, count):
    """`active` and `warps` for `count` accesses that one warp or unit makes."""
    return np.ones(count, bool), np.full(count, warp, np.int64)
