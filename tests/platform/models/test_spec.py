import pytest
import torch

from tests.platform.runs import make_train_job


@pytest.mark.parametrize(
    ("detector", "settings", "device", "expected"),
    [
        ("fcos", {"image_size": 512}, "cpu", 8),
        ("fcos", {"image_size": 512}, "cuda", 32),
        ("fcos", {"image_size": 128}, "cpu", 53),
        ("fcos", {"image_size": 128, "test.scales": (1, 2)}, "cpu", 13),
        ("fcos", {"image_size": 64}, "cpu", 128),
        ("faster-rcnn", {"image_size": 128}, "cpu", 8),
    ],
)
def test_build_eval_batcher_default_batch_size_grows_on_small_canvases(shards, detector, settings, device, expected):
    spec = make_train_job(shards, f"eval-batch-{detector}", detector, **settings).spec
    assert spec.build_eval_batcher(torch.device(device)).batch_size == expected
    assert spec.build_eval_batcher(torch.device(device), 3).batch_size == 3
