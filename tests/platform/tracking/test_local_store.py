"""A moved, copied or read-only $DETLAB_HOME."""

import json
import shutil
import subprocess
import sys
from urllib.request import urlopen

import pytest
import torch

import detlab
from detlab.inference.loading import load_model
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.tracking.queries import fetch_artifact, find_run
from detlab.tracking.sync_state import SyncState
from detlab_pipelines.preparation.cache import copy_into
from tests.platform.runs import DETLAB_EXECUTABLE, train_locally
from tests.platform.services import find_free_port, start_process
from tests.platform.tracking.cases import convert_to_legacy_sync_state, create_run, list_statuses, purge_run, read_tree


@pytest.fixture
def relocate(home, monkeypatch):
    def relocate_project(function, source=home.parent, name="ünï 100%"):
        target = source.with_name(name)
        function(source, target)
        monkeypatch.setenv("DETLAB_HOME", str(target / ".detlab"))
        return target / ".detlab"

    return relocate_project


@pytest.mark.parametrize("function", [shutil.move, shutil.copytree])
def test_commands_in_relocated_home_leave_former_home_untouched(home, relocate, function, tmp_path):
    convert_to_legacy_sync_state(create_run("a"))
    create_run("b", config={"lr": 1})
    create_run("purged")
    purge_run("purged")
    create_run("behind", status="interrupted").record_end("failed")
    run_id, expected_pairs = find_run("a").run_id, detlab.compare("a", "b").pairs
    new_home = relocate(function)
    former_files = read_tree(home)

    assert SyncState.from_run(get_run_directory(get_storage_root(None), "a")).run_id == run_id
    assert list_statuses() == {"a": "finished", "b": "finished", "behind": "failed"}
    assert find_run("a").facts["folder"] == str(new_home / "runs/a")
    create_run("new")
    shutil.rmtree(new_home / "runs/b")
    assert detlab.compare("a", "b", html=tmp_path / "report.html").pairs == expected_pairs
    assert len(list(new_home.glob("artifacts/*/artifacts/comparison-*.html"))) == 2
    assert (new_home / "artifacts" / find_run("new").run_id / "artifacts/summary.json").exists()
    assert (read_tree(home), home.parent.exists()) == (former_files, function is shutil.copytree)


def test_runs_after_two_moves_keeps_deletion_and_artifacts(relocate, tmp_path):
    for name in ("kept", "purged"):
        create_run(name)
    purge_run("purged")
    second_home = relocate(shutil.move)
    assert list_statuses() == {"kept": "finished"}
    relocate(shutil.move, second_home.parent, "third")
    assert list_statuses() == {"kept": "finished"}
    assert json.loads(fetch_artifact(find_run("kept"), "run.json", tmp_path).read_text())["name"] == "kept"


def test_runs_in_copied_home_syncs_run_that_the_original_added_to_shared_storage(home, relocate, tmp_path, monkeypatch):
    monkeypatch.setenv("DETLAB_STORAGE", str(tmp_path / "storage"))
    create_run("before")
    new_home = relocate(shutil.copytree)
    monkeypatch.setenv("DETLAB_HOME", str(home))
    create_run("after")
    monkeypatch.setenv("DETLAB_HOME", str(new_home))
    assert list_statuses() == {"before": "finished", "after": "finished"}


def test_trained_run_in_moved_home_finds_its_shards_and_registered_model(home, relocate, shards, tmp_path):
    cached_shards = copy_into(shards, get_storage_root(None) / "shards", lambda done, total: None)
    train_locally(cached_shards, "moved", track=True, epochs=1)
    detlab.register("moved", "cells", alias="champion")
    new_home = relocate(shutil.move)

    registered = load_model("models:/cells@champion", torch.device("cpu"))
    assert registered.record.data.train_image_count == len(registered.record.image_hashes) == 64
    assert detlab.evaluate("moved").images == 11
    assert detlab.register("moved", "cells").run_id == find_run("moved").run_id
    assert find_run("moved").facts["data"].startswith(f"{new_home}/shards/")
    detlab.compare("moved", html=tmp_path / "report.html")
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
    assert not home.parent.exists()


@pytest.mark.slow
def test_ui_in_moved_home_serves_artifacts(home, relocate):
    create_run("served")
    run_id, port = find_run("served").run_id, find_free_port()
    relocate(shutil.move)
    command = [DETLAB_EXECUTABLE, "ui", "--no-browser", "--port", port]
    with start_process(command, stderr=subprocess.PIPE, text=True) as server:
        assert f"127.0.0.1:{port}" in server.stderr.readline()
        with urlopen(f"http://127.0.0.1:{port}/get-artifact?path=run.json&run_uuid={run_id}") as response:
            assert json.load(response)["name"] == "served"
    assert not home.parent.exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_moved", [False, True])
def test_runs_and_compare_in_read_only_home_succeed(home, relocate, is_moved):
    create_run("a")
    killed = create_run("killed", status="interrupted")
    killed.open_writer().append(killed.read_history().started)
    create_run("only-in-mlflow", config={"lr": 1}).location.remove()
    directory = relocate(shutil.move) if is_moved else home
    script = "import detlab; print(len(detlab.runs()), len(detlab.compare('a', 'only-in-mlflow').pairs))"
    # A read-only mount also stops root, which file permissions do not.
    mount = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && echo mounted && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, directory, sys.executable, "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if not process.stdout:
        pytest.skip("needs Linux's user and mount namespaces")
    assert process.stdout.split() == ["mounted", "3", "1"], process.stderr
    assert "read-only, so MLflow cannot receive the latest events of killed." in process.stderr
