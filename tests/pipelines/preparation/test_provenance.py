"""What shards record of their source: its paths, options, classes and images."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xxhash
from PIL import Image

from detlab_pipelines.images import decode_upright_rgb
from detlab_pipelines.preparation.cache import open_or_prepare
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.shards.image_hash import hash_image
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath
from tests.pipelines.datasets import Sample, encode_image, generate_samples, write_dataset, write_voc

SAMPLES = generate_samples(10)


@pytest.fixture
def open_cached(tmp_path):
    return lambda *paths, **options: open_or_prepare(
        Source(paths=paths, **options), StoragePath.from_uri(tmp_path / "cache")
    )


def test_manifest_records_absolute_source_and_class_mapping(tmp_path, open_cached, monkeypatch):
    write_voc(tmp_path / "set", tmp_path / "set", SAMPLES)
    monkeypatch.chdir(tmp_path)
    options = {"merge": ["cat=pet"], "drop": ["dog"], "split_seed": 3}
    manifest = Dataset.open(open_cached("set", **options).folder).manifest
    assert manifest.source == Source(paths=[tmp_path / "set"], **options)
    assert manifest.class_mapping == {"cat": "pet", "crème brûlée": "crème brûlée", "dog": None}


def test_open_or_prepare_copy_shares_shards_and_has_its_own_path(tmp_path, open_cached):
    write_voc(tmp_path / "set", tmp_path / "set", SAMPLES)
    first, second = open_cached(tmp_path / "set"), open_cached(shutil.copytree(tmp_path / "set", tmp_path / "copy"))
    assert (first.folder, first.manifest.fingerprint) == (second.folder, second.manifest.fingerprint)
    assert second.manifest.source.paths == (str(tmp_path / "copy"),)


@pytest.mark.parametrize("options", [{}, {"max_side": 16, "split_seed": 1}])
def test_read_image_hashes_equal_those_of_the_source_files(tmp_path, open_cached, options):
    samples = [replace(SAMPLES[0], content=encode_image(decode_upright_rgb(SAMPLES[0].content), "BMP")), *SAMPLES[1:]]
    write_voc(tmp_path / "set", tmp_path / "set", samples)
    dataset = open_cached(tmp_path / "set", **options)
    for split in ("train", "val"):
        files = dataset.read_ground_truth_table(split)["file"].to_pylist()
        expected = [hash_image((tmp_path / "set" / file).read_bytes()) for file in files]
        assert dataset.read_image_hashes(split).tolist() == expected


def test_read_image_hashes_of_format_1_equal_those_of_the_stored_files():
    dataset = Dataset.open(Path(__file__).parents[2] / "compatibility/release_0_1/shards")
    expected = [xxhash.xxh3_128_intdigest(dataset.read_image_bytes("train", index)) % 2**64 for index in range(32)]
    assert dataset.read_image_hashes("train").tolist() == expected


def write_netpbm_dataset(root):
    """Write a dataset without val whose bytes do not depend on an encoder."""
    samples = []
    for index in range(10):
        pixels = np.arange(40 * 40 * 3) * (index + 1) // 7 % 256
        objects = [("cat", index, 2, 30, 20), ("dog", 5, index, 25, 35)]
        samples.append(Sample(f"img{index}", 40, 40, objects, b"P6 40 40 255\n" + bytes(pixels.tolist())))
    write_voc(root, root, samples)
    return root


@pytest.mark.parametrize(
    ("max_side", "expected"), [(None, "20e97f306ac5b0796dab2a6417ea0334"), (20, "2202124b09d3da2ee04778852b6e466d")]
)
def test_fingerprint_of_unchanged_data_is_that_of_release_0_1(tmp_path, open_cached, max_side, expected):
    assert open_cached(write_netpbm_dataset(tmp_path / "set"), max_side=max_side).manifest.fingerprint == expected


@pytest.mark.parametrize(("format", "suffix"), [("AVIF", ".avif"), ("JPEG2000", ".jp2")])
def test_shards_include_avif_and_jpeg_2000_images(tmp_path, open_cached, format, suffix):
    root = write_dataset(tmp_path / "set", "yolo", SAMPLES[1:], SAMPLES[:1])
    image = decode_upright_rgb(SAMPLES[0].content)
    (root / "images/val/img000.jpg").rename(root / f"images/val/img000{suffix}").write_bytes(
        encode_image(image, format)
    )
    stored = decode_upright_rgb(open_cached(root).read_image_bytes("val", 0))
    assert np.abs(np.asarray(stored, int) - np.asarray(image)).mean() < 3


def test_shards_store_the_pixels_that_inference_decodes(tmp_path, open_cached):
    image = decode_upright_rgb(SAMPLES[0].content)
    with_depth = Image.merge("RGBA", [*image.split(), Image.new("L", image.size, 5)])
    val = [replace(SAMPLES[0], content=encode_image(with_depth, "PNG"))]
    dataset = open_cached(write_dataset(tmp_path / "set", "voc", SAMPLES[1:], val))
    assert decode_upright_rgb(dataset.read_image_bytes("val", 0)).tobytes() == image.tobytes()
    assert decode_upright_rgb(val[0].content).tobytes() == image.tobytes()
