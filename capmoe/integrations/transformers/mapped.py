"""`load_mapped`: a pretrained model whose experts stay in their file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from capmoe.core.checks import FLOAT_DTYPES, check_option
from capmoe.integrations.transformers.conversion import convert
from capmoe.integrations.transformers.loading import checkpoint_folder

if TYPE_CHECKING:
    from capmoe.storage.formats.tensors import Stored


def load_mapped(
    name_or_path: str | os.PathLike[str],
    experts: str | os.PathLike[str] | None = None,
    *,
    dtype: torch.dtype | Literal["auto"] = "auto",
    device: torch.device | str = "cpu",
    hints: bool = True,
    predict: bool = False,
) -> Any:
    """A causal language model for inference, with all but its experts loaded on `device`.

    The experts are mapped from the checkpoint's own safetensors, or from the GGUF file `experts`.
    `model.expert_file` is the `capmoe.storage.ExpertFile`, which also takes `hints` and `predict`.
    """
    from capmoe.storage import ExpertFile  # these need the storage extra
    from capmoe.storage.formats.catalog import checkpoint_tensors

    folder = checkpoint_folder(name_or_path, "model*.safetensors")
    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"{folder} must be an unquantized checkpoint, but its config says otherwise"
        )
    check_option("dtype", dtype, ("auto", *FLOAT_DTYPES))
    file = ExpertFile(experts or folder, hints=hints, predict=predict)
    tensors = checkpoint_tensors(folder) if experts else file._catalog.tensors
    if dtype == "auto":
        norm = tensors.get("model.norm.weight")
        dtype = config.dtype or (norm.load().dtype if norm else torch.float32)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    convert(model).eval()
    for name, parameter in model.named_parameters():
        if any(kept in name for kept in model._keep_in_fp32_modules_strict or ()):
            parameter.data = parameter.data.float()

    file.attach(model, device=device)
    model.expert_file = file
    _load_the_rest(model, tensors, folder, device)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.requires_grad_(False)


def _load_the_rest(
    model: Any, tensors: dict[str, "Stored"], folder: Path, device: torch.device | str
) -> None:
    state = {}
    tied = model.all_tied_weights_keys
    for name, empty in model.state_dict().items():
        if not empty.is_meta or (name in tied and name not in tensors):
            continue
        if name not in tensors:
            raise ValueError(f"{folder}: {name} is missing")
        state[name] = tensors[name].checked(*empty.shape).load().to(device, empty.dtype)
    model.load_state_dict(state, strict=False, assign=True)
    for target, source in tied.items():
        if target not in state:
            owner, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(source))
    # Its frequencies are computed, not saved.
    rotary = model.model.rotary_emb
    model.model.rotary_emb = type(rotary)(model.config).to(device).eval()
