from dataclasses import replace

import pytest

from detlab_pipelines.errors import DataError
from tests.pipelines.datasets import (
    check_paths,
    generate_samples,
    get_expected_objects,
    get_findings,
    get_scanned_objects,
    scan_paths,
    write_coco,
    write_dataset,
    write_voc,
)

TRAIN, VAL = generate_samples(6), generate_samples(3, 1, "v")


def test_classes_with_per_split_ids_match_by_name_and_keep_ids(tmp_path):
    ids = {"train": {"cat": 0, "crème brûlée": 1, "dog": 2}, "val": {"dog": "a", "cat": 2, "crème brûlée": 1}}
    write_coco(tmp_path / "train.json", tmp_path, TRAIN, ids["train"])
    write_coco(tmp_path / "val.json", tmp_path, VAL, ids["val"])
    scan = scan_paths(tmp_path)
    assert (get_scanned_objects(scan, "train"), get_scanned_objects(scan, "val")) == (
        get_expected_objects(TRAIN),
        get_expected_objects(VAL),
    )
    assert {category.name: category.id for category in scan.categories} == ids["val"]
    assert {category.name: category.with_split_id("train").id for category in scan.categories} == ids["train"]


def test_classes_from_different_sources_get_unique_ids(tmp_path):
    write_coco(tmp_path / "a/train.json", tmp_path / "a", generate_samples(2, classes=["cat"]), {"cat": 1})
    write_coco(tmp_path / "b/train.json", tmp_path / "b", generate_samples(2, 1, classes=["dog"]), {"dog": 1})
    assert [(category.name, category.id) for category in scan_paths(tmp_path / "a", tmp_path / "b").categories] == [
        ("cat", 1),
        ("dog", 2),
    ]


def test_classes_differing_in_case_merge_except_single_letters(tmp_path):
    write_voc(
        tmp_path, tmp_path, generate_samples(6, box_count_range=(1, 2), classes=["dog", "dog", "Dog", "a", "A", "cat"])
    )
    report = check_paths(tmp_path)
    assert report.classes == ["A", "a", "cat", "dog"]
    assert get_findings(report, "class_spelling") == [("img002.xml", "'Dog' is read as 'dog'")]


def test_classes_declared_in_both_cases_stay_distinct(tmp_path):
    write_coco(
        tmp_path / "val.json", tmp_path, generate_samples(2, classes=["Apple", "apple"]), {"Apple": 1, "apple": 2}
    )
    assert check_paths(tmp_path).classes == ["Apple", "apple"]


@pytest.mark.parametrize(
    ("options", "renamed"),
    [
        ({"keep": ["Cat, dog"]}, {"cat": "cat", "dog": "dog"}),
        ({"drop": ["cat", "dog"]}, {"crème brûlée": "crème brûlée"}),
        ({"merge": ["cat,dog=pet"], "keep": ["pet"]}, {"cat": "pet", "dog": "pet"}),
        ({"merge": ["cat=dog", "crème brûlée=food"]}, {"cat": "dog", "dog": "dog", "crème brûlée": "food"}),
    ],
)
def test_class_options_keep_drop_and_merge(tmp_path, options, renamed):
    scan = scan_paths(write_dataset(tmp_path, "coco", TRAIN, VAL), **options)
    expected = [
        replace(sample, objects=[(renamed[name], *box) for name, *box in sample.objects if name in renamed])
        for sample in TRAIN
    ]
    assert [category.name for category in scan.categories] == sorted(set(renamed.values()))
    assert get_scanned_objects(scan, "train") == get_expected_objects(expected)
    assert all(category.id == 21 for category in scan.categories if category.name == "dog")
    assert scan.notes == []


def test_class_options_unknown_class_raises(tmp_path):
    with pytest.raises(DataError, match=r"--drop: unknown class 'dgo'. Available classes: cat, crème brûlée, dog"):
        scan_paths(write_dataset(tmp_path, "voc", TRAIN, VAL), drop=["dgo"])


def test_classes_absent_from_split_are_reported(tmp_path):
    report = check_paths(
        write_dataset(
            tmp_path, "voc", generate_samples(3, classes=["cat"]), generate_samples(2, 1, "v", classes=["dog"])
        )
    )
    assert get_findings(report, "untrained_class")[0][1] == "'dog' is scored but has no box in train"
    assert get_findings(report, "absent_class")[0][1] == "val has no boxes of: cat"
