"""A data.yaml or obj.data decides the splits, the classes and the meaning of label rows."""

import shutil

import pytest

from detlab_pipelines.errors import DataError
from detlab_pipelines.formats.listing import list_directory
from detlab_pipelines.preparation.cache import open_or_prepare
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath
from tests.pipelines.datasets import (
    CLASSES,
    check_paths,
    generate_samples,
    get_findings,
    scan_paths,
    write_coco,
    write_dataset,
    write_file,
    write_images,
    write_yolo,
)
from tests.pipelines.formats.writers import assert_splits

TRAIN, VAL, OTHER = generate_samples(5), generate_samples(3, 1, "v"), generate_samples(3, 2, "x")
NAMES = f"names: [{', '.join(CLASSES)}]\n"
ENTRIES = "train: images/train\nval: images/val\n"


def write_split(root, name, samples):
    write_yolo(root / "labels" / name, root / "images" / name, samples)


def write_list(file, prefix, samples):
    write_file(file, "".join(f"{prefix}{sample.stem}.jpg\n" for sample in samples))


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "pets", "yolo", TRAIN, VAL)


@pytest.mark.parametrize("source", ["", "data.yaml", ".."])
def test_declaration_unlisted_directories_are_reported_and_unused(root, source):
    write_split(root, "train_old", OTHER)
    write_yolo(root / "runs/detect/val/labels", root / "runs/detect/val", VAL)
    write_coco(root / "converted/train.json", None, TRAIN)
    scan = scan_paths(root / source)
    assert_splits(scan, train=TRAIN, val=VAL)
    assert scan.notes == []
    unused = [finding.file for finding in check_paths(root / source).findings if finding.kind == "unused"]
    directories = ["labels/train_old", "images/train_old", "runs/detect/val/labels", "runs/detect/val", "converted"]
    assert sorted(unused) == sorted(str(root / directory) for directory in directories)


def test_declaration_overrides_directory_names(root):
    write_file(root / "data.yaml", f"train: images/val\nvalidation: images/train\ntest:\n{NAMES}")
    assert_splits(scan_paths(root), train=VAL, val=TRAIN)


def test_declaration_one_directory_for_two_splits_is_a_leak(root):
    write_file(root / "data.yaml", f"train: images/train\nval: images/train\n{NAMES}")
    assert_splits(scan_paths(root), train=TRAIN, val=TRAIN)
    assert "leak" in check_paths(root).counts


def test_declaration_lists_and_directories_are_combined_once(root):
    write_split(root, "more/day", OTHER)
    write_list(root / "part.txt", "./images/train/", TRAIN[:2] * 2)
    write_file(root / "data.yaml", f"train: [part.txt, images/more, images/more/day]\nval: images/val\n{NAMES}")
    assert_splits(scan_paths(root), train=TRAIN[:2] + OTHER, val=VAL)


def test_declaration_directory_without_labels_is_background(root):
    backgrounds = generate_samples(2, 5, "empty", box_count_range=(0, 1))
    write_images(root / "images/empty", backgrounds)
    write_file(root / "data.yaml", f"train: [images/train, images/empty]\nval: images/val\n{NAMES}")
    assert_splits(scan_paths(root), train=TRAIN + backgrounds, val=VAL)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("config/data.yaml", "path: ../pets\n" + ENTRIES),
        ("config/data.yaml", "path: {root}\n" + ENTRIES),
        ("config/deep/pets.yml", "path: pets\n" + ENTRIES),
        ("config/data.yaml", "train: {root}/images/train\nval: ../pets/images/val\n"),
        ("config/data.yaml", "train: pets/images/train\nval: pets/images/val\n"),
        ("pets/config/data.yaml", "path: /content/pets\n" + ENTRIES),
        ("pets/data.yaml", "path: ../datasets/renamed\n" + ENTRIES),
        ("pets/data.yaml", "train: C:\\Users\\me\\set\\images\\train\nval: /content/set/images/val/\n"),
        ("pets/data.yaml", "train: project-1/images/train\nval: ../images/val\n"),
    ],
)
def test_declaration_anywhere_finds_its_dataset(tmp_path, root, file, text):
    (root / "data.yaml").unlink()
    declaration = write_file(tmp_path / file, text.format(root=root) + NAMES)
    for source in (declaration, declaration.parent, tmp_path):
        scan = scan_paths(source)
        assert_splits(scan, train=TRAIN, val=VAL)
        assert scan.notes == []


def test_declaration_path_to_another_copy_is_followed_and_reported(tmp_path, root):
    copy = write_dataset(tmp_path / "copy", "yolo", OTHER, TRAIN)
    write_file(copy / "data.yaml", f"path: {root}\n{ENTRIES}{NAMES}")
    assert_splits(scan_paths(copy), train=TRAIN, val=VAL)
    ((_, message),) = get_findings(check_paths(copy), "declaration")
    assert f"the labeled images in {copy}/images/train, {copy}/images/val are not used" in message
    assert all(path.startswith(str(copy)) for path in list_directory(copy).images.values())


def test_declaration_stale_path_prefers_its_own_directory_to_a_sibling(tmp_path, root):
    copy = write_dataset(tmp_path / "copy", "yolo", OTHER, TRAIN)
    write_file(copy / "data.yaml", f"path: /content/pets\n{ENTRIES}{NAMES}")
    assert_splits(scan_paths(copy), train=OTHER, val=TRAIN)


def test_declaration_linked_directories_are_followed(tmp_path, root):
    write_file(tmp_path / "view/data.yaml", ENTRIES + NAMES)
    for name in ("images", "labels"):
        (tmp_path / "view" / name).symlink_to(root / name)
    scan = scan_paths(tmp_path / "view")
    assert_splits(scan, train=TRAIN, val=VAL)
    assert scan.notes == []


def test_cache_edited_label_outside_source_is_read_again(tmp_path, root):
    source = Source.from_data(write_file(tmp_path / "config/data.yaml", f"path: ../pets\n{ENTRIES}{NAMES}"))
    cache_directory = StoragePath.from_uri(tmp_path / "cache")
    box_count = open_or_prepare(source, cache_directory).manifest.splits["val"].boxes
    write_file(root / "labels/val/v000.txt", "")
    assert open_or_prepare(source, cache_directory).manifest.splits["val"].boxes == box_count - len(VAL[0].objects)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (f"train: images/train\nval: images/gone\n{NAMES}", "`val: images/gone` does not exist"),
        (f"train: [images/train, gone/val]\nval: images/val\n{NAMES}", "`train: gone/val` does not exist"),
        (f"train: /a/one\nval: /a/two\n{NAMES}", "leads to no labeled image: `train: /a/one` does not exist"),
        (f"{ENTRIES}nc: 2\n{NAMES}", "has `nc: 2` but 3 `names`"),
        (f"{ENTRIES}{NAMES}kpt_shape: 17", "must define `kpt_shape` as"),
        ("", "is empty"),
        (f"{ENTRIES}names: [cat", "is not valid YAML"),
        (f"{ENTRIES}names: &a [*a]", "is not valid YAML"),
    ],
)
def test_declaration_that_cannot_be_followed_raises(root, text, error):
    write_file(root / "data.yaml", text)
    for source in (root, root / "data.yaml"):
        with pytest.raises(DataError, match=f"data.yaml: {error}"):
            scan_paths(source)


def test_declaration_val_without_labels_raises(root):
    shutil.rmtree(root / "labels/val")
    with pytest.raises(DataError, match="3 of the 3 images in val have no label file"):
        scan_paths(root)


def test_declaration_missing_test_and_renamed_val_are_reported(root):
    write_file(root / "data.yaml", f"train: images/train\nval: images/valid\ntest: images/test\n{NAMES}")
    assert_splits(scan_paths(root), train=TRAIN, val=VAL)
    assert [message for _, message in get_findings(check_paths(root), "declaration")] == [
        f"`val: images/valid` is read as {root}/images/val",
        "`test: images/test` does not exist",
    ]


def test_declaration_label_without_image_is_reported(root):
    (root / "images/val/v000.jpg").unlink()
    assert_splits(scan_paths(root), train=TRAIN, val=VAL[1:])
    assert get_findings(check_paths(root), "missing_image") == [("v000.txt", "the image v000 was not found")]


def test_declaration_list_of_deleted_directory_ignores_same_names_in_train(root):
    write_list(root / "val.txt", "/content/set/images/val/", TRAIN)
    write_file(root / "data.yaml", f"train: images/train\nval: val.txt\n{NAMES}")
    with pytest.raises(DataError, match="5 of the 5 images in val cannot be used"):
        scan_paths(root)


def test_declaration_use_selects_keys_and_other_directories(root):
    write_split(root, "extra", OTHER)
    write_file(root / "data.yaml", f"train: gone\nval: images/val\ntest: images/train\n{NAMES}")
    assert_splits(scan_paths(root, use=["train=extra", "train=images/val", "val=test"]), train=OTHER + VAL, val=TRAIN)


def test_declaration_two_that_differ_raise_and_two_that_agree_are_one(root):
    write_file(root / "copy.yaml", ENTRIES + NAMES)
    assert_splits(scan_paths(root), train=TRAIN, val=VAL)
    write_file(root / "fold2.yaml", f"train: images/val\nval: images/train\n{NAMES}")
    with pytest.raises(DataError, match=r"has copy.yaml and fold2.yaml, which declare different splits"):
        scan_paths(root)
    assert_splits(scan_paths(root / "fold2.yaml"), train=VAL, val=TRAIN)


def test_declaration_sibling_datasets_are_combined(tmp_path, root):
    write_dataset(tmp_path / "more", "yolo", OTHER[:2], OTHER[2:])
    assert_splits(scan_paths(tmp_path), train=TRAIN + OTHER[:2], val=VAL + OTHER[2:])


@pytest.mark.parametrize("has_declaration", [True, False])
def test_declaration_files_of_a_neighboring_clone_are_ignored(tmp_path, root, has_declaration):
    if not has_declaration:
        (root / "data.yaml").unlink()
        write_file(root / "classes.txt", "\n".join(CLASSES))
    write_dataset(tmp_path / "downloads/coco8", "yolo", OTHER, OTHER)
    write_images(root / "yolov5/data/images", OTHER)
    write_file(root / "yolov5/data/coco8.yaml", f"path: {tmp_path}/downloads/coco8\n{ENTRIES}names: [person]")
    write_file(root / "yolov5/data/Objects365.yaml", f"path: ../datasets/Objects365\n{ENTRIES}names: [shoe]")
    write_file(root / "yolov5/data/broken.yaml", "names: [")
    write_file(root / "yolov5/data.yaml", "train: a\nval: b\nnames: [car]")
    write_file(root / "darknet/data/coco.names", "person\n")
    write_file(root / "darknet/cfg/coco.data", "train = /home/me/trainvalno5k.txt\nnames = data/coco.names\n")
    scan = scan_paths(root)
    assert_splits(scan, train=TRAIN, val=VAL)
    assert scan.notes == []


def test_declaration_in_parent_directory_names_the_classes(tmp_path):
    for name, samples in (("train", TRAIN), ("valid", VAL)):
        write_yolo(tmp_path / name / "labels", tmp_path / name / "images", samples)
    write_file(tmp_path / "data.yaml", f"train: ../train/images\nval: ../valid/images\n{NAMES}")
    assert_splits(scan_paths(tmp_path / "valid"), val=VAL)


@pytest.mark.parametrize("use", [[], ["train=xtrain.txt", "val=xval.txt"]])
@pytest.mark.parametrize(("label_directory", "image_directory"), [("obj", "obj"), ("labels", "JPEGImages")])
def test_darknet_lists_without_split_names_are_read(tmp_path, use, label_directory, image_directory):
    write_yolo(tmp_path / label_directory, tmp_path / image_directory, TRAIN + VAL + OTHER)
    write_list(tmp_path / "xtrain.txt", f"{image_directory}/", TRAIN)
    write_list(tmp_path / "xval.txt", f"build/darknet/x64/data/{image_directory}/", VAL)
    write_file(tmp_path / "obj.names", "\n".join(CLASSES))
    text = "classes= 3\ntrain  = xtrain.txt\n#valid = a.txt\nvalid = xval.txt\nnames = obj.names\neval=coco\n"
    declaration = write_file(tmp_path / "obj.data", text)
    for source in (tmp_path, declaration):
        assert_splits(scan_paths(source, use=use), train=TRAIN, val=VAL)
    declaration.unlink()
    assert_splits(scan_paths(tmp_path, use=["train=xtrain.txt", "val=xval.txt"]), train=TRAIN, val=VAL)
