"""Comparing from run directories and from MLflow gives the same result."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import detlab
from detlab.comparison.sources import DirectorySource, MlflowSource
from detlab.errors import DamagedRunError, UsageError
from detlab.run_store.directory import SYNC_STATE_FILE
from detlab.tracking.queries import find_run
from detlab.tracking.store import open_store
from tests.platform.comparison.simulated import create_tracked_run, simulate_detections, simulate_ground_truth
from tests.platform.services import find_free_port

RNG = np.random.default_rng(0)
GROUND_TRUTH = simulate_ground_truth(RNG, 20, classes=4)
PREDICTIONS = [simulate_detections(RNG, GROUND_TRUTH, skill) for skill in (2, 1.8, 0.7, 0.6)]


def create_study(name):
    """Return the directories of a study and of its runs: two entries of two seeds."""
    directories = [create_tracked_run(name, GROUND_TRUTH, None, kind="study")]
    for index, predictions in enumerate(PREDICTIONS):
        options = {"config": {"seed": index % 2}, "parent": name, "entry": "ab"[index // 2]}
        directories.append(create_tracked_run(f"{name}--{index}", GROUND_TRUTH, predictions, **options))
    return directories


@pytest.fixture(scope="module")
def intact_run():
    return create_tracked_run("intact", GROUND_TRUTH, PREDICTIONS[0])


def test_compare_without_directories_reads_mlflow():
    study, *runs = create_study("deleted")
    expected = detlab.compare("deleted")
    assert [entry.runs for entry in expected.entries] == [["deleted--0", "deleted--1"], ["deleted--2", "deleted--3"]]
    for directories in ([runs[0]], [study, *runs[1:]]):
        for directory in directories:
            shutil.rmtree(directory.location.path)
        assert detlab.compare("deleted") == expected


def test_compare_with_mlflow_down_reads_directories(monkeypatch, tmp_path, capsys):
    study, *_ = create_study("offline")
    online = detlab.compare("offline")
    expected = replace(online, runs=[replace(run, run_id=None) for run in online.runs])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_port()}")
    assert detlab.compare("offline") == expected
    assert detlab.compare(str(study.location), html=tmp_path / "report.html") == expected
    assert "offline--0" in (tmp_path / "report.html").read_text()
    assert "is not logged to offline" in capsys.readouterr().err


def test_directory_and_mlflow_sources_of_one_run_agree(tmp_path):
    stored = DirectorySource(create_tracked_run("both-sources", GROUND_TRUTH, PREDICTIONS[0]))
    logged = MlflowSource(find_run("both-sources"))
    assert (stored.id, stored.key, stored.created_ms) == (logged.id, logged.key, logged.created_ms)
    assert stored.read_summary(tmp_path) == logged.read_summary(tmp_path)
    assert stored.read_validation_curve("ap") == logged.read_validation_curve("ap") == {2: logged.run.metrics["ap"]}


def test_compare_with_a_repeated_name_is_rejected_unless_storage_is_given(monkeypatch, tmp_path):
    create_tracked_run("repeated", GROUND_TRUTH, PREDICTIONS[0], config={"seed": 1})
    with monkeypatch.context() as patch:
        patch.setenv("DETLAB_STORAGE", str(tmp_path))
        create_tracked_run("repeated", GROUND_TRUTH, PREDICTIONS[1], config={"seed": 2})
    with pytest.raises(UsageError, match="'repeated' is ambiguous"):
        detlab.compare("repeated")
    assert detlab.compare("repeated", storage=tmp_path).runs[0].seed == 2


@pytest.mark.parametrize("file_name", ["run.json", "events/000001.json", "predictions.parquet", "truth.parquet"])
@pytest.mark.parametrize("damage", ["truncated", "zeroed", "missing"])
def test_compare_with_damaged_run_names_it_and_ranks_the_others(file_name, damage, intact_run, tmp_path):
    directory = shutil.copytree(intact_run.location.path, tmp_path / "copy")
    (directory / SYNC_STATE_FILE).unlink()
    (directory / "run.json").write_text((directory / "run.json").read_text().replace("intact", "copy"))
    content = (file := directory / file_name).read_bytes()
    middle = len(content) // 3
    file.write_bytes(content[:middle] + (bytes(64) + content[middle + 64 :] if damage == "zeroed" else b""))
    if damage == "missing":
        file.unlink()
    result = detlab.compare(directory, "intact")
    assert [run.name for run in result.runs] == ["intact"]
    assert re.fullmatch(f"The run 'copy' is damaged: .*{file_name} .* It is excluded.", result.verdict[-1])
    with pytest.raises(DamagedRunError, match=file_name):
        detlab.compare(directory)


def test_compare_study_with_damaged_run_uses_its_mlflow_copy_or_excludes_it():
    _, damaged, *_ = create_study("partly")
    expected = detlab.compare("partly")
    (damaged / "run.json").write_bytes(b"")
    assert detlab.compare("partly") == expected
    open_store().client.delete_run(find_run(damaged.name).run_id)
    result = detlab.compare("partly")
    assert len(result.runs) == 3
    assert result.verdict[-1].startswith("The run 'partly--0' is damaged")


def test_compare_by_path_needs_no_sync_state():
    run = create_tracked_run("unsynced", GROUND_TRUTH, PREDICTIONS[0])
    (run / SYNC_STATE_FILE).remove()
    [result] = detlab.compare(str(run.location)).runs
    assert (result.run_id, result.metrics["ap"]) == (None, pytest.approx(find_run("unsynced").metrics["ap"]))
