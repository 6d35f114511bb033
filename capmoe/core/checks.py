"""Argument checks. Each error names the argument, its value and what is allowed."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

MAX_EXPERTS = 1024
MAX_TOP_K = 32
MAX_REROUTE = 32
# Assignments are indexed in int32, and a kernel's last block may reach past the last one.
MAX_ASSIGNMENTS = 2**30
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_int(name: str, value: int, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < low or (high is not None and value > high):
        allowed = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return int(value)


def check_top_k(top_k: int, num_experts: int) -> int:
    top_k = check_int("top_k", top_k, 1, MAX_TOP_K)
    if top_k > num_experts:
        raise ValueError(f"top_k must be at most num_experts ({num_experts}), got {top_k}")
    return top_k


def check_weight(name: str, value: float, *, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < math.inf or (positive and value == 0):
        least = "above 0" if positive else "at least 0"
        raise ValueError(f"{name} must be finite and {least}, got {value}")
    return float(value)


def check_divides(name: str, count: int, num_experts: int) -> None:
    if num_experts % count:
        raise ValueError(f"{name} must divide num_experts ({num_experts}), got {count}")


def check_layout(layout: Iterable[int] | Tensor | None, num_experts: int) -> tuple[int, ...] | None:
    if layout is None:
        return None
    if hasattr(layout, "tolist"):
        layout = layout.tolist()
    if not isinstance(layout, Iterable):
        raise TypeError(f"layout must be a sequence of experts, or None, got {layout!r}")
    experts = tuple(check_int("each expert in layout", expert, 0) for expert in layout)
    if sorted(experts) != list(range(num_experts)):
        raise ValueError(f"layout must list each of the {num_experts} experts once, got {experts}")
    return experts


def error_in_groups(
    num_groups: int, top_groups: int | None, num_experts: int, top_k: int
) -> str | None:
    """The message for group options that do not fit together, or None if they do."""
    size = num_experts // num_groups
    if top_groups is None:
        missing = f"top_groups must be given with num_groups={num_groups}, got None"
        return missing if num_groups > 1 else None
    if top_groups > num_groups:
        return f"top_groups must be between 1 and {num_groups}, got {top_groups}"
    if top_groups * size < top_k:
        return f"top_groups must hold at least top_k ({top_k}) experts, got {top_groups} of {size}"
    return None


def check_option(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def check_float_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}")


def check_assignments(num_tokens: int, top_k: int) -> None:
    if num_tokens * top_k > MAX_ASSIGNMENTS:
        raise ValueError(
            f"tokens x top_k must be at most {MAX_ASSIGNMENTS} in one call, "
            f"got {num_tokens} x {top_k}"
        )


def check_integer_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor) or value.is_floating_point() or value.dtype == torch.bool:
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} must be a tensor of integers, got {kind}")


def as_bool_mask(mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
    if mask.dtype == torch.bool:
        return mask
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            f"mask must be bool or 0/1 integers, true for a real token, got {mask.dtype}: "
            "a float mask may be additive, where 0 marks a real token"
        )
    # On a GPU, reading the values would be a host sync.
    if mask.is_cpu and not torch.compiler.is_compiling():
        others = mask[(mask != 0) & (mask != 1)]
        if len(others):
            raise ValueError(f"mask must hold only 0 and 1, got {others[0].item()}")
    return mask != 0


def flat_mask(mask: Tensor, name: str, tokens: Tensor) -> Tensor:
    """The bool [T] form of a mask over the leading dimensions of `tokens`."""
    mask = as_bool_mask(mask)
    if mask.shape != tokens.shape[:-1]:
        raise ValueError(
            f"mask must have the leading shape of {name}, {tuple(tokens.shape[:-1])}, "
            f"got {tuple(mask.shape)}"
        )
    if mask.device != tokens.device:
        raise ValueError(
            f"mask must be on the device of {name}, {tokens.device}, got {mask.device}"
        )
    return mask.reshape(-1)
