import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from detlab_pipelines.checks.annotations import read_annotations
from detlab_pipelines.errors import DataError
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.images import decode_upright_rgb
from detlab_pipelines.preparation.cache import open_or_prepare, prepare_into
from detlab_pipelines.preparation.shard_plan import plan_shards
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath
from tests.pipelines.datasets import check_paths, edit_json, generate_samples, scan_paths, write_dataset, write_file

TRAIN, VAL = generate_samples(40, box_count_range=(0, 4)), generate_samples(5, 1, "v")


def get_mtimes(dataset):
    return {file.name: Path(file.path).stat().st_mtime_ns for file in dataset.folder.list_children()}


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "set", "coco", TRAIN, VAL)


@pytest.fixture
def open_cached(tmp_path):
    return lambda data, progress=None: open_or_prepare(
        Source.from_data(data), StoragePath.from_uri(tmp_path / "cache"), progress
    )


def test_shards_store_original_images_and_boxes(root, open_cached):
    dataset = open_cached(root)
    rows = dataset.read("train", np.arange(40))
    by_file = {f"train2017/{sample.stem}.jpg": (id, sample) for id, sample in enumerate(TRAIN, 1)}
    names = [category.name for category in dataset.manifest.categories]
    assert sorted(rows["file"].to_pylist()) == list(by_file) != rows["file"].to_pylist()
    for row in rows.to_pylist():
        id, sample = by_file[row["file"]]
        assert (json.loads(row["image_id"]), row["height"], row["width"]) == (id, sample.height, sample.width)
        assert [(names[label], *box) for label, box in zip(row["labels"], row["boxes"], strict=True)] == sample.objects
        assert row["image"] == sample.content
    is_portrait = (rows["height"].to_numpy() > rows["width"].to_numpy()).tolist()
    assert is_portrait == sorted(is_portrait)

    metadata = pq.read_metadata(dataset.folder.path + "/" + dataset.get_shards("train")[0].file)
    assert [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)] == [16, 16, 8]
    images = metadata.row_group(0).column(metadata.num_columns - 1)
    assert (images.compression, images.is_stats_set, images.has_dictionary_page) == ("UNCOMPRESSED", False, False)


def test_cache_equivalent_source_hits(root, open_cached, tmp_path):
    dataset = open_cached(root)
    mtimes = get_mtimes(dataset)
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    edit_json(
        copy / "annotations/instances_train2017.json",
        lambda document: [document[key].reverse() for key in ("images", "categories")],
    )
    for equivalent in (root, copy, dataset.folder.path):
        assert open_cached(equivalent).folder.path == dataset.folder.path
    assert get_mtimes(dataset) == mtimes
    assert check_paths(dataset.folder.path).splits == check_paths(root).splits
    assert sorted(read_annotations(Source.from_data(dataset.folder.path), None).ground_truth.image_ids) == [
        1,
        2,
        3,
        4,
        5,
    ]
    with pytest.raises(DataError, match="cannot be combined with other data or options"):
        open_cached(Source(paths=[dataset.folder.path], keep=["cat"]))

    script = (
        "import sys; from detlab_pipelines.preparation.cache import *;"
        f"open_or_prepare(Source.from_data({str(root)!r}), StoragePath.from_uri({str(tmp_path / 'cache')!r}));"
        "print({'ray', 'torch', 'scipy', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_cache_edit_with_same_size_and_mtime_misses(root, open_cached):
    fingerprints = {open_cached(root).manifest.fingerprint}
    for file, old, new in (
        (root / "annotations/instances_val2017.json", b'"category_id": 11', b'"category_id": 21'),
        (root / "val2017/v000.jpg", b"JFIF\0\1\1", b"JFIF\0\1\2"),
    ):
        before = file.stat()
        write_file(file, file.read_bytes().replace(old, new, 1))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        fingerprints.add(open_cached(root).manifest.fingerprint)
    assert len(fingerprints) == 3


def test_cache_damaged_shard_is_rewritten(root, open_cached):
    dataset = open_cached(root)
    (dataset.folder / dataset.get_shards("val")[0].file).write_bytes(b"PAR1")
    assert len(open_cached(root).read_ground_truth_table("val")) == 5


def test_cache_concurrent_calls_agree(root, open_cached, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(open_cached, [root, root])
    assert first == second
    assert len(first.read("train", np.arange(40))) == 40
    assert not list((tmp_path / "cache").rglob("*.partial"))


def test_cache_image_modified_after_scan_leaves_no_manifest(root, open_cached, tmp_path):
    def modify_image(done, total):
        if done == round(0.7 * total):  # the scan is complete
            write_file(root / "val2017/v001.jpg", TRAIN[0].content)

    with pytest.raises(DataError, match=r"v001.jpg: changed while"):
        open_cached(root, modify_image)
    assert not list((tmp_path / "cache").rglob("manifest.json"))


def test_prepare_into_with_max_side_replaces_shards_and_keeps_boxes(root, tmp_path):
    output_directory, progress = StoragePath.from_uri((tmp_path / "out").as_uri()), []
    full = GroundTruth.from_table(prepare_into(Source.from_data(root), output_directory).read_ground_truth_table("val"))
    prepare_into(Source(paths=[root], max_side=32), output_directory, lambda *step: progress.append(step))
    dataset = Dataset.open(output_directory)
    small = GroundTruth.from_table(dataset.read_ground_truth_table("val"))
    assert (small.boxes.tolist(), small.sizes.tolist()) == (full.boxes.tolist(), full.sizes.tolist())
    assert [max(decode_upright_rgb(dataset.read_image_bytes("val", index)).size) for index in range(5)] == [32] * 5
    assert len(output_directory.list_children()) == 3
    assert progress == sorted(progress)
    assert progress[-1] == (45, 45)


@pytest.mark.parametrize("name", ["notes.md", "manifest.json"])
def test_prepare_into_directory_with_other_files_raises(root, tmp_path, name):
    write_file(tmp_path / "out" / name, "{}")
    with pytest.raises(DataError, match=rf"{name}.*empty directory"):
        prepare_into(Source.from_data(root), StoragePath.from_uri(tmp_path / "out"))


def test_cache_invalid_data_writes_nothing(root, tmp_path):
    shutil.rmtree(root / "val2017")
    with pytest.raises(DataError, match=r"5 of the 5 images in \w+ cannot be used"):
        open_or_prepare(Source.from_data(root), StoragePath.from_uri(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()


def test_cache_interrupt_leaves_no_manifest_or_partial_file(root, open_cached, tmp_path):
    def interrupt(done, total):
        if done > round(0.7 * total):  # the first shard is written
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_cached(root, interrupt)
    assert {file.suffix for file in (tmp_path / "cache").glob("*/*")} == {".parquet"}
    assert len(open_cached(root).read_ground_truth_table("train")) == 40


def test_cache_unwritable_directory_raises(root, tmp_path):
    write_file(tmp_path / "cache", "a file")
    with pytest.raises(DataError, match=r"cache/\w+: cannot be written"):
        open_or_prepare(Source.from_data(root), StoragePath.from_uri(tmp_path / "cache"))


def test_plan_shards_large_split_is_partitioned_by_size(root):
    scan = scan_paths(root)
    train = scan.splits["train"]
    scan.splits["train"] = replace(
        train, image_infos=[replace(info, file_size=24 * 2**20) for info in train.image_infos]
    )
    assert [shard.rows for shard in plan_shards(scan, None).manifest.splits["train"].shards] == [4] * 10
