import pytest

from detlab_pipelines.errors import DataError
from detlab_pipelines.name_matching import describe_unmatched_classes, match_class_names, match_images


@pytest.mark.parametrize(
    ("names", "known_names", "expected"),
    [
        (["Dog", "cat", "cow"], ["CAT", "dog"], [1, 0, -1]),
        ([" traffic  light", "cafe\u0301"], ["Caf\u00e9", "traffic light"], [1, 0]),
        (["a", "B"], ["A", "B"], [-1, 1]),
        (["Apple", "apple"], ["apple"], [-1, 0]),
        (["APPLE"], ["Apple", "apple"], [-1]),
    ],
)
def test_match_class_names_ignores_case_unless_it_is_significant(names, known_names, expected):
    assert match_class_names(names, known_names) == expected


def test_describe_unmatched_classes_names_both_sides():
    assert describe_unmatched_classes(["Dog", "cow"], ["cat", "dog"], "the model") == [
        "Classes of the model that the data lacks are excluded: cow.",
        "Classes of the data that the model lacks have no detections: cat.",
    ]


@pytest.mark.parametrize(
    ("files", "known_files", "expected"),
    [
        (["/copy/2.jpg", "/copy/1.jpg", "/copy/3.jpg"], ["val/1.jpg", "val/2.jpg"], [1, 0, -1]),
        (["/d/train/1.jpg", "/d/val/1.jpg"], ["val/1.jpg"], [-1, 0]),
        (["C:\\d\\b\\1.jpg", "./a/1.jpg"], ["a/1.jpg", "b/1.jpg"], [1, 0]),
        (["1.png", "cafe\u0301.jpg"], ["1.jpg", "caf\u00e9.jpg"], [-1, 1]),
    ],
)
def test_match_images_pairs_the_longest_common_suffixes(files, known_files, expected):
    assert match_images(files, known_files) == expected


def test_match_images_with_equal_candidates_needs_ids():
    assert match_images(["1.jpg"], ["a/1.jpg", "b/1.jpg"], [8], [7, 8]) == [1]
    with pytest.raises(DataError, match=r"1\.jpg cannot be matched unambiguously to a/1\.jpg, b/1\.jpg"):
        match_images(["1.jpg"], ["a/1.jpg", "b/1.jpg"], [1], [7, 8])
