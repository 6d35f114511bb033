"""Parse PTX, and run one program at a time with a NumPy lane for each thread."""

import re

import numpy as np

from . import hopper, scalar, warp  # noqa: F401  (they fill OPS)
from .decode import OPS, Instruction
from .memory import Fault, Memory

MOST_STEPS = 5_000_000
_STATEMENT = re.compile(
    r"\.loc\s+(\d+)\s+(\d+)[^\n]*|([$\w]+):(?!:)|(?:@(!?)(%?\w+)\s+)?([.a-z][\w.:]*)\s*([^;]*);"
)


class Kernel:
    def __init__(self, name, ptx, threads, shared):
        self.name, self.threads, self.shared = name, threads, shared
        files = dict(re.findall(r'\.file\s+(\d+)\s+"(?:[^"]*/)?([^"]*)"', ptx))
        ptx = re.sub(r"//.*", "", ptx)
        start = ptx.index("\n{", ptx.index(".entry"))
        self.params = re.findall(r"\.param[^\n]*?(\w+_param_\d+)", ptx[:start])
        self.code, self.widths, labels, where = [], {}, {}, "?"
        for file, line, label, negated, guard, op, rest in _STATEMENT.findall(
            ptx[start : ptx.index("$L__func_end")]
        ):
            if file:
                where = f"{files.get(file)}:{line}"
            elif label:
                labels.setdefault(label, []).append(len(self.code))
            elif op == ".reg":
                kind, names = rest.split(None, 1)
                for register in re.findall(r"(%?[a-zA-Z_]\w*)(?:<\d+>)?", names):
                    self.widths[register] = 1 if kind == ".pred" else int(kind[2:])
            elif op[0] != ".":
                self.code.append(Instruction(self, op, rest, guard, bool(negated), where))
        for pc, i in enumerate(self.code):
            if i.parts[0] == "bra":  # inline assembly repeats its labels: take the nearest
                i.target = min(labels[i.args[0]], key=lambda at: abs(at - pc))
            elif i.parts[0] != "ret":
                if i.parts[0] not in OPS:
                    raise NotImplementedError(i.text)
                i.run = OPS[i.parts[0]](i)

    def width(self, register):
        return self.widths.get(register) or self.widths.get(register.rstrip("0123456789"), 32)

    def launch(self, grid, params, tensors, rng):
        tensors = [_extent(tensor) for tensor in tensors if tensor.numel()]
        storages = {base: Memory(size, base) for *_, base, size in tensors}
        spans = [(first, end, storages[base]) for first, end, base, _ in tensors]
        params, now = dict(zip(self.params, params, strict=True)), 0
        with np.errstate(all="ignore"):
            for index in rng.permutation(int(np.prod(grid))):
                cta = Program(self, np.unravel_index(index, grid), grid, params, spans, now, rng)
                cta.run()
                now = cta.now


def _extent(tensor):
    storage, first = tensor.untyped_storage(), tensor.data_ptr()
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=False)
    )
    return first, first + (last + 1) * tensor.element_size(), storage.data_ptr(), storage.nbytes()


class Registers(dict):
    def __missing__(self, name):  # never written: garbage
        width = self.kernel.width(name)
        garbage = 0xFFF5FFF5FFF5FFF5 % 2**width
        return np.full(self.kernel.threads, garbage, bool if width == 1 else f"u{width // 8}")


class Program:
    def __init__(self, kernel, ids, grid, params, spans, now, rng):
        self.kernel, self.params, self.spans, self.rng = kernel, params, spans, rng
        self.now = self.began = self.synced = self.fenced = now + 64
        self.shared, self.R = Memory(kernel.shared), Registers()
        self.R.kernel = kernel
        self.tid = tid = np.arange(kernel.threads, dtype=np.uint32)
        self.warp = (tid // 32).astype(np.int32)[:, None]
        self.R.update({"%tid.x": tid, "%laneid": tid % 32, "global_smem": tid * 0})
        for axis, at, size in zip("xyz", ids, grid, strict=False):
            self.R[f"%ctaid.{axis}"] = np.full_like(tid, at)
            self.R[f"%nctaid.{axis}"] = np.full_like(tid, size)
        # Asynchronous work: committed groups, then the open one, each a list of ways to finish.
        self.groups = {"copy": [[]], "bulk": [[]], "wgmma": [[]]}
        self.mbarriers = {}

    def hazard(self, what):
        raise Fault(what)

    def find(self, addresses, width):
        low, high = int(addresses.min()), int(addresses.max()) + width
        for first, end, memory in self.spans:
            if first <= low and high <= end:
                return memory
        raise Fault("global access outside the launch's tensors")

    def run(self):
        """Threads that diverge wait in `parked`; the lowest pc that can go on goes first."""
        code, R, steps = self.kernel.code, self.R, 0
        alive = np.ones(self.kernel.threads, bool)
        parked = {0: alive}

        def ready(pc, mask):
            if code[pc].joins == "program":
                return (mask == alive).all()
            by_warp = mask.reshape(-1, 32)
            return code[pc].joins != "warp" or (by_warp.any(1) == by_warp.all(1)).all()

        def park(pc, mask):
            if mask.any():
                parked[pc] = parked[pc] | mask if pc in parked else mask

        try:
            while parked:
                pc = next((pc for pc in sorted(parked) if ready(pc, parked[pc])), None)
                if pc is None or steps > MOST_STEPS:
                    raise Fault("hang: a divergent barrier, or an endless loop")
                lanes = parked.pop(pc)
                everyone = lanes.all()
                while True:
                    self.at = i = code[pc]
                    steps, pc, mask = steps + 1, pc + 1, None if everyone else lanes
                    if i.guard:
                        mask = lanes & (R[i.guard] ^ i.negated)
                    if i.run is None:  # bra or ret
                        mask = lanes if mask is None else mask
                        park(pc, lanes & ~mask)
                        if i.target is None:
                            alive = alive & ~mask
                        else:
                            park(i.target, mask)
                        break
                    if mask is None or mask.any():
                        i.run(self, mask)
                    if not everyone:
                        park(pc, lanes)
                        break
            if any(map(any, self.groups["bulk"])) or any(b.copies for b in self.mbarriers.values()):
                self.hazard("exit with a TMA copy in flight")
        except Exception as error:
            error.add_note(f"in {self.kernel.name} at {self.at.where}: {self.at.text[:200]}")
            raise
