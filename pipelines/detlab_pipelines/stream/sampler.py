"""The data order of a run, as a pure function of the shards, the seed and the step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from detlab_pipelines.shards.manifest import LARGE_IMAGE_BYTES

TRAIN_WINDOW_STEPS = 16
EVAL_WINDOW_IMAGES = 128
MIXING_GROUP_SIZE = 4  # the images of one mosaic
MAX_READ_BYTES = 32 * 2**20  # of large images; small ones share row groups, so shorter reads would repeat work


class TrainWindow(NamedTuple):
    """Consecutive steps of one epoch, read together."""

    first_step: int
    num_steps: int


class EvalWindow(NamedTuple):
    """Consecutive images of the evaluated split."""

    start: int
    stop: int


class ValidationEnd(NamedTuple):
    """A marker that follows a rank's validation windows, of which there may be none."""


Window = TrainWindow | EvalWindow


@dataclass(frozen=True)
class RankInfo:
    """A worker's rank among `world_size` workers."""

    rank: int = 0
    world_size: int = 1

    def get_slice(self, num_items: int) -> slice:
        """Return this rank's contiguous slice of `num_items` items."""
        return slice(num_items * self.rank // self.world_size, num_items * (self.rank + 1) // self.world_size)


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchSampler:
    """The global batches of a run, and each rank's read schedule.

    A sample id is an image's index, plus N for each earlier copy of that image in the epoch.
    """

    row_group_starts: np.ndarray  # index of the first image in each row group
    canvas_indices: np.ndarray  # (N,) 0 or 1; a batch never mixes canvases
    batch_size: int
    num_epochs: int
    seed: int
    num_val_images: int
    validate_every: int = 1
    repeat_factors: np.ndarray | None = None  # (N,) each image's mean number of copies per epoch, at least 1
    num_mixed_epochs: int = 0  # the first epochs, which have mosaic or mixup

    @cached_property
    def steps_per_epoch(self) -> int:
        return int(self._count_steps_per_canvas().sum())

    @property
    def num_steps(self) -> int:
        return self.num_epochs * self.steps_per_epoch

    def should_validate(self, steps_done: int) -> bool:
        return steps_done == self.num_steps or steps_done % (self.steps_per_epoch * self.validate_every) == 0

    def get_batches(self, first_step: int, num_steps: int = 1) -> np.ndarray:
        """Return the (num_steps, batch_size) image indices of consecutive steps within one epoch."""
        return self.get_sample_ids(first_step, num_steps) % len(self.canvas_indices)

    def get_sample_ids(self, first_step: int, num_steps: int = 1) -> np.ndarray:
        epoch, start = divmod(first_step, self.steps_per_epoch)
        return self._shuffle_epoch(epoch)[start : start + num_steps].copy()

    def get_mixing_group(self, column: int, epoch: int) -> range | None:
        """Return the columns of the global batch that `column` is mixed with, or None if `epoch` mixes no images."""
        if epoch >= self.num_mixed_epochs:
            return None
        last_start = max(0, self.batch_size // MIXING_GROUP_SIZE - 1) * MIXING_GROUP_SIZE  # it takes the remainder
        start = min(column - column % MIXING_GROUP_SIZE, last_start)
        return range(start, self.batch_size if start == last_start else start + MIXING_GROUP_SIZE)

    def iter_schedule(
        self, first_step: int, rank_info: RankInfo, val_image_bytes: int = 0
    ) -> Iterator[Window | ValidationEnd]:
        """Yield, in order, the windows that one rank reads from `first_step` to the end of the run."""
        per_epoch = self.steps_per_epoch
        step = first_step
        while step < self.num_steps:
            step_in_epoch = step % per_epoch
            num_steps = min(TRAIN_WINDOW_STEPS - step_in_epoch % TRAIN_WINDOW_STEPS, per_epoch - step_in_epoch)
            yield TrainWindow(step, num_steps)
            step += num_steps
            if self.should_validate(step):
                yield from split_eval_windows(rank_info.get_slice(self.num_val_images), val_image_bytes)
                yield ValidationEnd()

    def _count_samples_per_canvas(self) -> np.ndarray:
        return np.bincount(self.canvas_indices, self.repeat_factors).round().astype(int)

    def _count_steps_per_canvas(self) -> np.ndarray:
        return -(-self._count_samples_per_canvas() // self.batch_size)

    def _sample_repeats(self, rng: np.random.Generator) -> np.ndarray:
        """Return the sample ids of an epoch's further copies. Systematic sampling gives each epoch the same number."""
        if self.repeat_factors is None:
            return np.zeros(0, np.int64)
        repeats = []
        for canvas, num_repeats in enumerate(self._count_samples_per_canvas() - np.bincount(self.canvas_indices)):
            cumulative = np.cumsum((self.repeat_factors - 1) * (self.canvas_indices == canvas))
            positions = (np.arange(num_repeats) + rng.random()) / max(1, num_repeats) * cumulative[-1]
            indices = np.searchsorted(cumulative, positions, side="right")
            copy_numbers = np.arange(num_repeats) - np.searchsorted(indices, indices) + 1
            repeats.append(indices + copy_numbers * len(self.canvas_indices))
        return np.concatenate(repeats)

    @lru_cache(maxsize=1)  # noqa: B019
    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return (steps_per_epoch, batch_size) sample ids that cover all images. A canvas's last batch wraps around."""
        rng = np.random.default_rng([self.seed, epoch])
        group_sizes = np.diff(self.row_group_starts, append=len(self.canvas_indices))
        # Shuffle the row groups, then the rows within each, so that a read fetches few unused rows.
        num_images = len(self.canvas_indices)
        keys = np.repeat(rng.permutation(len(group_sizes)), group_sizes) + rng.random(num_images)
        repeats = self._sample_repeats(rng)
        keys = np.concatenate([keys, rng.uniform(0, len(group_sizes), len(repeats))])
        order = np.concatenate([np.arange(num_images), repeats])[np.argsort(keys)]
        steps_per_canvas = self._count_steps_per_canvas()
        step_canvases = rng.permutation(np.repeat(np.arange(len(steps_per_canvas)), steps_per_canvas))
        batches = np.empty((len(step_canvases), self.batch_size), dtype=np.int64)
        for canvas, num_steps in enumerate(steps_per_canvas):
            queue = np.resize(order[self.canvas_indices[order % num_images] == canvas], num_steps * self.batch_size)
            canvas_steps = np.flatnonzero(step_canvases == canvas)
            for window in np.split(canvas_steps, np.flatnonzero(np.diff(canvas_steps // TRAIN_WINDOW_STEPS)) + 1):
                # Fill column by column: a batch's images then come from different row groups, and each rank,
                # which takes whole columns, reads only the row groups of those columns.
                rows, queue = np.split(queue, [len(window) * self.batch_size])
                batches[window] = rows.reshape(self.batch_size, len(window)).T
        return batches


def limit_read_length(num_images: int, image_bytes: int) -> int:
    """Return how many of `num_images` images of mean encoded size `image_bytes` to read at once."""
    return num_images if image_bytes <= LARGE_IMAGE_BYTES else max(1, min(num_images, MAX_READ_BYTES // image_bytes))


def split_eval_windows(images: slice, image_bytes: int) -> list[EvalWindow]:
    """Split the index range `images`, whose mean encoded size is `image_bytes`, into windows."""
    length = limit_read_length(EVAL_WINDOW_IMAGES, image_bytes)
    return [EvalWindow(start, min(start + length, images.stop)) for start in range(images.start, images.stop, length)]
