"""`export`, which writes a model's experts and routers as a GGUF file."""

import contextlib
import fcntl
import glob
import json
import math
import os
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from capmoe.core.checks import check_option
from capmoe.core.files import drafts_in, replacing
from capmoe.layers.moe import MoE
from capmoe.storage.formats.names import FORMAT_VERSION, GGUF_NAMES, number_layers
from capmoe.storage.parts import expert_tensors, routing_of, small_tensors, storable_layers
from capmoe.storage.quantization import LARGEST, fitting_type, pack

ARCHITECTURE = "capmoe"
# This is a whole number of pages on every platform, including Apple's.
ALIGNMENT = 16384


def export(
    model: nn.Module, path: str | os.PathLike[str], *, routed: str = "Q4_K", shared: str = "Q8_0"
) -> None:
    """Write the experts of the model's MoE layers in these types, and its routers in fp32.

    Memory holds one packed tensor at a time, and `path` has either all its old content or the new.
    """
    path, named = Path(path), storable_layers(model)
    layers = {number: (name, named[name]) for name, number in number_layers(named).items()}
    check_option("routed", routed, tuple(LARGEST))
    check_option("shared", shared, tuple(LARGEST))
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, got {path}")
    tensors = _plan(layers, routed, shared)

    _remove_abandoned_drafts(path)
    with (
        replacing(path) as draft,
        draft.open("wb") as lock,
        contextlib.closing(gguf.GGUFWriter(draft, ARCHITECTURE)) as writer,
    ):
        with contextlib.suppress(OSError):  # where there are no locks, drafts are left alone
            fcntl.flock(lock, fcntl.LOCK_EX)
        writer.add_custom_alignment(ALIGNMENT)
        writer.add_uint32("capmoe.format_version", FORMAT_VERSION)
        for number, (name, layer) in layers.items():
            writer.add_string(f"capmoe.blk.{number}.name", f"model.{name}".rstrip("."))
            writer.add_string(f"capmoe.blk.{number}.options", json.dumps(routing_of(layer)))
        for name, (tensor, kind) in tensors.items():
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, (tensor, kind) in tensors.items():
            writer.write_tensor_data(pack(tensor, kind, f"{path}: {name}"))


def _remove_abandoned_drafts(path: Path) -> None:
    """Remove the drafts of killed exports. A running export holds a lock on its draft."""
    for draft in drafts_in(path.parent, glob.escape(path.name)):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


def _plan(
    layers: dict[int, tuple[str, MoE]], routed: str, shared: str
) -> dict[str, tuple[Tensor, Type]]:
    """Choose each tensor's type. Small tensors come first, so that opening reads only the start."""
    small, large = {}, {}
    for number, (layer_name, layer) in layers.items():
        parts = small_tensors(layer) | expert_tensors(layer)
        if "experts.down_proj" not in parts or any(t.is_meta for t in parts.values()):
            raise ValueError(f"cannot store {layer_name or 'the layer'}: it is not in memory")
        for part, tensor in parts.items():
            if part not in GGUF_NAMES:
                raise ValueError(f"cannot store {layer_name}.{part}: merge or remove it first")
            name = f"blk.{number}.{GGUF_NAMES[part]}"
            if part.endswith(("_proj", "_proj.weight")):
                wanted = routed if part.startswith("experts") else shared
                large[name] = tensor, fitting_type(wanted, tensor.shape[-1])
            else:
                small[name] = tensor.flatten() if "inp_shexp" in name else tensor, Type.F32
    return small | large
