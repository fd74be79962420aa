import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import detlab
from detlab.api.train import TrainResult
from detlab.errors import UsageError
from detlab.inference.loading import load_model
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, RunInfo
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.tracking.run_resolver import AmbiguousRunError, resolve_run
from detlab.tracking.store import open_store
from detlab.tracking.writer import RunWriter
from detlab.training.preflight import check_init, resolve_train_config
from tests.platform.runs import make_train_job
from tests.platform.services import find_free_port


def create_run(name, storage=None, is_synced=True):
    """Return the directory and the MLflow id of a new run."""
    run = get_run_directory(get_storage_root(storage), name)
    run.create(RunInfo(name=name, config={}, data="/shards", fingerprint="f", code="0"))
    run.record_end("finished")
    if not is_synced:
        return run, None
    (writer := RunWriter(run)).sync_run()
    return run, writer.sync_state.run_id


@pytest.mark.parametrize("is_synced", [True, False])
def test_resolve_run_name_in_two_storages_raises_and_lists_both(tmp_path, is_synced):
    name = f"twice-{is_synced}"
    (first, _), (second, second_id) = create_run(name, is_synced=is_synced), create_run(name, tmp_path)
    with pytest.raises(AmbiguousRunError, match="2 runs have it") as error:
        resolve_run(name)
    assert all(str(text) in str(error.value) for text in (first.location, second.location, second_id))


def test_resolve_run_ambiguous_name_is_settled_by_storage_id_path_or_result(tmp_path, detlab_home):
    (first, first_id), (second, second_id) = create_run("settled"), create_run("settled", tmp_path)
    for run, run_id, storage in [(first, first_id, detlab_home), (second, second_id, tmp_path)]:
        results = [
            SimpleNamespace(name="settled", run_id=run_id),
            SimpleNamespace(name="settled", folder=str(run.location)),
        ]
        references = [run_id, str(run.location), str(run / BEST_CHECKPOINT_FILE), *results]
        assert [resolve_run(reference).run_id for reference in references] == [run_id] * 5
        assert resolve_run("settled", storage).run_id == run_id
    assert (resolve_run(first_id).directory, resolve_run(second_id).directory) == (first, None)
    assert resolve_run(str(first / LAST_CHECKPOINT_FILE)).directory is None


def test_resolve_run_name_of_two_runs_only_in_mlflow_raises(tmp_path):
    for storage in ("a", "b"):
        create_run("elsewhere", tmp_path / storage)
    for use_storage in (True, False):
        with pytest.raises(AmbiguousRunError):
            resolve_run("elsewhere", use_storage=use_storage)


def test_resolve_run_ignores_replaced_and_deleted_runs(tmp_path):
    replaced, _ = create_run("reused")
    replaced.location.remove()
    _, expected_id = create_run("reused")
    open_store().client.delete_run(create_run("reused", tmp_path)[1])
    assert resolve_run("reused").run_id == expected_id


def test_resolve_run_name_that_is_also_a_file_raises(tmp_path, monkeypatch):
    create_run("shadowed", is_synced=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shadowed").touch()
    with pytest.raises(AmbiguousRunError, match="both a run and a file"):
        resolve_run("shadowed")
    assert resolve_run("./shadowed").file.path == str(tmp_path / "shadowed")


@pytest.mark.parametrize(
    "start_command",
    [
        lambda **options: detlab.train("fcos", init="base", **options),
        lambda **options: detlab.tune("fcos", trials=1, init="base", **options),
        lambda **options: detlab.tune("fcos", space={"init": {"grid": ["base"]}}, **options),
        lambda **options: detlab.study("fcos", "retinanet", init="base", **options),
    ],
)
def test_init_name_that_is_also_a_file_raises(tmp_path, monkeypatch, start_command):
    create_run("base", storage := tmp_path / "storage", is_synced=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").touch()
    with pytest.raises(UsageError, match="'base' is both a run and a file"):
        start_command(data="unread", storage=storage)


def test_resolve_train_config_makes_only_an_init_file_absolute(tmp_path, monkeypatch):
    for name in ("base", "run.safetensors"):
        create_run(name, tmp_path, is_synced=False)
    monkeypatch.chdir(tmp_path)
    for name in ("base", "weights"):
        (tmp_path / name).touch()
    expected = {"./base": f"{tmp_path}/base", "weights": f"{tmp_path}/weights", "run.safetensors": "run.safetensors"}
    for init, resolved in expected.items():
        assert resolve_train_config("fcos", "default", None, {"init": init}, storage=tmp_path).init == resolved


def test_resolve_run_with_mlflow_down_uses_storage(monkeypatch):
    run, _ = create_run("server-down", is_synced=False)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_port()}")
    assert resolve_run("server-down").directory == run
    with pytest.raises(UsageError, match="MLflow"):
        resolve_run("not-stored")


def test_resolve_run_unique_stored_name_imports_neither_mlflow_nor_torch():
    _, run_id = create_run("unique")
    script = (
        "import sys; sys.modules.update(mlflow=None, torch=None); "
        "from detlab.tracking.run_resolver import resolve_run; print(resolve_run('unique').run_id)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == run_id


def test_load_model_and_init_with_ambiguous_name_raise(trained, shards, tmp_path):
    for storage in (None, tmp_path):
        run, _ = create_run("two-models", storage)
        shutil.copy((trained / BEST_CHECKPOINT_FILE).path, run.location.path)
    with pytest.raises(AmbiguousRunError):
        load_model("two-models", torch.device("cpu"))
    spec = make_train_job(shards, "from-two-models", init="two-models").spec
    with pytest.raises(AmbiguousRunError):
        check_init(spec, shards, None)
    check_init(spec, shards, tmp_path)
    result = TrainResult.from_run(trained, None)
    assert load_model(result, torch.device("cpu"), storage=tmp_path).name == "trained"
