import pytest

from detlab.errors import UsageError
from detlab.run_store.directory import RunInfo
from detlab.run_store.lease import acquire_run, check_run_name
from detlab.run_store.storage import check_writable, get_storage_root
from detlab_pipelines.storage import StoragePath


@pytest.fixture
def root(tmp_path):
    return StoragePath.from_uri(tmp_path)


def make_run_info(fingerprint="a", **config):
    config = {"epochs": 3, "accumulate": 1} | config
    return RunInfo(name="net", config=config, data="", fingerprint=fingerprint, code="")


def acquire_and_release(root, info, is_named=False, end_status=None):
    with acquire_run(root, info, is_named) as run:
        if end_status:
            run.record_end(end_status)
        return run.name


def test_acquire_run_unnamed_resumes_only_incomplete_run_with_same_config_and_data(root):
    assert acquire_and_release(root, make_run_info(), end_status="interrupted") == "net-1"
    assert acquire_and_release(root, make_run_info(epochs=4)) == "net-2"
    assert acquire_and_release(root, make_run_info(fingerprint="b")) == "net-3"
    assert acquire_and_release(root, make_run_info(accumulate=2), end_status="finished") == "net-1"
    assert acquire_and_release(root, make_run_info()) == "net-4"


def test_acquire_run_named_with_different_config_reports_differences(root):
    acquire_and_release(root, make_run_info(), is_named=True)
    with pytest.raises(UsageError, match=r"'net' exists with epochs=3 \(now 4\); a different dataset"):
        acquire_and_release(root, make_run_info("b", epochs=4), is_named=True)


def test_acquire_run_never_returns_leased_run(root):
    with acquire_run(root, make_run_info(), is_named=False):
        assert acquire_and_release(root, make_run_info()) == "net-2"
    with (
        acquire_run(root, make_run_info(), is_named=True),
        pytest.raises(UsageError, match="in use by another process"),
    ):
        acquire_and_release(root, make_run_info(), is_named=True)


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".hidden", "it's", "x" * 101])
def test_check_run_name_rejects_names_unsafe_in_paths_and_queries(name):
    with pytest.raises(UsageError, match="cannot name a run"):
        check_run_name(name)


def test_get_storage_root_prefers_option_then_environment_then_home(detlab_home, monkeypatch, tmp_path):
    assert get_storage_root(None) == StoragePath.from_uri(detlab_home)
    monkeypatch.setenv("DETLAB_STORAGE", "s3://bucket/lab")
    assert (get_storage_root(None), get_storage_root(tmp_path)) == (
        StoragePath("s3://bucket/lab"),
        StoragePath.from_uri(tmp_path),
    )


def test_check_writable_rejects_unwritable_storage(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"The storage .*file is not writable"):
        check_writable(StoragePath.from_uri(tmp_path / "file"))
