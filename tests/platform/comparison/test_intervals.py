import numpy as np
import pytest
from scipy import stats

from detlab.comparison.intervals import SeedScores, compute_confidence_interval
from detlab.metrics.bootstrap import draw_resample_counts
from tests.platform.comparison.simulated import (
    compute_seed_scores,
    measure_coverage,
    simulate_detections,
    simulate_ground_truth,
)


def make_mean_scores(values, counts):
    """Return `SeedScores` for a metric that is the mean of `values` (S, N) over the images."""
    return SeedScores(values.mean(axis=1).tolist(), values @ counts / len(counts))


def test_interval_of_ap_has_95_percent_coverage():
    assert 0.92 <= measure_coverage(trials=200, images=40, seeds=1, seed_noise=0, resamples=60) <= 0.98


@pytest.mark.slow
def test_interval_with_seed_variance_needs_several_seeds_for_coverage():
    assert 0.92 <= measure_coverage(trials=300, images=60, seeds=3, seed_noise=0.15, resamples=100) <= 0.985
    assert measure_coverage(trials=150, images=60, seeds=1, seed_noise=0.15, resamples=100) < 0.85


@pytest.mark.parametrize(
    ("seeds", "seed_stds"), [(2, (0.02, 0.02)), (3, (0.02, 0.005)), (3, (0, 0)), (5, (0.01, 0.01))]
)
def test_interval_with_image_or_seed_variance_has_95_percent_coverage(seeds, seed_stds):
    rng, counts, num_covered = np.random.default_rng(0), draw_resample_counts(50), 0
    for _ in range(800):
        a, b = (
            make_mean_scores(
                rng.normal(0, 0.03, 50) + rng.normal(0, seed_std, (seeds, 1)) + rng.normal(0, 0.05, (seeds, 50)), counts
            )
            for seed_std in seed_stds
        )
        _, low, high = compute_confidence_interval(a, b, 50)
        num_covered += low <= 0 <= high
    assert 0.93 <= num_covered / 800 <= 0.98


def test_interval_with_equal_entries_controls_familywise_error_rate():
    rng, counts, num_significant = np.random.default_rng(0), draw_resample_counts(50), 0
    for _ in range(300):
        entries = [make_mean_scores(rng.normal(0, 0.1, (1, 50)), counts) for _ in range(6)]
        worst, *_, best = sorted(entries, key=lambda entry: entry.scores)
        num_significant += compute_confidence_interval(best, worst, 50, num_pairs=15)[1] > 0
    assert 0.01 <= num_significant / 300 <= 0.06


def test_interval_with_one_variance_source_matches_paired_or_welch_t_test():
    a, b = np.random.default_rng(0).normal(0, 0.1, (2, 1, 30))
    counts = draw_resample_counts(30, 4000)
    paired = stats.ttest_rel(a[0], b[0]).confidence_interval()
    _, *bounds = compute_confidence_interval(make_mean_scores(a, counts), make_mean_scores(b, counts), 30)
    assert bounds == pytest.approx(list(paired), abs=0.002)
    seeds = [0.40, 0.43, 0.41], [0.35, 0.30, 0.37, 0.33]
    welch = stats.ttest_ind(*seeds, equal_var=False).confidence_interval()
    entries = [SeedScores(scores, np.zeros((len(scores), 9))) for scores in seeds]
    assert compute_confidence_interval(*entries, 30)[1:] == pytest.approx(welch)


def test_interval_with_identical_predictions_contains_zero():
    rng = np.random.default_rng(0)
    for images, seeds in [(3, 1), (30, 1), (30, 3)]:
        ground_truth, counts = simulate_ground_truth(rng, images), draw_resample_counts(images, 50)
        runs = [simulate_detections(rng, ground_truth, 1) for _ in range(seeds)]
        delta, low, high = compute_confidence_interval(
            compute_seed_scores(ground_truth, runs, counts),
            compute_seed_scores(ground_truth, runs[::-1], counts),
            images,
        )
        assert delta == 0
        assert low <= 0 <= high


def test_interval_with_one_image_spans_the_full_range():
    a, b = SeedScores([0.75], np.zeros((1, 9))), SeedScores([0.25], np.zeros((1, 9)))
    assert compute_confidence_interval(a, b, 1) == (0.5, -1, 1)
