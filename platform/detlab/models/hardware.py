"""Device selection and mixed precision."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from platform import machine
from re import search

import torch

from detlab.config.schema import Precision
from detlab.gpu_support import check_gpu_support
from detlab.models.winograd import WinogradConvolutions

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def get_default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    check_gpu_support(device)
    return device


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    model_name = search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    num_threads = torch.get_num_threads()
    return f"{model_name[1] if model_name else machine()} CPU, {num_threads} thread{'s' * (num_threads > 1)}"


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    """Return `precision`, with "auto" replaced by the fastest precision that `device` supports natively."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def select_common_precision(precisions: Collection[Precision]) -> Precision:
    """Return the precision that every device supports, given the result of `resolve_precision` on each."""
    by_portability: tuple[Precision, ...] = ("fp32", "fp16", "bf16")
    return min(precisions, key=by_portability.index)


@contextmanager
def enter_autocast(device: torch.device, precision: Precision, compiled: bool = False) -> Iterator[None]:
    """Enable autocast for `precision`. In eager fp32 on a CPU, enable Winograd convolutions instead."""
    dtype = DTYPES[resolve_precision(precision, device)]
    is_mixed = dtype != torch.float32
    convolution_mode = WinogradConvolutions() if device.type == "cpu" and not (is_mixed or compiled) else nullcontext()
    # A cached cast would be captured in a CUDA graph, and be stale after the first optimizer step.
    with torch.autocast(device.type, dtype, enabled=is_mixed, cache_enabled=False), convolution_mode:
        yield


@contextmanager
def disable_cudnn_benchmark() -> Iterator[None]:
    """Disable cuDNN autotuning, which takes seconds per input shape and does not pay off for rare shapes."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled
