import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from detlab_pipelines.batching import transforms
from detlab_pipelines.batching.augment import AugmentConfig
from detlab_pipelines.batching.color import build_color_matrices
from detlab_pipelines.batching.crops import sample_scale


def test_color_matrices_are_identity_at_zero_and_preserve_gray():
    rng = np.random.default_rng(0)
    np.testing.assert_allclose(build_color_matrices(np.zeros((1, 4)))[0], np.eye(4, 3), atol=1e-12)
    gray = np.array([0.3, 0.3, 0.3, 1]) @ build_color_matrices(rng.uniform(-0.5, 0.5, (1, 4)))[0]
    assert np.ptp(gray) < 1e-12
    assert abs(gray[0] - 0.3) > 0.001


def downscale_to_20_by_15(image):
    source, target = np.array([[(0, 0), (4000, 3000)]]), np.array([[(0, 0), (20, 15)]])
    return transforms.ResizeTransform(source, target, target, np.zeros((1, 2), bool)).warp_images(
        [image], (15, 20), [0]
    )


@pytest.mark.parametrize(("device", "expected"), [("cpu", [[15, 20]]), ("meta", [[47, 63], [15, 20]])])
def test_warp_images_off_cpu_downscales_in_steps(device, expected, monkeypatch):
    sizes, resize = [], functional.resize

    def record_size(image, size, antialias):
        sizes.append(size)
        return resize(image, size, antialias=antialias)

    monkeypatch.setattr(functional, "resize", record_size)
    downscale_to_20_by_15(torch.zeros(3, 3000, 4000, dtype=torch.uint8, device=device))
    assert sizes == expected


@pytest.mark.gpu
def test_warp_images_200x_downscale_on_gpu_matches_cpu():
    image = torch.linspace(0, 255, 4000).byte().expand(3, 3000, -1).contiguous()
    torch.testing.assert_close(downscale_to_20_by_15(image.cuda()).cpu(), downscale_to_20_by_15(image), rtol=0, atol=2)


@pytest.mark.parametrize(("distribution", "expected_median"), [("log_uniform", 0.19**0.5), ("uniform", 1)])
def test_sample_scale_follows_distribution(distribution, expected_median):
    augment, rng = AugmentConfig(scale=(0.1, 1.9), scale_distribution=distribution), np.random.default_rng(0)
    assert np.median([sample_scale(augment, rng) for _ in range(2000)]) == pytest.approx(expected_median, rel=0.1)
