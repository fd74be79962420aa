from contextlib import closing
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from detlab.config.legacy_settings import LATER_DEFAULTS, upgrade_config
from detlab.config.migration import is_legacy_config
from detlab.config.resolver import resolve_config
from detlab.errors import UsageError
from detlab.models.dataset_stats import DatasetStats, _compute_min_class_frequencies
from detlab.models.spec import ModelSpec
from detlab.training.data_loader import build_batch_sampler, iter_batches
from detlab.tuning.space import read_search_space
from detlab_pipelines.batching.train_batcher import TrainBatch
from detlab_pipelines.stream.rows import read_locally
from detlab_pipelines.stream.sampler import RankInfo
from tests.platform.runs import TINY_CONFIG

AUGMENT = {
    "mosaic": 0.8,
    "mixup": 0.4,
    "rotate": 15,
    "shear": 5,
    "translate": 0.1,
    "vertical_flip": 0.5,
    "transform": "examples.photo_transform:transform",
}


@pytest.fixture(scope="module")
def stats(shards):
    return DatasetStats.from_dataset(shards)


def build_spec(stats, detector="fcos", **settings):
    return ModelSpec.from_dataset(resolve_config(detector, settings=TINY_CONFIG | settings), stats)


def list_batches(spec, stats, first_step, num_steps, rank_info=RankInfo(), execution="eager"):  # noqa: B008
    context = SimpleNamespace(device=torch.device("cpu"), rank_info=rank_info)
    with closing(iter_batches(spec, stats, context, first_step, read_locally, execution)) as items:
        return list(islice((item for item in items if isinstance(item, TrainBatch)), num_steps))


def list_samples(batch):
    boxes, labels, is_valid = batch.targets[:3]
    return [
        (boxes[i, valid], labels[i, valid], batch.images[i], batch.noise.seeds[i]) for i, valid in enumerate(is_valid)
    ]


@pytest.mark.parametrize(("batch_size", "world_size"), [(2, 2), (5, 2), (8, 2), (9, 2), (8, 3)])
def test_batches_are_independent_of_world_size_and_first_step(stats, batch_size, world_size):
    spec = build_spec(stats, augment=AUGMENT, batch_size=batch_size, repeat_threshold=1.0, validate_every=100)
    expected = list_batches(spec, stats, 0, 3)[1:]
    by_rank = [list_batches(spec, stats, 1, 2, RankInfo(rank, world_size)) for rank in range(world_size)]
    for expected_batch, *parts in zip(expected, *by_rank, strict=True):
        actual = [sample for part in parts for sample in list_samples(part)]
        torch.testing.assert_close(actual, list_samples(expected_batch), rtol=0, atol=1e-5)


def test_unmixed_epochs_have_batches_of_run_without_mosaic(stats):
    plain = build_spec(stats, epochs=3)
    mixed = build_spec(stats, epochs=3, augment={"mosaic": 1, "mixup": 1, "unmixed_epochs": 1})
    last_mixed_step = 2 * build_batch_sampler(plain, stats).steps_per_epoch - 1
    pairs = zip(*(list_batches(spec, stats, last_mixed_step, 2) for spec in (plain, mixed)), strict=True)
    assert [first.images.equal(second.images) for first, second in pairs] == [False, True]


def test_static_capacity_holds_boxes_of_eight_images(stats):
    spec = build_spec(stats, augment={"mosaic": 1, "mixup": 1, "scale": (0.5, 0.5)})
    (eager,), (padded,) = (list_batches(spec, stats, 0, 1, execution=mode) for mode in ("eager", "compiled"))
    assert padded.targets.valid.shape[1] == 8 * stats.max_boxes
    assert padded.targets.valid.sum(dim=1).tolist() == eager.targets.valid.sum(dim=1).tolist()
    assert eager.targets.valid.shape[1] > stats.max_boxes


def test_repeat_factors_follow_rarest_class(stats):
    # Of 16 images, 8 have class 0, one of those also has class 1 twice, and 4 others have class 2.
    image_index, labels = np.array([0, 0, *range(12)]), np.array([1, 1, *[0] * 8, *[2] * 4])
    frequencies = _compute_min_class_frequencies(image_index, labels, 16)
    factors = replace(stats, min_class_frequencies=frequencies).compute_repeat_factors(0.5)
    np.testing.assert_allclose(factors, [8**0.5, *[1] * 7, *[2**0.5] * 4, *[1] * 4])


@pytest.mark.parametrize(
    ("detector", "augment", "message"),
    [("densebox", {"mixup": 0.1}, "patches around single objects"), ("extremenet", {"shear": 1}, "extreme points")],
)
def test_unsupported_augmentation_is_rejected(stats, detector, augment, message):
    with pytest.raises(UsageError, match=message):
        build_spec(replace(stats, masked_fraction=1.0), detector, augment=augment)


def test_mosaic_in_no_epoch_is_noted(stats):
    notes = build_spec(stats, epochs=3, augment={"mosaic": 1, "unmixed_epochs": 3}).notes
    assert notes == ["With augment.unmixed_epochs=3 of 3, no epoch has mosaic or mixup."]


def test_augmentations_are_searchable():
    names = ("mosaic", "mixup", "vertical_flip", "rotate", "shear", "translate")
    space = {"augment": {name: {"low": 0, "high": 0.5} for name in names}}
    parameters = read_search_space(space, resolve_config("fcos"))
    assert {key: domain.high for key, domain in parameters.items()} == {f"augment.{name}": 0.5 for name in names}


def test_config_without_later_settings_has_their_defaults():
    current = resolve_config("fcos").to_flat_dict()
    stored = {key: value for key, value in current.items() if key not in LATER_DEFAULTS}
    assert upgrade_config(stored) == current
    assert not is_legacy_config(stored)
