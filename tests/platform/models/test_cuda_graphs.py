"""CUDA graph checks that need no GPU. Meta tensors replace CUDA tensors, and take the same code paths."""

import pytest
import torch

from detlab.models.cuda_graphs import CaptureError, HostSyncGuard, copy_static_inputs
from detlab.training.step import compute_loss
from detlab_detectors.catalogue import CATALOGUE
from detlab_detectors.tensors import View
from detlab_detectors.tta import predict_with_tta
from tests.detectors.cases import build_small_detector
from tests.platform.training.test_step import make_batch


@pytest.mark.parametrize("name", CATALOGUE)
def test_detector_training_and_inference_have_no_host_sync(name):
    detector = build_small_detector(name, canvas=(64, 96), max_detections=2).to("meta")
    batch = make_batch(device="meta")
    sizes, trainable = torch.ones(4, 2, device="meta"), [p for p in detector.parameters() if p.requires_grad]
    with HostSyncGuard():
        torch.autograd.grad(compute_loss(detector, batch, torch.ones(32, device="meta"))[0], trainable)
        with torch.no_grad():
            detections = predict_with_tta(detector.eval(), [View(batch.images, sizes, True)], sizes)
    assert detections.boxes.shape == (4, 2, 4)


SYNCHRONIZING_OPERATIONS = {
    "item": lambda x: x.sum().item(),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "cpu index": lambda x: x[torch.arange(2)],
    "device to host": lambda x: x.cpu(),
    "host to device": lambda x: torch.ones(3).to(x.device),
    "copy": lambda x: x.copy_(torch.ones(3)),
}


@pytest.mark.parametrize("operation_name", SYNCHRONIZING_OPERATIONS)
def test_host_sync_guard_rejects_synchronizing_operation(operation_name):
    with HostSyncGuard(), pytest.raises(CaptureError, match="makes the host wait"):
        SYNCHRONIZING_OPERATIONS[operation_name](torch.ones(3, device="meta"))


def test_host_sync_guard_rejects_deformable_convolution():
    detector = build_small_detector("centernet", deformable=True).to("meta")
    with HostSyncGuard(), pytest.raises(CaptureError, match=r"deform_conv2d.* cannot be captured"):
        detector(torch.ones(2, 3, 64, 96, device="meta"))


def test_host_sync_guard_allows_cpu_only_operations():
    with HostSyncGuard():
        assert torch.tensor([1.0, 2.0]).double().sum().item() == 3


def test_copy_static_inputs_pads_rows_and_keeps_memory_format():
    images = make_batch().images[:3]
    (view,) = copy_static_inputs([View(images, torch.arange(3), True)], num_rows=5)
    assert (view.sizes.tolist(), view.flipped) == ([0, 1, 2, 2, 2], True)
    assert view.images.is_contiguous(memory_format=torch.channels_last)
    copied = copy_static_inputs(images)
    assert copied.equal(images)
    assert (copied.stride(), copied.data_ptr() == images.data_ptr()) == (images.stride(), False)
