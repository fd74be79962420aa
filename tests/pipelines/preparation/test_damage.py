"""Damaged shards, manifests and cache entries."""

import re
from pathlib import Path

import numpy as np
import pytest

from detlab_pipelines.errors import DataError
from detlab_pipelines.preparation.cache import copy_into, open_or_prepare, prepare_into
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.shards.verification import mark_verified
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath
from tests.pipelines.datasets import check_paths, generate_samples, get_findings, write_dataset, write_file

TRAIN, VAL = generate_samples(20), generate_samples(3, 1, "v")


@pytest.fixture
def source(tmp_path):
    return Source.from_data(write_dataset(tmp_path / "set", "coco", TRAIN, VAL))


@pytest.fixture
def directory(tmp_path):
    return StoragePath.from_uri(tmp_path / "out")


def read_train(dataset):
    tables = dataset.read("train", np.arange(len(TRAIN))), dataset.read_ground_truth_table("train")
    return [repr(table.to_pylist()) for table in tables]  # as text, because NaN differs from itself


def get_train_shard(dataset):
    return Path((dataset.folder / dataset.get_shards("train")[0].file).path)


def zero_image_bytes(dataset):
    shard = get_train_shard(dataset)
    content = shard.read_bytes()
    offset = content.index(TRAIN[0].content) + len(TRAIN[0].content) - 300
    shard.write_bytes(content[:offset] + bytes(256) + content[offset + 256 :])
    return shard


def test_read_damaged_prepared_shard_names_the_file(source, directory):
    dataset = prepare_into(source, directory)
    shard = zero_image_bytes(dataset)
    with pytest.raises(DataError, match=rf"{re.escape(str(shard))}: is missing, damaged.*Prepare or copy"):
        read_train(dataset)
    assert [name for name, _ in get_findings(check_paths(directory.path), "refused")] == [shard.name]


def test_read_shard_damaged_anywhere_raises_or_returns_the_original_rows(source, directory):
    dataset = prepare_into(source, directory)
    shard, expected = get_train_shard(dataset), read_train(dataset)
    content = shard.read_bytes()
    errors = []
    for offset in range(0, len(content), 211):
        shard.write_bytes(content[:offset] + bytes(len(content[offset : offset + 32])) + content[offset + 32 :])
        try:
            assert read_train(dataset) == expected
        except DataError as error:
            errors.append(str(error))
    assert errors
    assert all(shard.name in error for error in errors)


@pytest.mark.parametrize("file", ["shard", "manifest"])
def test_prepare_into_repairs_damaged_directory(source, directory, file):
    dataset = prepare_into(source, directory)
    expected = read_train(dataset)
    if file == "shard":
        zero_image_bytes(dataset)
    else:
        (directory / "manifest.json").write_bytes(bytes(100))
    prepare_into(source, directory)
    assert read_train(Dataset.open(directory)) == expected


@pytest.mark.parametrize("has_shards", [False, True])
def test_prepare_into_keeps_another_tools_manifest(source, directory, has_shards):
    if has_shards:
        prepare_into(source, directory)
    manifest = write_file(Path(directory.path) / "manifest.json", '{"version": 1, "shards": []}')
    with pytest.raises(DataError, match="is not a shard manifest and would be overwritten"):
        prepare_into(source, directory)
    assert manifest.read_text() == '{"version": 1, "shards": []}'


def test_prepare_into_keeps_a_file_at_the_output_path(source, directory):
    file = write_file(Path(directory.path), "notes")
    with pytest.raises(DataError, match="cannot be used as a directory"):
        prepare_into(source, directory)
    assert file.read_text() == "notes"


@pytest.mark.parametrize("file", ["shard", "manifest", "pointer"])
def test_open_or_prepare_rebuilds_damaged_cache(source, directory, file):
    dataset = open_or_prepare(source, directory)
    expected = read_train(dataset)
    if file == "shard":
        zero_image_bytes(dataset)
    elif file == "manifest":
        manifest = dataset.folder / "manifest.json"
        manifest.write_bytes(manifest.read_bytes().replace(b"dog", b"dof"))
    else:
        (directory / "by-stamp").list_children()[0].write_bytes(b"\xff\0")
    rebuilt = open_or_prepare(source, directory)
    assert (rebuilt, read_train(rebuilt)) == (dataset, expected)


def test_open_or_prepare_rebuilds_cache_after_a_reader_finds_damage(source, directory):
    dataset = open_or_prepare(source, directory)
    expected = read_train(dataset)
    zero_image_bytes(dataset)
    mark_verified(dataset.folder, dataset.manifest)  # as after a disk fault, which changes no timestamp
    with pytest.raises(DataError, match="Run the command again to rebuild the cache"):
        read_train(open_or_prepare(source, directory))
    assert read_train(open_or_prepare(source, directory)) == expected


def test_copy_into_replaces_damaged_copy(source, directory, tmp_path):
    dataset, cache = prepare_into(source, directory), StoragePath.from_uri(tmp_path / "cache")
    zero_image_bytes(copy_into(dataset, cache, lambda *_: None))
    assert read_train(copy_into(dataset, cache, lambda *_: None)) == read_train(dataset)
