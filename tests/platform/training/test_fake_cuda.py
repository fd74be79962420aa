"""Every detector's CUDA code path and CUDA's autocast rules, on tensors that have a device and no data."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torchvision.ops import DeformConv2d

from detlab.models.cuda_graphs import HostSyncGuard
from detlab.models.hardware import DTYPES, enter_autocast
from detlab.training.step import MAX_LOSS_TERMS, compute_loss
from detlab_detectors.tensors import View
from detlab_detectors.tta import predict_with_tta
from detlab_pipelines.batching.train_batcher import TrainBatch
from tests.detectors.cases import make_noise, make_random_targets
from tests.detectors.test_contract import CASES

GPU = torch.device("cuda", 0)
PARAMETERS = [
    pytest.param(case, precision, marks=[] if (case.label, precision) == ("default", "bf16") else pytest.mark.slow)
    for case in CASES
    for precision in ("bf16", "fp16")
]


@pytest.fixture
def fake_mode(monkeypatch):
    """torch.autocast disables itself without a GPU, so its two checks are overridden."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    return FakeTensorMode()


def to_fake_cuda(tensor, fake_mode):
    with fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)


def move_to_fake_cuda(detector, fake_mode):
    for module in detector.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update(
                {name: to_fake_cuda(tensor, fake_mode) for name, tensor in tensors.items() if tensor is not None}
            )


@pytest.mark.parametrize(("case", "precision"), PARAMETERS, ids=str)
@torch.no_grad()
def test_loss_and_decoding_run_under_cuda_autocast(case, precision, fake_mode):
    detector = case.build().to(memory_format=torch.channels_last)
    canvas = detector.setup.canvas
    targets = make_random_targets([3, 9], canvas)
    batch = TrainBatch(torch.rand(2, *canvas, 3).permute(0, 3, 1, 2), targets, make_noise(targets))
    inputs = batch, torch.ones(MAX_LOSS_TERMS), torch.tensor([canvas] * 2)
    batch, normalizers, sizes = tree_map_only(torch.Tensor, lambda tensor: to_fake_cuda(tensor, fake_mode), inputs)
    move_to_fake_cuda(detector, fake_mode)
    convolution_dtypes = set()
    for module in detector.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(lambda _, __, output: convolution_dtypes.add(output.dtype))
    # HostSyncGuard rejects deformable convolutions by design. Everything else must be capturable as a CUDA graph.
    is_capturable = not any(isinstance(module, DeformConv2d) for module in detector.modules())

    with fake_mode, HostSyncGuard() if is_capturable else nullcontext(), enter_autocast(GPU, precision):
        loss, term_sums = compute_loss(detector.train(), batch, normalizers)
        detections = predict_with_tta(detector.eval(), [View(batch.images, sizes, flipped=True)], sizes)

    assert convolution_dtypes == {DTYPES[precision]}
    max_detections = detector.config.max_detections
    assert [(tensor.device, tensor.dtype, tensor.shape) for tensor in (loss, *detections)] == [
        (GPU, torch.float32, ()),
        (GPU, torch.float32, (2, max_detections, 4)),
        (GPU, torch.float32, (2, max_detections)),
        (GPU, torch.int64, (2, max_detections)),
    ]
    assert (term_sums.device, term_sums.dtype) == (GPU, torch.float32)
