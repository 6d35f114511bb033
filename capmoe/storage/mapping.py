"""A read-only mapping of a file, the ranges of its bytes, and the tensors that those hold."""

import ctypes
import functools
import math
import mmap
import os
import warnings
import weakref
from pathlib import Path
from typing import NamedTuple, NoReturn

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

PAGE = mmap.PAGESIZE
# Unlike mmap.madvise, a call through ctypes releases the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
MINCORE = ctypes.cast(_libc.mincore, ctypes.c_void_p).value
# One MADV_WILLNEED reads at most the device's readahead window, which is at least this large.
HINT_BYTES = 128 * 1024
HUGE_PAGE = 2**21  # this holds where a page has 4 KiB
MADV_POPULATE_READ = 22  # Linux has had this since 5.14
MAX_HEADER_BYTES = 100_000_000  # this is the safetensors format's limit
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
# `gguf.quants` has a class for each quantized type that it can unpack.
READABLE = {kind.name for kind in Type if kind in FLOATS or hasattr(gguf.quants, kind.name)}


class MappedFile:
    """The mapping starts with readahead off, so that reading the header reads no weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        file = path.open("rb", buffering=0)
        weakref.finalize(self, file.close)
        self.descriptor = file.fileno()  # this stays valid if another file takes the name
        status = self.opened = os.fstat(self.descriptor)
        if not status.st_size:
            raise ValueError(f"{path} is empty")
        self.memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        self.size = len(self.memory)
        self.memory.madvise(mmap.MADV_RANDOM)
        with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only buffer
            self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8)
        # Unless the user owns the file or may write it, Linux says that every page is resident.
        self.shows_residency = os.geteuid() in (0, status.st_uid) or os.access(path, os.W_OK)

    def start_serving(self, hints: bool) -> None:
        """End MADV_RANDOM, under which Linux ignores accesses and evicts hot experts too.

        Hinted pages are cached before they are touched, so they still start no readahead.
        """
        self.memory.madvise(mmap.MADV_NORMAL)
        if not hints and hasattr(mmap, "MADV_HUGEPAGE"):
            _libc.madvise(self.bytes.data_ptr(), self.size, mmap.MADV_HUGEPAGE)

    @functools.cached_property
    def _for_huge_pages(self) -> np.ndarray | None:
        """A second mapping, in which a fault reads one huge page and nothing ahead of it."""
        if PAGE != 4096 or not hasattr(mmap, "MADV_HUGEPAGE"):
            return None
        memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        memory.madvise(mmap.MADV_RANDOM)
        view = np.frombuffer(memory, np.uint8)
        return None if _libc.madvise(view.ctypes.data, len(view), mmap.MADV_HUGEPAGE) else view

    def read_huge_pages(self, start: int, size: int) -> bool:
        """Read huge pages into the page cache, and wait. Return False if the kernel cannot."""
        if (view := self._for_huge_pages) is None or start + size > len(view):
            return False
        failed = _libc.madvise(view.ctypes.data + start, size, MADV_POPULATE_READ)
        _libc.madvise(view.ctypes.data + start, size, mmap.MADV_DONTNEED)  # they stay cached
        return not failed

    def __deepcopy__(self, memo: object) -> "MappedFile":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"experts that are mapped from {self.path} cannot be pickled: open it again"
        )


class Span(NamedTuple):
    """A range of a file's bytes."""

    file: MappedFile
    start: int
    size: int

    def view(self) -> Tensor:
        return self.file.bytes[self.start : self.start + self.size]

    def check_present(self, name: str) -> None:
        """Raise if the file has changed. Touching a page past its end would be a bus error."""
        now, opened = os.fstat(self.file.descriptor), self.file.opened
        if now.st_size < self.start + self.size:
            raise ValueError(
                f"{self.file.path} is truncated: {name} ends at byte "
                f"{self.start + self.size:,}, and the file has {now.st_size:,}"
            )
        if now.st_mtime_ns != opened.st_mtime_ns or now.st_size != opened.st_size:
            raise ValueError(
                f"{self.file.path} has been written to since it was opened, so {name} may be "
                "another model's: open it again"
            )

    def pages(self) -> tuple[int, int]:
        """Return the address and the size, extended back to the start of the first page."""
        lead = self.start % PAGE
        return self.file.bytes.data_ptr() + self.start - lead, lead + self.size

    def hint(self) -> None:
        """Start reading exactly these pages. Huge pages are faster, and used where they fit."""
        first, end = self.start + -self.start % HUGE_PAGE, self.start + self.size
        last = end - end % HUGE_PAGE
        if last <= first:
            self.hint_small_pages()
            return
        Span(self.file, self.start, first - self.start).hint_small_pages()
        Span(self.file, last, end - last).hint_small_pages()
        if not self.file.read_huge_pages(first, last - first):
            Span(self.file, first, last - first).hint_small_pages()

    def hint_small_pages(self) -> None:
        address, size = self.pages()
        for done in range(0, size if self.size else 0, HINT_BYTES):
            _libc.madvise(address + done, min(HINT_BYTES, size - done), mmap.MADV_WILLNEED)

    def resident_bytes(self) -> int | None:
        if not self.file.shows_residency:
            return None
        address, size = self.pages()
        flags = np.empty(-(-size // PAGE), np.uint8)
        if _libc.mincore(address, size, flags.ctypes.data):
            raise OSError(ctypes.get_errno(), "mincore failed", str(self.file.path))
        return self.size * int(np.count_nonzero(flags & 1)) // max(len(flags), 1)

    def evict(self) -> None:
        """Drop the pages from the page cache. This is for measurements, and needs Linux."""
        _libc.madvise(*self.pages(), mmap.MADV_DONTNEED)
        os.posix_fadvise(self.file.descriptor, self.start, self.size, os.POSIX_FADV_DONTNEED)


def block_of(kind: Type) -> int:
    return gguf.GGML_QUANT_SIZES[kind][0]


def bytes_of(kind: Type, shape: tuple[int, ...]) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // weights * size


class Stored(NamedTuple):
    name: str
    type_name: str
    shape: tuple[int, ...]
    span: Span
    bias: Tensor | None = None  # an expert's matrix gets its bias when its layer is served

    @property
    def kind(self) -> Type:
        return Type[self.type_name]

    def refuse(self, problem: str) -> ValueError:
        return ValueError(f"{self.span.file.path}: {self.name} {problem}")

    def checked(self, *shape: int) -> "Stored":
        if self.type_name not in READABLE:
            raise self.refuse(f"has type {self.type_name}, which gguf cannot unpack")
        if self.shape != shape or 0 in shape:
            raise self.refuse(f"has shape {list(self.shape)}, where {list(shape)} is needed")
        if shape[-1] % block_of(self.kind) or bytes_of(self.kind, shape) != self.span.size:
            raise self.refuse(f"is damaged: its bytes are not {self.type_name} rows of {shape[-1]}")
        return self

    def split(self, *shape: int) -> list["Stored"]:
        """Cut the tensor into consecutive tensors of this shape."""
        (file, first, total), size = self.span, bytes_of(self.kind, shape)
        spans = (Span(file, start, size) for start in range(first, first + total, size))
        return [Stored(self.name, self.type_name, shape, span) for span in spans]

    def rows(self) -> Tensor:
        """View the tensor in its file, as floats or as packed rows of bytes."""
        view, dtype = self.span.view(), FLOATS.get(self.kind, torch.uint8)
        if self.span.start % dtype.itemsize:  # a file's data may be unaligned, and torch's may not
            view = view.clone()
        return view.view(dtype).view(*self.shape[:-1], -1)

    def copy(self) -> Tensor:
        """Copy `rows` out of the file."""
        self.span.check_present(self.name)
        self.span.hint()
        rows = self.rows().clone()
        self.span.check_present(self.name)
        return rows

    def load(self) -> Tensor:
        """Copy the tensor out of the file, as floats."""
        if self.kind in FLOATS:
            return self.copy()
        return torch.from_numpy(gguf.dequantize(self.copy().numpy(), self.kind))


# An expert has "gate" if its activation is gated, then "up", and then "down".
Expert = dict[str, Stored]
