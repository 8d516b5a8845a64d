"""Detecting NVIDIA's driver, what a card computes in, and a card that JAX cannot use."""

import os
import re
from pathlib import Path
from typing import Any

ROOT = Path("/")
AMPERE = 8  # the first generation with TensorFloat-32, bf16 and cuDNN's fused attention
_CUDA_13_DRIVER = 580  # the oldest driver that CUDA 13 runs on


def install_command() -> str:
    """Returns the command that installs JAX's CUDA plugin for this machine's driver."""
    file = ROOT / "proc/driver/nvidia/version"
    driver = re.search(r" (\d{3})\.\d+", file.read_text() if file.is_file() else "")
    extra = "cuda12" if driver and int(driver[1]) < _CUDA_13_DRIVER else "cuda"
    return f"pip install -e '.[{extra}]'"


def generation(device: Any) -> int | None:
    """Returns the major compute capability of one of JAX's devices, if it is an NVIDIA card."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdecimal() else None


def unused_card_note() -> str:
    """Returns a note for a user whose NVIDIA card JAX has not found, or "" if none is due.

    Call it only when JAX has found nothing but the CPU.
    """
    in_wsl = ROOT / "usr/lib/wsl/lib/libcuda.so"  # WSL has no device files for its cards
    has_card = any((ROOT / "dev").glob("nvidia[0-9]*")) or in_wsl.exists()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not has_card or is_hidden or os.environ.get("JAX_PLATFORMS") == "cpu":
        return ""
    return (
        "This machine has an NVIDIA card, but JAX has no CUDA plugin that works with it, so this "
        f"runs on the CPU. Run `{install_command()}` in Ropeway's folder, or choose device=cpu."
    )
