"""Break the device time of a call down by kind of kernel."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

PROFILED_CALLS = 3
LISTED_KERNELS = 25
# The first match counts. Inductor names a fused kernel after its operators, convolutions included, so it comes first.
KERNEL_PATTERNS = {
    "fused": r"^triton_",
    "layout and copies": r"nchwtonhwc|nhwctonchw|memcpy|memset|copy|padding",
    "convolution and matmul": r"conv|gemm|xmma|cutlass|nvjet|[wd]grad|fprop|addmm|::b?mm",
    "normalization": r"norm|moments|fusedparams|internalgradients|gammabeta|bn_",
    "sort, NMS and RoI": r"sort|topk|radix|nms|roi_",
    "optimizer": r"multi_tensor|foreach|_fused_",
    "other": r"",
}


def classify_kernel(name: str) -> str:
    return next(kind for kind, pattern in KERNEL_PATTERNS.items() if re.search(pattern, name, re.IGNORECASE))


def profile_kernels(call: Callable[[], object], device: torch.device) -> dict[str, Any]:
    """Return the kernel count and the milliseconds of one `call`, by kind and for the slowest kernels.

    On a CPU, operators take the place of kernels.
    """
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        for _ in range(PROFILED_CALLS):
            call()
        if on_gpu:
            torch.cuda.synchronize()
    events = [event for event in profiler.key_averages() if not on_gpu or event.device_type == DeviceType.CUDA]
    by_name, by_kind = Counter[str](), Counter[str]()
    for event in events:
        microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        by_name[event.key[:160]] += microseconds / 1000 / PROFILED_CALLS
        by_kind[classify_kernel(event.key)] += microseconds / 1000 / PROFILED_CALLS
    return {
        "count": sum(event.count for event in events) // PROFILED_CALLS,
        "milliseconds_by_kind": dict(by_kind),
        "slowest": by_name.most_common(LISTED_KERNELS),
    }
