import pytest
import torch

from detlab.errors import UsageError
from detlab.gpu_support import check_gpu_support
from detlab.models.hardware import get_default_device, select_common_precision


@pytest.mark.parametrize(
    ("precisions", "expected"),
    [(["bf16", "bf16"], "bf16"), (["bf16", "fp16", "bf16"], "fp16"), (["bf16", "fp32"], "fp32")],
)
def test_select_common_precision_is_supported_by_every_device(precisions, expected):
    assert select_common_precision(precisions) == expected


@pytest.fixture
def inject_kernel_error(monkeypatch):
    def inject(error):
        def raise_error(*_, **__):
            raise error

        monkeypatch.setattr(torch, "ones", raise_error)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_100 sm_75 sm_90a compute_120", raising=False)
    return inject


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("The NVIDIA driver on your system is too old (found version 12040)"),
        torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device"),
    ],
)
def test_get_default_device_unsupported_gpu_reports_requirements(inject_kernel_error, error):
    inject_kernel_error(error)
    with pytest.raises(UsageError, match="torch cannot use cuda:1") as raised:
        get_default_device()
    assert str(error) in str(raised.value)
    assert "CUDA 13.2 (version 580 or later) and a GPU of compute capability 7.5 or higher" in str(raised.value)
    assert "set CUDA_VISIBLE_DEVICES= (empty)" in str(raised.value)


def test_check_gpu_support_propagates_out_of_memory(inject_kernel_error):
    inject_kernel_error(torch.AcceleratorError("CUDA error: out of memory"))
    with pytest.raises(torch.AcceleratorError, match="out of memory"):
        check_gpu_support(torch.device("cuda", 0))


@pytest.mark.gpu
def test_get_default_device_returns_supported_gpu():
    assert get_default_device() == torch.device("cuda", 0)
