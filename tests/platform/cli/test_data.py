import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import detlab.data
from detlab.cli.data import app
from detlab.cli.data_options import add_data_option
from detlab.errors import UsageError
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.source import Source
from tests.pipelines.datasets import CLASSES, generate_samples, write_dataset, write_file

TRAIN, VAL = generate_samples(6, box_count_range=(2, 3)), generate_samples(3, 1, "v", box_count_range=(1, 2))


@pytest.fixture
def dataset_directory(tmp_path):
    return write_dataset(tmp_path / "set", "voc", TRAIN, VAL)


def run_data_command(*arguments):
    command = [sys.executable, "-c", "from detlab.cli.main import main; main()", "data", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def invoke_app(*arguments, app=app):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_check_with_json_prints_one_document(dataset_directory):
    write_file(dataset_directory / "JPEGImages/img000.jpg", b"")
    result = run_data_command("check", dataset_directory, "--json")
    document = json.loads(result.stdout)
    assert (result.returncode, document["format"], document["classes"]) == (0, "voc", list(CLASSES))
    assert {name: (split["images"], split["boxes"]) for name, split in document["splits"].items()} == {
        "train": (5, 10),
        "val": (3, 3),
    }
    assert [(finding["level"], finding["file"]) for finding in document["findings"]] == [
        ("warning", str(dataset_directory / "JPEGImages/img000.jpg"))
    ]


def test_check_unusable_data_prints_findings_and_exits_with_2(dataset_directory):
    for image in dataset_directory.rglob("*.jpg"):
        write_file(image, b"[red]")
    result = run_data_command("check", dataset_directory)
    assert result.returncode == 2
    for text in (
        "Damaged images, left out (9)",
        "img000.jpg: is not an image",
        "and 4 more",
        "is not usable",
    ):
        assert text in result.stdout
    assert json.loads(run_data_command("check", dataset_directory, "--json").stdout)["usable"] is False


def test_prepare_with_current_shards_prints_counts_and_fingerprint(dataset_directory, tmp_path):
    output_directory = tmp_path / "shards"
    detlab.data.prepare(Source(paths=[dataset_directory], drop=["dog"]), out=output_directory)
    # The shards are current, so the command does not start Ray.
    document = json.loads(
        run_data_command("prepare", dataset_directory, "--out", output_directory, "--drop", "dog", "--json").stdout
    )
    assert document["splits"]["val"] == {"images": 3, "boxes": 2, "shards": 1}
    assert document["fingerprint"] == Dataset.open(output_directory).manifest.fingerprint


def test_check_sheet_replaces_only_its_own_output(dataset_directory, tmp_path):
    image = dataset_directory / "JPEGImages/img000.jpg"
    with pytest.raises(UsageError, match=r"would overwrite .*img000.jpg"):
        detlab.data.check(dataset_directory, sheet=image)
    assert image.read_bytes() == TRAIN[0].content

    sheet = tmp_path / "out/sheet.png"
    first_content = detlab.data.check(dataset_directory, sheet=sheet).sheet.read_bytes()
    detlab.data.check(Source(paths=[dataset_directory], drop=["dog"]), sheet=sheet)
    assert sheet.read_bytes().startswith(b"\x89PNG")
    assert sheet.read_bytes() != first_content


def test_download_existing_dataset_returns_its_path(tmp_path, monkeypatch):
    monkeypatch.setenv("DETLAB_HOME", str(tmp_path))
    directory = write_dataset(tmp_path / "datasets/voc2007", "voc", TRAIN, VAL)
    result = run_data_command(
        "download", "voc2007", "--mirror", "http://", "--json"
    )  # a mirror with no host to contact
    assert json.loads(result.stdout) == {"name": "voc2007", "path": str(directory)}


def test_add_data_option_exposes_every_source_field():
    received, test_app = [], typer.Typer()

    @test_app.command()
    @add_data_option
    def train(detector: str, data: Source, workers: int = 1) -> None:
        received.append((detector, data, workers))

    command_line = (
        "fcos --data a --data b --workers 2 --format voc --images i --follow-links --use val=test --keep x --keep y "
        "--drop z --merge x=y --max-side 99 --val-fraction 0 --split-seed 4 --split-by video --exif stored --max-bad 0 "
        "--missing-labels skip --keep-leaks"
    )
    assert (
        invoke_app(*command_line.split(), app=test_app).exit_code
        == invoke_app("ssd", "--data", "a", app=test_app).exit_code
        == 0
    )
    (detector, full_source, workers), default_call = received
    assert (detector, full_source.paths, full_source.keep, full_source.max_bad, workers) == (
        "fcos",
        ("a", "b"),
        ("x", "y"),
        0,
        2,
    )
    assert full_source.model_dump(exclude_defaults=True).keys() == Source.model_fields.keys()
    assert default_call == ("ssd", Source.from_data("a"), 1)


@pytest.mark.parametrize("option", [("--format", "cocco"), ("--use", "trainval"), ("--val-fraction", "20")])
def test_check_invalid_option_is_named_in_error(dataset_directory, option):
    result = invoke_app("check", dataset_directory, *option)
    assert result.exit_code == 2
    assert f"Invalid value for {option[0]}" in result.stderr


def test_check_imports_no_slow_libraries(dataset_directory):
    script = (
        "import sys, detlab.cli.data; print({'pydantic', 'numpy'} & set(sys.modules));"
        f"import detlab.data; detlab.data.check({str(dataset_directory)!r});"
        "print({'ray', 'torch', 'mlflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["set()", "set()"]
