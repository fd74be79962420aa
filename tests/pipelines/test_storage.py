import pickle
import subprocess
import sys

import pytest

from detlab_pipelines.errors import DataError
from detlab_pipelines.storage import StoragePath

ENDPOINT = "endpoint_override=127.0.0.1:9&scheme=http&region=us-east-1"


def test_storage_path_hides_credentials_and_uses_them_after_pickling():
    file = StoragePath.from_uri(f"s3://KEY:se/cret@kept/a/?{ENDPOINT}") / "b"
    assert (str(file), file.path) == (f"s3://kept/a/b?{ENDPOINT}", "kept/a/b")
    assert "cret" not in repr(file)
    assert b"se/cret" in pickle.dumps(StoragePath.from_uri(str(file)).filesystem)
    script = "import pickle, sys; print(b'se/cret' in pickle.dumps(pickle.load(sys.stdin.buffer).filesystem))"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(file)).strip() == b"True"


def test_storage_path_invalid_uri_raises_without_password():
    with pytest.raises(DataError, match="nosuch://bucket/a: cannot be opened") as error_info:
        StoragePath.from_uri("nosuch://me:hunter2@bucket/a").exists()
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    ("uri", "expected"),
    [("/a/b/c", "/a/b"), ("/a/b?c/d", "/a/b?c"), (f"s3://kept/a/b/?{ENDPOINT}", f"s3://kept/a?{ENDPOINT}")],
)
def test_storage_path_parent_keeps_connection_options(uri, expected):
    path = StoragePath.from_uri(uri)
    assert (str(path.parent), (path / "child").parent) == (expected, path)


def test_copy_to_new_directory_preserves_content(tmp_path):
    (tmp_path / "a").write_bytes(content := bytes(range(256)) * 40_000)
    StoragePath.from_uri(tmp_path / "a").copy_to(copy := StoragePath.from_uri(tmp_path / "deep") / "b")
    assert (copy.read_bytes(), copy.get_size()) == (content, len(content))
