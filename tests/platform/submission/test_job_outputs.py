import pytest

import detlab
from detlab.errors import UsageError
from detlab.submission.command import Command
from detlab.submission.job_outputs import JobOutputs
from detlab_pipelines.storage import StoragePath


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def download_files(outputs, remote_directory, contents):
    remote = StoragePath.from_uri(remote_directory)
    for name, content in contents.items():
        (remote / name).write_bytes(content.encode())
    outputs.download(remote, list(contents))


def reserve_outputs(line):
    return JobOutputs.reserve(Command.parse(line.split()))


@pytest.mark.parametrize(
    ("line", "path"),
    [("predict run /images --out shoot", "shoot/images.json"), ("compare a b --csv table.csv", "table.csv")],
)
def test_submit_output_over_user_file_raises_before_connecting(tmp_path, line, path):
    (tmp_path / "shoot").mkdir()
    (tmp_path / path).write_text("the user's")
    with pytest.raises(UsageError, match=f"would overwrite .*{path}"):
        detlab.submit(*line.split())
    assert (tmp_path / path).read_text() == "the user's"


def test_download_replaces_earlier_output_directory_whole(tmp_path):
    line = "predict run /images --out shoot --pictures"
    for job, picture in [("first", "a.jpg"), ("second", "b.jpg")]:
        contents = {"out/shoot/predictions.json": job, f"out/shoot/pictures/{picture}": job}
        download_files(reserve_outputs(line), tmp_path / job, contents)
    assert (tmp_path / "shoot/predictions.json").read_text() == "second"
    assert [file.name for file in (tmp_path / "shoot/pictures").iterdir()] == ["b.jpg"]


def test_download_keeps_file_that_appeared_during_job(tmp_path):
    outputs = reserve_outputs("compare a b --html report.html --csv table.csv")
    (tmp_path / "table.csv").write_text("the user's")
    with pytest.raises(UsageError, match=r"would overwrite .*table\.csv.* output files are in .*job"):
        download_files(outputs, tmp_path / "job", {"html/report.html": "report", "csv/table.csv": "table"})
    assert [(tmp_path / name).read_text() for name in ("report.html", "table.csv")] == ["report", "the user's"]
