import os
import shutil

import pytest

from detlab.errors import UsageError
from detlab.outputs import RECORDS_DIRECTORY, reserve_output_directory, reserve_output_files

PATTERNS = ["index.json", "pictures/*.jpg"]


def write_file(path, content, command="evaluate"):
    (output,) = reserve_output_files(command, out=path)
    output.write_bytes(content)


def write_directory(path, contents):
    with reserve_output_directory("predict", path, PATTERNS).replace_files() as staging_directory:
        for name, text in contents.items():
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text)


def read_directory(path):
    files = (file for file in path.rglob("*") if file.is_file() and RECORDS_DIRECTORY not in file.parts)
    return {file.relative_to(path).as_posix(): file.read_text() for file in files}


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_output_file_replaces_its_own_output_after_a_move(tmp_path, prefix):
    write_file(f"{prefix}{tmp_path}/old/a.json", b"1")
    shutil.move(tmp_path / "old", tmp_path / "new")
    write_file(f"{prefix}{tmp_path}/new/a.json", b"2")
    assert read_directory(tmp_path) == {"new/a.json": "2"}


def test_output_file_replaces_an_empty_file(tmp_path):
    (tmp_path / "a.json").touch()
    write_file(tmp_path / "a.json", b"1")
    assert read_directory(tmp_path) == {"a.json": "1"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("user.json", "not its own output"),
        ("link.json", "not its own output"),
        ("model.onnx", "not its own output"),
        ("edited.json", "was modified"),
        ("directory", "is a directory"),
        ("pipe", "not a regular file"),
        ("user.json/a.json", "not a writable directory"),
    ],
)
def test_reserve_output_files_rejects_a_path_that_would_lose_data(tmp_path, name, cause):
    (tmp_path / "user.json").write_text("labels")
    (tmp_path / "link.json").symlink_to("user.json")
    (tmp_path / "directory").mkdir()
    os.mkfifo(tmp_path / "pipe")
    write_file(tmp_path / "model.onnx", b"graph", "export")
    write_file(tmp_path / "edited.json", b"0.5")
    (tmp_path / "edited.json").write_text("0.6")
    with pytest.raises(UsageError, match=cause):
        reserve_output_files("evaluate", out=tmp_path / name)


def test_reserve_output_files_rejects_one_path_for_two_options(tmp_path):
    with pytest.raises(UsageError, match=r"--save-thresholds .* another output"):
        reserve_output_files("evaluate", out=tmp_path / "a", save_thresholds=tmp_path / "b/../a")
    assert list(tmp_path.iterdir()) == []


def test_output_file_keeps_a_file_that_appeared_after_the_reservation(tmp_path):
    (output,) = reserve_output_files("evaluate", out=tmp_path / "a.json")
    (tmp_path / "a.json").write_text("labels")
    with pytest.raises(UsageError, match="would overwrite"):
        output.write_bytes(b"1")
    assert read_directory(tmp_path) == {"a.json": "labels"}


def test_output_directory_removes_stale_files_and_keeps_the_users(tmp_path):
    (tmp_path / "notes.txt").write_text("user")
    write_directory(tmp_path, {"index.json": "1", "pictures/1.jpg": "1", "pictures/2.jpg": "1"})
    write_directory(tmp_path, {"index.json": "2", "pictures/1.jpg": "2"})
    assert read_directory(tmp_path) == {"notes.txt": "user", "index.json": "2", "pictures/1.jpg": "2"}
    write_directory(tmp_path, {"index.json": "3"})
    assert not (tmp_path / "pictures").exists()


def test_output_directory_keeps_the_previous_output_on_failure(tmp_path):
    write_directory(tmp_path, previous := {"index.json": "1", "pictures/1.jpg": "1"})
    with pytest.raises(TypeError):
        write_directory(tmp_path, {"index.json": "2", "pictures/1.jpg": None})
    assert read_directory(tmp_path) == previous


@pytest.mark.parametrize("name", ["index.json", "pictures/holiday.jpg", "pictures"])
def test_reserve_output_directory_rejects_the_users_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user")
    with pytest.raises(UsageError, match=name):
        reserve_output_directory("predict", tmp_path, PATTERNS)
