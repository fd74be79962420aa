import pytest
import torch

from detlab_detectors.assignment import IGNORED, NEGATIVE
from detlab_detectors.tensors import Noise
from detlab_detectors.two_stage.sampling import balance_priority, sample_matches


def test_sample_matches_caps_positives_and_fills_with_negatives():
    kinds = torch.tensor([0, NEGATIVE, IGNORED])
    counts = [(300, 600, 100), (10, 890, 100), (0, 1000, 0), (300, 20, 680)]
    matched_gt_index = torch.stack([kinds.repeat_interleave(torch.tensor(row)) for row in counts])
    sampled, resampled = (
        sample_matches(matched_gt_index, 256, 0.5, Noise(torch.arange(4) + seed).uniform(1000)) for seed in (0, 4)
    )
    sampled_counts = ((matched_gt_index[..., None] == kinds) & sampled[..., None]).sum(dim=1)
    assert sampled_counts.tolist() == [[128, 128, 0], [10, 246, 0], [0, 256, 0], [128, 20, 0]]
    assert (sampled != resampled).any(dim=1).all()


def test_balance_priority_samples_boxes_about_evenly():
    matched_gt_index = torch.tensor([0] * 400 + [1] * 40 + [NEGATIVE] * 100).expand(200, -1)
    random_priority = Noise(torch.arange(200)).uniform(matched_gt_index.shape[1])
    for priority, expected in ((random_priority, 8 / 11), (balance_priority(random_priority, matched_gt_index, 2), 4)):
        rare_box_counts = (sample_matches(matched_gt_index, 16, 0.5, priority) & (matched_gt_index == 1)).sum(dim=1)
        assert rare_box_counts.float().mean().item() == pytest.approx(expected, abs=0.4)
