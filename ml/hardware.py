"""Device selection, precision support and peak memory measurement."""

import resource
import shutil
import sys
from importlib.util import find_spec
from typing import Literal

from purgeline.ml.errors import ModelError

Precision = Literal["float32", "bfloat16"]


def choose_device(requested_device: str = "auto") -> str:
    """Return `requested_device`, or for "auto" the first available of CUDA, MPS and CPU.

    Raises `ModelError` if `requested_device` is not available.
    """
    import torch

    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if requested_device == "auto":
        return next(name for name, is_available in availability.items() if is_available)
    if not availability.get(requested_device):
        raise ModelError(f"The device {requested_device!r} is not available on this machine. Set `device: auto`.")
    return requested_device


def get_fastest_precision(device: str) -> Precision:
    """Return bfloat16 if `device` supports it natively, else float32: emulated bfloat16 is slower than float32."""
    import torch

    if device == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        has_native_bfloat16 = device == "cpu" and any(
            capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")
        )
    return "bfloat16" if has_native_bfloat16 else "float32"


def can_compile(device: str) -> bool:
    """Return whether the toolchain that `torch.compile` needs for `device` is installed."""
    if device == "cuda":
        return bool(find_spec("triton") and (shutil.which("gcc") or shutil.which("clang")))
    return device == "cpu" and bool(shutil.which("g++"))


def get_peak_memory_bytes(device: str) -> int:
    """Return the peak memory use on `device` since process start. MPS reports only its current allocation."""
    import torch

    if device != "cpu":
        return torch.cuda.max_memory_allocated() if device == "cuda" else torch.mps.driver_allocated_memory()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
