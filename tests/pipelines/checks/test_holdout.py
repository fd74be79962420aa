"""Duplicates, leaks and the generated validation split."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from detlab_pipelines.errors import DataError
from detlab_pipelines.images import decode_upright_rgb
from tests.pipelines.datasets import (
    check_paths,
    encode_image,
    generate_samples,
    get_findings,
    scan_paths,
    write_dataset,
    write_voc,
)

SAMPLES = generate_samples(30)


def get_stems(root, split, **options):
    return {file.removesuffix(".jpg") for file in scan_paths(root, **options).splits[split].ground_truth.files}


def reencode_sample(sample, stem):
    larger = decode_upright_rgb(sample.content).resize((2 * sample.width, 2 * sample.height))
    objects = [(name, *(2 * value for value in box)) for name, *box in sample.objects]
    return replace(
        sample,
        stem=stem,
        height=larger.height,
        width=larger.width,
        objects=objects,
        content=encode_image(larger, quality=90),
    )


def test_holdout_is_seeded_and_noted(tmp_path):
    write_voc(tmp_path, tmp_path, SAMPLES)
    val = get_stems(tmp_path, "val")
    assert len(val) == 6
    assert get_stems(tmp_path, "train") == {sample.stem for sample in SAMPLES} - val
    assert val == get_stems(tmp_path, "val") != get_stems(tmp_path, "val", split_seed=1)
    assert len(get_stems(tmp_path, "val", val_fraction=0.5)) == 15
    assert scan_paths(tmp_path).notes == [
        "The data has no validation split, so 6 of its 30 training images were made one (seed 0)."
    ]


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda sample: [sample, replace(sample, stem=f"{sample.stem} copy", objects=[])],
        lambda sample: [sample, reencode_sample(sample, f"{sample.stem} resaved")],
        lambda sample: [
            replace(version, stem=f"{sample.stem}_jpg.rf.{index}a")
            for index, version in enumerate(generate_samples(2, int(sample.stem[3:])))
        ],
    ],
)
def test_holdout_keeps_duplicates_in_one_split(tmp_path, duplicate):
    write_voc(tmp_path, tmp_path, [copy for sample in SAMPLES[:15] for copy in duplicate(sample)])
    for seed in range(3):
        val = get_stems(tmp_path, "val", split_seed=seed)
        assert (len(val), len({stem[:6] for stem in val})) == (6, 3)


@pytest.mark.parametrize(
    ("split_by", "name"),
    [("folder", "site{}/{}"), ("video", "clip{}_frame_{}"), (r"patient(\d+)", "{1}-patient{0}")],
)
def test_holdout_split_by_keeps_groups_intact(tmp_path, split_by, name):
    groups = [[name.format(group, frame) for frame in range(6)] for group in range(5)]
    names = [stem for group in groups for stem in group]
    write_voc(tmp_path, tmp_path, [replace(sample, stem=stem) for sample, stem in zip(SAMPLES, names, strict=True)])
    assert get_stems(tmp_path, "val", split_by=split_by) in map(set, groups)


def test_holdout_invalid_split_by_raises(tmp_path):
    write_voc(tmp_path, tmp_path, SAMPLES)
    with pytest.raises(DataError, match="puts all 30 images in one group"):
        scan_paths(tmp_path, split_by="folder")
    with pytest.raises(DataError, match=r"does not match img000.jpg"):
        scan_paths(tmp_path, split_by="fodler")


def test_holdout_keeps_rare_class_in_train(tmp_path):
    write_voc(tmp_path, tmp_path, SAMPLES[:5] + generate_samples(1, 9, "rare", classes=["yak"]))
    assert all("rare000" in get_stems(tmp_path, "train", split_seed=seed, val_fraction=0.5) for seed in range(6))


def test_duplicates_are_kept_and_leaks_are_left_out_of_train(tmp_path):
    train, val = [*SAMPLES[:5], replace(SAMPLES[0], stem="twin")], [SAMPLES[9], reencode_sample(SAMPLES[1], "leaked")]
    report = check_paths(write_dataset(tmp_path, "coco", train, val))
    assert (report.usable, report.splits["train"].images, report.splits["val"].images) == (True, 5, 2)
    assert get_findings(report, "duplicate") == [("twin.jpg", "in train is the same as train2017/img000.jpg in train")]
    assert get_findings(report, "leak") == [("leaked.jpg", "in val looks the same as train2017/img001.jpg in train")]
    assert get_stems(tmp_path, "train", keep_leaks=True) - get_stems(tmp_path, "train") == {"train2017/img001"}


@pytest.mark.parametrize(
    ("val_slice", "expected_count", "outcome"),
    [(slice(2, 6), 2, "They were left out of train."), (slice(6), 6, "the scores do not measure generalization.")],
)
def test_val_inside_train_is_held_out_unless_it_is_all_of_train(tmp_path, val_slice, expected_count, outcome):
    val = [replace(sample, stem=f"v{sample.stem}") for sample in SAMPLES[val_slice]]
    scan = scan_paths(write_dataset(tmp_path, "coco", SAMPLES[:6], val))
    assert [len(split.ground_truth) for split in scan.splits.values()] == [expected_count, len(val)]
    assert scan.notes[0].startswith(f"{len(val)} of the 6 training images are also in val or test.")
    assert scan.notes[0].endswith(outcome)


def generate_copies(sample, prefix, count, brightness=0):
    """Return `count` files of `sample` that differ in one pixel."""
    pixels = np.array(decode_upright_rgb(sample.content)) // 2 + brightness
    copies = []
    for index in range(count):
        changed = pixels.copy()
        changed[5 + index, 5 + index] += 100
        copies.append(replace(sample, stem=f"{prefix}{index}", content=encode_image(Image.fromarray(changed), "PNG")))
    return copies


@pytest.mark.parametrize("copy_count", [1, 4, 5, 30])
def test_leak_of_any_size_is_reported_in_full(tmp_path, copy_count):
    train = SAMPLES[1:5] + generate_copies(SAMPLES[0], "t", copy_count)
    val = SAMPLES[5:7] + generate_copies(SAMPLES[0], "v", copy_count, brightness=6)
    report = check_paths(write_dataset(tmp_path, "coco", train, val))
    assert {name for name, _ in get_findings(report, "leak")} == {f"v{index}.jpg" for index in range(copy_count)}


def test_leak_of_roboflow_variants_is_reported(tmp_path):
    train_stems = ["a_jpg.rf.01", "a_jpg.rf.02", "b_png.rf.03", "c", "d"]
    val_stems = ["a_jpg.rf.04", "b_png.rf.03_jpg.rf.05", "c_jpg.rf.06", "d", "e_jpg.rf.07", "e_jpg.rf.08"]
    samples = [replace(sample, stem=stem) for sample, stem in zip(SAMPLES, train_stems + val_stems, strict=False)]
    report = check_paths(write_dataset(tmp_path, "yolo", samples[:5], samples[5:]))
    assert get_findings(report, "leak") == [
        (f"{stem}.jpg", f"in val has the same Roboflow original as images/train/{other}.jpg in train")
        for stem, other in zip(val_stems, ["a_jpg.rf.01", "b_png.rf.03", "c"], strict=False)
    ]
    assert get_findings(report, "duplicate") == []


def test_holdout_keeps_large_group_and_variants_across_directories_in_one_split(tmp_path):
    variants = [replace(sample, stem=f"batch{index}/x_jpg.rf.{index}") for index, sample in enumerate(SAMPLES[1:4])]
    write_voc(tmp_path, tmp_path, SAMPLES[4:20] + variants + generate_copies(SAMPLES[0], "copy", 12))
    counts = set()
    for seed in range(6):
        val = get_stems(tmp_path, "val", split_seed=seed, val_fraction=0.5)
        counts |= {(prefix, sum(stem.startswith(prefix) for stem in val)) for prefix in ("batch", "copy")}
    assert counts == {("batch", 0), ("batch", 3), ("copy", 0), ("copy", 12)}


def test_holdout_of_only_duplicates_raises(tmp_path):
    write_voc(tmp_path, tmp_path, generate_copies(SAMPLES[0], "copy", 20))
    with pytest.raises(DataError, match="its 20 training images are all versions of one image"):
        scan_paths(tmp_path)


def test_holdout_splits_static_scene_with_moving_objects(tmp_path):
    frames = generate_copies(SAMPLES[0], "frame", 20)
    write_voc(tmp_path, tmp_path, [replace(f, objects=[("cat", x, 0, x + 5, 5)]) for x, f in enumerate(frames)])
    report = check_paths(tmp_path)
    assert (report.splits["val"].images, report.counts.get("duplicate")) == (4, None)


def test_holdout_options_with_existing_val_are_noted(tmp_path):
    root = write_dataset(tmp_path, "voc", SAMPLES[:20], SAMPLES[20:])
    assert scan_paths(root).notes == scan_paths(root, val_fraction=0).notes == []
    assert scan_paths(root, split_by="video", val_fraction=0.1).notes == [
        "The data has its own validation split, so these had no effect: --val-fraction, --split-by."
    ]
