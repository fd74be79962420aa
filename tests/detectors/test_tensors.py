import numpy as np
import pytest
import torch
from scipy.stats import kstest

from detlab_detectors.tensors import Noise, Term


def test_noise_depends_only_on_image_seed():
    batched = Noise(torch.tensor([5, 2**32 - 1, 0])).uniform(100, stream=2)
    torch.manual_seed(1)
    assert Noise(torch.tensor([2**32 - 1])).uniform(40, stream=2)[0].equal(batched[1, :40])


@pytest.mark.parametrize(("batch_size", "count"), [(1, 20_000), (20_000, 1)])
def test_noise_is_uniform_over_locations_and_seeds(batch_size, count):
    samples = Noise(torch.arange(batch_size)).uniform(count).flatten()
    assert 0 <= samples.min() <= samples.max() < 1
    assert kstest(samples.numpy(), "uniform").statistic < 0.015


def test_noise_adjacent_seeds_streams_and_locations_are_uncorrelated():
    noise = Noise(torch.arange(8))
    rows = torch.cat([noise.uniform(10_001)[:, 1:], noise.uniform(10_000), noise.uniform(10_000, stream=1)])
    assert np.abs(np.corrcoef(rows.numpy()) - np.eye(len(rows))).max() < 0.05


def test_term_mean_clamps_divisor_to_one():
    assert [Term(torch.tensor(6.0), torch.tensor(divisor)).mean() for divisor in (0, 0.5, 3)] == [6, 6, 2]
