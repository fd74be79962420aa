"""Confidence intervals for a difference in AP, covering the sampling variance of images and of seeds."""

from dataclasses import dataclass
from math import sqrt
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class SeedScores:
    """The AP of an entry's S seeds."""

    scores: list[float]
    resampled: np.ndarray  # (S, R) on the bootstrap resamples of the images, which are the same for all entries


def compute_confidence_interval(
    a: SeedScores, b: SeedScores, num_images: int, num_pairs: int = 1
) -> tuple[float, float, float]:
    """Return mean(`a`) - mean(`b`), and the lower and upper bounds of its confidence interval.

    `num_pairs` intervals hold simultaneously at `CONFIDENCE_LEVEL` (Bonferroni correction). `num_images` counts the
    images with objects. Images and seeds each get a margin from a separate t quantile, and the margins add in
    quadrature: one quantile for the summed variance undercovers with two or three seeds.
    """
    delta = fmean(a.scores) - fmean(b.scores)
    if num_images < 2:
        return delta, -1.0, 1.0
    quantile = 1 - (1 - CONFIDENCE_LEVEL) / (2 * num_pairs)
    resampled_deltas = a.resampled.mean(axis=0) - b.resampled.mean(axis=0)
    image_variance = np.nanvar(resampled_deltas, ddof=1) * num_images / (num_images - 1)
    squared_margin = stdtrit(num_images - 1, quantile) ** 2 * image_variance

    if seed_stats := [
        (len(entry.scores), *_estimate_seed_variances(entry)) for entry in (a, b) if len(entry.scores) > 1
    ]:
        num_seeds, total_variance, residual_variance = np.array(seed_stats).T
        if residual_variance.any():
            # Welch-Satterthwaite equation
            degrees_of_freedom = total_variance.sum() ** 2 / (total_variance**2 / (num_seeds - 1)).sum()
            squared_margin += stdtrit(degrees_of_freedom, quantile) ** 2 * residual_variance.sum()
    return delta, max(-1.0, delta - sqrt(squared_margin)), min(1.0, delta + sqrt(squared_margin))


def _estimate_seed_variances(entry: SeedScores) -> tuple[float, float]:
    """Return the variance of the mean over seeds, and the part of it that the bootstrap does not already count.

    Equally good models still score differently on a finite sample of images, and the bootstrap measures that part.
    """
    num_seeds = len(entry.scores)
    deviations = entry.resampled - entry.resampled.mean(axis=0)
    sampling_variance = np.nanvar(deviations, axis=1, ddof=1).sum() / (num_seeds - 1)
    seed_variance = float(np.var(entry.scores, ddof=1))
    return seed_variance / num_seeds, max(0.0, seed_variance - sampling_variance) / num_seeds
