"""Checking that the installed torch build can use a GPU."""

from re import findall
from socket import gethostname

import torch

from detlab.errors import UsageError, summarize_error

MINIMUM_DRIVER_BY_CUDA_MAJOR = {"12": 525, "13": 580}


def check_gpu_support(device: torch.device) -> None:
    """Run one kernel, which fails if the driver or the GPU generation is too old for this build of torch."""
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
        if "out of memory" in str(error):  # which is an AcceleratorError if the CUDA context does not fit
            raise
        raise UsageError(
            f"torch cannot use {device} on {gethostname()}: {summarize_error(error).rstrip('.')}. "
            f"{_format_gpu_requirements()} To use the CPU instead, set CUDA_VISIBLE_DEVICES= (empty) for this command, "
            "or on a cluster for `ray start` on that node."
        ) from error


def _format_gpu_requirements() -> str:
    architectures = torch.version.cuda and torch._C._cuda_getArchFlags()  # get_arch_list() needs a working driver
    if not (torch.version.cuda and architectures):
        return f"torch {torch.__version__} is built without CUDA."
    driver = MINIMUM_DRIVER_BY_CUDA_MAJOR.get(torch.version.cuda.partition(".")[0])
    capability = min(map(int, findall(r"\d+", architectures))) / 10
    return (
        f"torch {torch.__version__} requires an NVIDIA driver for CUDA {torch.version.cuda}"
        f"{f' (version {driver} or later)' if driver else ''} and a GPU of compute capability {capability} or higher."
    )
