import io
import json

import numpy as np
import pytest
from PIL import Image

import detlab
from tests.platform.inference.cases import assert_same_detections, create_validated_run, make_detection_rows


@pytest.fixture
def run(trained):
    return create_validated_run(trained.name)


def get_rows(detections):
    return make_detection_rows(detections.category_ids, detections.scores, detections.boxes)


def encode_rotated_png(file):
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[274] = 6  # orientation tag
    Image.open(file).transpose(Image.Transpose.ROTATE_90).save(buffer, "PNG", exif=exif)
    return buffer.getvalue()


INPUT_CONVERTERS = {
    "path": str,
    "bytes": lambda file: file.read_bytes(),
    "pil": Image.open,
    "rgba": lambda file: Image.open(file).convert("RGBA"),
    "array": lambda file: np.asarray(Image.open(file)),
    "floats": lambda file: np.asarray(Image.open(file)) / 255,
    "rotated bytes": encode_rotated_png,
    "rotated pil": lambda file: Image.open(io.BytesIO(encode_rotated_png(file))),
}


@pytest.mark.parametrize("input_type", INPUT_CONVERTERS)
def test_predictor_each_input_type_matches_validation(run, input_type):
    predictor = detlab.load(run.name)
    for detections, expected in zip(
        predictor(map(INPUT_CONVERTERS[input_type], run.files)), run.detections, strict=True
    ):
        assert_same_detections(get_rows(detections), expected)
    assert_same_detections(get_rows(predictor(INPUT_CONVERTERS[input_type](run.files[1]))), run.detections[1])


def test_predictor_batch_array_applies_per_class_thresholds(run):
    predictor = detlab.load(run.name, threshold={"disc": 0.1, "diamond": 1})
    threshold_by_id = {1: 0.1, 2: 1, 3: 0.5}
    _, detections = predictor(np.stack([np.asarray(Image.open(run.files[0]))] * 2))

    assert_same_detections(
        get_rows(detections), [row for row in run.detections[0] if row[1] >= threshold_by_id[row[0]]]
    )
    assert "disc" in detections.names
    assert detections.scores.tolist() == sorted(detections.scores, reverse=True)
    assert predictor([]) == []


def test_predictor_names_and_ids_compare_elementwise_and_remain_lists(run):
    predictor = detlab.load(run.name, threshold={"DISC": 0, "Diamond": 0, "triangle": 0})
    detections = predictor(run.files[0])
    is_disc = detections.labels == predictor.classes.index("disc")

    assert 0 < is_disc.sum() < len(detections)
    for mask in (detections.names == "disc", detections.names == "Disc", ~(detections.category_ids != 1)):
        assert mask.tolist() == is_disc.tolist()
    assert detections.names[is_disc] == ["disc"] * is_disc.sum()
    assert json.loads(json.dumps(detections.names)) == [predictor.classes[label] for label in detections.labels]


def test_predictor_batch_size_does_not_change_detections(run):
    for batch_size in (1, 3):
        predictor = detlab.load(run.name, batch_size=batch_size)
        assert predictor.engine.batcher.batch_size == batch_size
        for detections, expected in zip(predictor(run.files * 4), run.detections * 4, strict=True):
            assert_same_detections(get_rows(detections), expected)
    with pytest.raises(ValueError, match="batch_size must be an integer of at least 1"):
        detlab.load(run.name, batch_size=0)


def test_predictor_warns_of_unused_frames_and_of_reaching_the_limit(run, trained, shapes, tmp_path):
    Image.open(run.files[0]).save(tmp_path / "a.gif", save_all=True, append_images=[Image.new("RGB", (200, 130))])
    with pytest.warns(UserWarning, match=r"a\.gif has 2 frames, of which only the first"):
        detlab.load(run.name)(tmp_path / "a.gif")
    with pytest.warns(UserWarning, match="Increase detector.max_detections"):
        detlab.load(trained.name, settings={"detector.max_detections": 1})((shapes / "val").iterdir())


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("missing.jpg", "missing.jpg cannot be read"),
        (b"text", "Image 1 is not an image"),
        (np.zeros((3, 40, 50), np.uint8), "channels last"),
        (np.full((40, 50, 3), 200.0), "floats from 0 to 1"),
        (None, "Image 1 has type NoneType"),
    ],
)
def test_predictor_invalid_image_is_identified_in_error(run, image, message):
    with pytest.raises(ValueError, match=message):
        detlab.load(run.name)([run.files[0], image])
