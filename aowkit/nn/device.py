"""Choosing the device, and preparing the process for it."""

import ctypes
import functools
import itertools
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import IO

import torch

from aowkit import console, files
from aowkit.console import InputError

CPU = torch.device("cpu")
M_TRIM_THRESHOLD = -1  # the parameter numbers of glibc's mallopt
M_MMAP_MAX = -4
HEAP_TRIM_BYTES = 2**30


def retain_freed_memory() -> None:
    """glibc unmaps large freed blocks, and each step would fault them in again, which makes it 1.3 times slower."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, HEAP_TRIM_BYTES)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)


@functools.cache
def claim_gpu() -> tuple[int, IO[str] | None]:
    """Lock the first slot that no other job holds. Return its GPU, assigned round-robin, and the lock."""
    if "LOCAL_RANK" in os.environ:  # torchrun has assigned one
        return int(os.environ["LOCAL_RANK"]), None
    for slot_index in itertools.count():
        lock = Path(tempfile.gettempdir(), f"aow-{os.getuid()}-gpu-slot-{slot_index}").open("a")  # noqa: SIM115
        if files.try_lock(lock):
            break
        lock.close()
    return slot_index % max(1, torch.cuda.device_count()), lock


def initialize_device(name: str = "auto") -> torch.device:
    """Prepare a script's process, and return the device that --device names."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):  # MPS, for one, lacks the float64 that ranking uses
        raise InputError(f"--device {name} cannot be used: the supported devices are cpu, cuda and cuda:N")
    retain_freed_memory()
    if name == "auto" and not torch.cuda.is_available():
        return CPU
    try:
        device = torch.device("cuda", claim_gpu()[0]) if name in ("auto", "cuda") else torch.device(name)
        torch.ones(1, device=device).add(1).item()  # fails on a GPU that this build of torch does not support
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        if name != "auto":
            raise InputError(f"--device {name} cannot be used: {cause}") from None
        console.log_message(f"using the CPU, because torch cannot use the GPU: {cause}")
        return CPU
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # torch 2.11 has no public form of this
