import numpy as np
import pytest

from detlab_pipelines.stream.sampler import BatchSampler, EvalWindow, RankInfo, TrainWindow, ValidationEnd


def build_sampler(num_images, batch_size, num_portrait=0, **overrides):
    canvas_indices = (np.arange(num_images) >= num_images - num_portrait).astype(np.int64)
    settings = {"num_epochs": 3, "seed": 0, "num_val_images": 11} | overrides
    return BatchSampler(
        row_group_starts=np.arange(0, num_images, 16), canvas_indices=canvas_indices, batch_size=batch_size, **settings
    )


def get_epoch_batches(sampler, epoch):
    return sampler.get_batches(epoch * sampler.steps_per_epoch, sampler.steps_per_epoch)


@pytest.mark.parametrize("seed", range(20))
def test_sampler_epoch_covers_all_images_in_single_canvas_batches(seed):
    rng = np.random.default_rng(seed)
    num_images, batch_size = int(rng.integers(1, 900)), int(rng.integers(1, 20))
    sampler = build_sampler(num_images, batch_size, num_portrait=int(rng.integers(num_images)) * (seed % 2), seed=seed)
    batches = get_epoch_batches(sampler, 1)
    assert batches.shape == (sampler.steps_per_epoch, batch_size)
    assert np.unique(batches).tolist() == list(range(num_images))
    assert batches.size - num_images < batch_size * len(np.unique(sampler.canvas_indices))
    assert (np.ptp(sampler.canvas_indices[batches], axis=1) == 0).all()


def test_sampler_order_depends_only_on_seed_and_epoch():
    first = get_epoch_batches(build_sampler(400, 8), 0)
    assert (first == get_epoch_batches(build_sampler(400, 8), 0)).all()
    assert (first == get_epoch_batches(build_sampler(400, 8), 1)).mean() < 0.05
    assert (first == get_epoch_batches(build_sampler(400, 8, seed=1), 0)).mean() < 0.05


def test_sampler_batches_mix_row_groups_and_ranks_read_few():
    sampler = build_sampler(2560, 16)
    assert all(len(set(batch // 16)) == 16 for batch in get_epoch_batches(sampler, 0))
    window = sampler.get_batches(16, 16)
    assert [len(np.unique(window[:, RankInfo(rank, 4).get_slice(16)] // 16)) for rank in range(4)] == [4, 4, 4, 4]


@pytest.mark.parametrize(("num_val_images", "world_size"), [(11, 2), (21, 2), (2, 3), (1000, 7)])
def test_schedule_any_world_size_partitions_val_images(num_val_images, world_size):
    sampler, indices = build_sampler(40, 8, num_epochs=1, num_val_images=num_val_images), []
    for rank in range(world_size):
        schedule = list(sampler.iter_schedule(0, RankInfo(rank, world_size)))
        assert isinstance(schedule[-1], ValidationEnd)
        indices += [index for item in schedule if isinstance(item, EvalWindow) for index in range(*item)]
    assert indices == list(range(num_val_images))


def test_schedule_resumed_has_remaining_steps_and_validations():
    sampler = build_sampler(300, 8, num_epochs=5, validate_every=2)  # 38 steps per epoch
    schedule, steps, validated_at = sampler.iter_schedule(50, RankInfo()), [], []
    for item in schedule:
        if isinstance(item, TrainWindow):
            steps += range(item.first_step, item.first_step + item.num_steps)
            assert len(sampler.get_batches(*item)) == item.num_steps
        elif isinstance(item, ValidationEnd):
            validated_at.append(steps[-1] + 1)
    assert steps == list(range(50, 190))
    assert validated_at == [76, 152, 190]


def test_sampler_shuffles_each_epoch_once(monkeypatch):
    sampler, seeds, default_rng = build_sampler(300, 8, seed=77), [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: seeds.append(seed) or default_rng(seed))
    for step in range(sampler.num_steps):
        sampler.get_batches(step)
    assert seeds == [[77, 0], [77, 1], [77, 2]]


@pytest.mark.parametrize(
    ("batch_size", "expected"),
    [(1, [(0, 1)]), (3, [(0, 3)]), (7, [(0, 7)]), (8, [(0, 4), (4, 8)]), (10, [(0, 4), (4, 10)])],
)
def test_mixing_groups_partition_batch_until_last_mixed_epoch(batch_size, expected):
    sampler = build_sampler(40, batch_size, num_mixed_epochs=2)
    groups = [sampler.get_mixing_group(column, epoch=1) for column in range(batch_size)]
    assert groups == [range(start, stop) for start, stop in expected for _ in range(start, stop)]
    assert sampler.get_mixing_group(0, epoch=2) is None


@pytest.mark.parametrize("seed", range(5))
def test_sampler_repeats_each_image_by_its_factor(seed):
    rng, num_epochs = np.random.default_rng(seed), 60
    factors = np.where(rng.random(90) < 0.3, rng.uniform(1, 4, 90), 1)
    sampler = build_sampler(90, 1, num_portrait=30 * (seed % 2), repeat_factors=factors, seed=seed)
    assert sampler.steps_per_epoch == pytest.approx(factors.sum(), abs=1)
    counts = np.array([np.bincount(get_epoch_batches(sampler, epoch).ravel()) for epoch in range(num_epochs)])
    assert (counts[:, factors == 1] == 1).all()
    assert abs(counts - factors).max() < 1.2
    np.testing.assert_allclose(counts.mean(axis=0), factors, atol=0.3)
    sample_ids = sampler.get_sample_ids(0, sampler.steps_per_epoch)
    assert len(np.unique(sample_ids)) == sampler.steps_per_epoch  # so copies are augmented differently
