import json
from dataclasses import replace

import numpy as np
import pytest

from detlab.metrics.coco_results import encode_results
from detlab.metrics.predictions import Predictions
from detlab.metrics.results_join import read_results
from detlab.metrics.scores import compute_scores
from detlab_pipelines.errors import DataError
from detlab_pipelines.ground_truth import Category
from tests.platform.metrics.cases import CATEGORIES, make_ground_truth, make_random_case

YOLO_CATEGORIES = [Category(name=category.name, id=id) for id, category in enumerate(CATEGORIES)]


def make_split(image_count):
    """Return one object per image, in the first three classes. The file stems are the image ids, rotated by one."""
    corners = np.random.default_rng(0).integers(150, 550, (image_count, 2))
    ids = np.arange(1, image_count + 1)
    ground_truth = make_ground_truth(
        np.hstack([corners, corners + 60]), image=ids - 1, labels=(ids - 1) % 3, image_ids=ids.tolist()
    )
    return replace(ground_truth, files=[f"val/{id}.jpg" for id in np.roll(ids, 1)])


def make_entries(ground_truth, categories=CATEGORIES):
    return [
        {"image_id": id, "category_id": categories[label].id, "bbox": [x, y, 60, 60], "score": 0.9}
        for id, label, (x, y, _, _) in zip(
            ground_truth.image_ids, ground_truth.labels, ground_truth.boxes.tolist(), strict=True
        )
    ]


def score_entries(directory, entries, ground_truth, categories=CATEGORIES):
    (path := directory / "predictions.json").write_text(json.dumps(entries))
    ground_truth, predictions, notes = read_results(path, ground_truth, categories)
    return compute_scores(ground_truth, predictions, categories, "coco").metrics["ap"], notes


def write_index(directory, files, size=640, **fields):
    images = [{"id": id, "file_name": file, "height": size, "width": size} for id, file in enumerate(files, 1)]
    (directory / "images.json").write_text(json.dumps({"images": images, "categories": [], "unreadable": []} | fields))


def test_read_results_with_names_ignores_contradicting_ids(tmp_path):
    split = make_split(6)
    entries = [
        entry | {"image_id": 1, "category_id": 3, "file_name": f"/copy/{file}", "category_name": name.upper()}
        for entry, file, name in zip(make_entries(split), split.files, ["ant", "bee", "cat"] * 2, strict=True)
    ]
    entries += [entries[0] | {"file_name": "/copy/train/1.jpg"}, entries[0] | {"category_name": "cow"}]
    assert score_entries(tmp_path, entries, split) == (
        pytest.approx(1),
        [
            "Images of the results that the split lacks are excluded: /copy/train/1.jpg.",
            "Classes of the results that the data lacks are excluded: cow.",
            "The results have no detections of dog.",
        ],
    )


def test_read_results_takes_file_names_from_the_image_index(tmp_path):
    split = make_split(6)
    write_index(tmp_path, split.files[::-1])
    entries = [entry | {"image_id": 7 - entry["image_id"]} for entry in make_entries(split)]
    assert score_entries(tmp_path, entries, split) == (pytest.approx(1), [])


def test_read_results_leaves_out_images_that_predict_could_not_read(tmp_path):
    split = make_split(6)
    write_index(tmp_path, split.files[:5], unreadable_files=["/data/val/5.jpg"])
    assert score_entries(tmp_path, make_entries(split)[:5], split) == (
        pytest.approx(1),
        ["Unreadable images are left out: val/5.jpg."],
    )


@pytest.mark.parametrize(
    ("files", "size", "cause"),
    [
        (["1.jpg", "2.jpg"], 640, r"1 of the split's 3 images were not predicted: val/3\.jpg"),
        (["/d/train/1.jpg", "/d/train/2.jpg", "/d/train/3.jpg"], 640, "none of its images"),
        (["1.jpg", "2.jpg", "3.jpg"], 320, "3 images differ in size"),
    ],
)
def test_read_results_of_other_images_is_rejected(tmp_path, files, size, cause):
    write_index(tmp_path, files, size)
    with pytest.raises(DataError, match=cause):
        score_entries(tmp_path, make_entries(make_split(3))[:2], make_split(3))


def test_read_results_of_an_overlapping_split_is_rejected(tmp_path):
    entries = [entry | {"file_name": f"{entry['image_id'] + 4}.jpg"} for entry in make_entries(make_split(6))]
    with pytest.raises(DataError, match="is for another split: 4 of its images"):
        score_entries(tmp_path, entries, make_split(6))


def test_read_results_applies_the_datas_class_mapping_to_class_names(tmp_path):
    split = make_split(3)
    names = ["Ant", "wasp", "kitten"]
    entries = [entry | {"category_name": name} for entry, name in zip(make_entries(split), names, strict=True)]
    (path := tmp_path / "results.json").write_text(json.dumps(entries))
    joined = read_results(path, split, CATEGORIES, {"wasp": None, "Kitten": "cat"})
    assert joined.predictions.labels.tolist() == [0, 2]


def test_read_results_accepts_stems_and_class_names_as_ids(tmp_path):
    split = replace(make_split(3), files=["x.jpg", "y.jpg", "z.jpg"])
    entries = [
        entry | {"image_id": stem, "category_id": name}
        for entry, stem, name in zip(make_entries(split), "xyz", ["Ant", "Bee", "Cat"], strict=True)
    ]
    assert score_entries(tmp_path, entries, split) == (pytest.approx(1), [])


@pytest.mark.parametrize("image_count", [2, 60])
@pytest.mark.parametrize(
    ("field", "convert", "cause"),
    [
        ("bbox", lambda box: [box[0], box[1], box[0] + 60, box[1] + 60], "its boxes are corners"),
        ("bbox", lambda box: [box[0] + 30, box[1] + 30, 60, 60], "its boxes are centers"),
        ("bbox", lambda box: [value / 640 for value in box], "its boxes are normalized"),
        ("bbox", lambda box: [value * 4 for value in box], "are outside their images"),
        ("category_id", lambda id: id + 1, r"contradict the data.*offset by 1 .*Subtract 1"),
        ("category_id", lambda id: id + 3 if id == 1 else id + 1, r"not in the split.*offset by 1 "),
        ("category_id", lambda id: [1, 0, 3][id], r"contradict the data.*\(bee\) is on ant.*Use the ids"),
    ],
)
def test_read_results_that_contradict_the_data_are_rejected(tmp_path, image_count, field, convert, cause):
    split = make_split(image_count)
    entries = [entry | {field: convert(entry[field])} for entry in make_entries(split, YOLO_CATEGORIES)]
    with pytest.raises(DataError, match=rf"predictions\.json: .*{cause}"):
        score_entries(tmp_path, entries, split, YOLO_CATEGORIES)


def test_read_results_with_class_indices_for_sparse_ids_names_the_cause(tmp_path):
    with pytest.raises(DataError, match="0-based class indices"):
        score_entries(tmp_path, make_entries(make_split(3), YOLO_CATEGORIES), make_split(3))


def test_read_results_with_stems_that_are_other_images_ids_is_rejected(tmp_path):
    split = make_split(30)
    entries = [entry | {"image_id": (entry["image_id"] - 2) % 30 + 1} for entry in make_entries(split)]
    with pytest.raises(DataError, match="image ids are file stems"):
        score_entries(tmp_path, entries, split)


@pytest.mark.parametrize("seed", range(20))
def test_read_results_of_an_inaccurate_detector_is_accepted(tmp_path, seed):
    rng = np.random.default_rng(seed)
    split, predictions = make_random_case(seed)
    noise = np.tile(rng.normal(0, 2 * seed, (len(predictions), 2)), 2)
    predictions = Predictions(
        predictions.image_index, predictions.boxes + noise, predictions.scores, rng.integers(0, 4, len(predictions))
    )
    entries = json.loads(encode_results(predictions, split.image_ids, CATEGORIES))
    for entry in entries:
        del entry["category_name"]
    expected = compute_scores(split, predictions, CATEGORIES, "coco").metrics["ap"]
    assert score_entries(tmp_path, entries, split) == (pytest.approx(expected), [])
