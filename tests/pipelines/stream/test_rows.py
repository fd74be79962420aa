import pickle
import time
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from detlab_pipelines.errors import FileError
from detlab_pipelines.preparation import writer
from detlab_pipelines.preparation.cache import prepare_into
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath
from detlab_pipelines.stream import ray_data
from detlab_pipelines.stream.rows import EvalRows, TrainRows, read_locally, stream_rows
from detlab_pipelines.stream.sampler import BatchSampler, RankInfo
from tests.pipelines.datasets import generate_samples, write_coco


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for split, num_samples in {"train": 45, "val": 5}.items():
        samples = generate_samples(num_samples, seed=num_samples, prefix=split, box_count_range=(0, 3))
        write_coco(directory / f"annotations/instances_{split}.json", directory / split, samples)
    return prepare_into(Source.from_data(directory), StoragePath.from_uri(tmp_path_factory.mktemp("shards")))


def build_sampler(dataset, batch_size):
    starts, canvas_indices = dataset.get_row_group_starts("train"), np.zeros(45, np.int64)
    return BatchSampler(
        row_group_starts=starts,
        canvas_indices=canvas_indices,
        batch_size=batch_size,
        num_epochs=2,
        seed=3,
        num_val_images=5,
    )


def list_step_files(dataset, sampler, rank_info, first_step=0):
    rows = stream_rows(dataset, sampler, rank_info, first_step, read_locally)
    return [item.table["file"].to_pylist() for item in rows if isinstance(item, TrainRows)]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_stream_rows_any_world_size_yields_same_global_batches(dataset, world_size):
    sampler, files = build_sampler(dataset, 7), np.array(dataset.read_ground_truth_table("train")["file"].to_pylist())
    by_rank = [
        list_step_files(dataset, sampler, RankInfo(rank, world_size), first_step=2) for rank in range(world_size)
    ]
    global_batches = [
        [file for rank_files in step_files for file in rank_files] for step_files in zip(*by_rank, strict=True)
    ]
    assert global_batches == [files[sampler.get_batches(step)[0]].tolist() for step in range(2, 14)]


@pytest.mark.parametrize(("megabytes", "expected_length"), [(1, 32), (10, 3), (100, 1)])
def test_stream_rows_large_images_yield_same_batches_from_shorter_reads(
    dataset, megabytes, expected_length, monkeypatch
):
    sampler, lengths = build_sampler(dataset, 7), []

    def read_and_record(read, requests):
        for split, indices in requests:
            lengths.append(len(indices))
            yield read(split, indices)

    expected = list_step_files(dataset, sampler, RankInfo())
    monkeypatch.setattr(Dataset, "estimate_image_bytes", lambda *_: megabytes * 2**20)
    items = list(stream_rows(dataset, sampler, RankInfo(), 0, read_and_record))
    assert [item.table["file"].to_pylist() for item in items if isinstance(item, TrainRows)] == expected
    assert sum(len(item.table) for item in items if isinstance(item, EvalRows)) == 10
    assert max(lengths) == expected_length


def test_shards_of_large_images_have_one_row_groups_and_the_same_rows(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "LARGE_IMAGE_BYTES", 0)
    large = prepare_into(dataset.manifest.source, StoragePath.from_uri(tmp_path))
    large.verify()
    assert pq.read_metadata(tmp_path / large.get_shards("train")[0].file).num_row_groups == 45
    indices = np.random.default_rng(0).integers(45, size=30)
    expected, actual = (shards.read("train", indices).select(["file", "image"]) for shards in (dataset, large))
    assert actual.equals(expected)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_read_on_ray_across_executions_matches_local_order(local_ray, dataset, batch_size, monkeypatch):
    monkeypatch.setattr(ray_data, "WINDOWS_PER_EXECUTION", 5)
    sampler = build_sampler(dataset, batch_size)
    remote, local = (
        list(stream_rows(dataset, sampler, RankInfo(), 3, executor))
        for executor in (ray_data.read_on_ray, read_locally)
    )

    def get_content(rows):
        return rows and rows.table.drop_columns("extremes").to_pylist()  # NaN never equals NaN

    assert [get_content(rows) for rows in remote] == [get_content(rows) for rows in local]


def test_read_on_ray_data_error_is_raised_unchanged(local_ray):
    def read_window(split, window):
        raise FileError("train.parquet", "is damaged")

    with pytest.raises(FileError) as raised:
        list(ray_data.read_on_ray(read_window, [("train", 0)]))
    assert str(raised.value) == "train.parquet: is damaged"


def test_read_on_ray_stalled_consumer_applies_backpressure(local_ray, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_data, "READ_AHEAD_BYTES", 8 * 2**20)

    def read_window(split, window):
        (tmp_path / str(window)).touch()
        return pa.table({"image": [bytes(2**20)]})

    with closing(ray_data.read_on_ray(read_window, [("train", index) for index in range(100)])) as tables:
        next(tables)
        time.sleep(3)
        assert len(list(tmp_path.iterdir())) < 20
        assert sum(1 for _ in tables) == 99


def test_stream_rows_read_task_size_is_independent_of_image_count(dataset):
    def measure_task_bytes(num_images):
        sampler = BatchSampler(
            row_group_starts=np.arange(0, num_images, 16),
            canvas_indices=np.zeros(num_images, np.int64),
            batch_size=4,
            num_epochs=1,
            seed=0,
            num_val_images=5,
        )

        def describe_task(read, requests):
            yield pa.table({"size": [len(pickle.dumps((read, next(iter(requests)))))] * 16})

        return next(stream_rows(dataset, sampler, RankInfo(), 0, describe_task)).table["size"][0].as_py()

    assert measure_task_bytes(100) == measure_task_bytes(20_000)
