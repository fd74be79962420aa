import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import detlab
from detlab.cli.main import app
from detlab.errors import UsageError
from detlab_detectors.catalogue import CATALOGUE
from tests.platform.runs import run_cli


def test_help_imports_no_slow_libraries():
    script = "import sys, detlab.cli.main; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "ray", "mlflow", "numpy", "pyarrow", "pydantic"} & set(modules)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "fcos", "--data", "nowhere", "epoch=3"], "Did you mean 'epochs'?"),
        (["data", "prepare", "nowhere", "--out", "shards"], "nowhere"),
    ],
)
def test_cli_invalid_input_exits_with_2_and_one_line(arguments, message):
    result = run_cli(*arguments)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expect_hint"),
    [(["train", "fcos", "--epochs", "3"], True), (["train", "fcos"], False), (["runs", "--all"], False)],
)
def test_cli_override_written_as_option_prints_hint(arguments, expect_hint):
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, "such as epochs=12" in result.stderr) == (2, expect_hint)


def test_version_option_prints_package_version():
    assert CliRunner().invoke(app, ["--version"]).stdout.startswith(f"detlab {version('detlab')}")


def test_output_path_of_wrong_type_is_rejected_before_loading_data(tmp_path):
    for invalid_call in (
        lambda: detlab.evaluate("absent", data="nowhere", out=tmp_path),
        lambda: detlab.evaluate("absent", data="nowhere", save_thresholds=tmp_path),
        lambda: detlab.study("fcos", "ssd", data="nowhere", html=tmp_path),
    ):
        with pytest.raises(UsageError, match="is a directory"):
            invalid_call()
    with pytest.raises(UsageError, match="must be a local directory"):
        detlab.inspect("fcos", "nowhere", out=__file__)


def test_detectors_with_json_lists_catalogue():
    entries = {entry["name"]: entry for entry in json.loads(run_cli("detectors", "--json").stdout)}
    assert list(entries) == list(CATALOGUE)
    assert entries["centernet"]["family"] == "keypoint"
    assert "detector.overlap" in entries["centernet"]["search"]


def test_runs_with_json_lists_status_and_id(trained):
    entries = {entry["name"]: entry for entry in json.loads(run_cli("runs", "--json").stdout)}
    assert (entries["trained"]["status"], len(entries["trained"]["run_id"])) == ("finished", 32)
