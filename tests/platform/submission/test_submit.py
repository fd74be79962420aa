"""A cluster from `ray start`, whose default storage is a disk that the client cannot access."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import timm
import yaml
from safetensors.torch import save_file

from detlab.data import open_dataset
from detlab.environment import get_code_version
from detlab.run_store.storage import get_run_directory
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath
from detlab_pipelines.synthetic import write_shapes
from tests.platform.runs import DETLAB_EXECUTABLE, TINY_ARGUMENTS, TINY_CONFIG, run_cli, train_locally
from tests.platform.services import find_free_port, make_ray_environment, mount_private_disk, start_process

pytestmark = pytest.mark.ray
PROJECT_ROOT = Path(__file__).parents[3]


@dataclass
class ClusterClient:
    address: str
    environment: dict  # the client's
    client_directory: Path  # the client's working directory
    home: Path  # the head's
    storage: Path  # as mounted for the test
    logs: Path

    def build_argv(self, *argv):
        end = argv.index("--") if "--" in argv else len(argv)
        return [*map(str, (*argv[:end], "--address", self.address, *argv[end:]))]

    def run(self, *argv, status=0, **variables):
        completed = run_cli(*self.build_argv(*argv), env=self.environment | variables, cwd=self.client_directory)
        assert completed.returncode == status, completed.stdout + completed.stderr
        return completed

    def run_json(self, *argv, **options):
        return json.loads(self.run(*argv, "--json", **options).stdout)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shapes):
    home, client_directory, disk = (tmp_path_factory.mktemp(name) for name in ("head", "laptop", "disk"))
    shutil.copytree(shapes, client_directory / "my shapes")
    head_environment = make_ray_environment(home) | {
        "DETLAB_STORAGE": str(disk),
        "PATH": f"{Path(DETLAB_EXECUTABLE).parent}:{os.environ['PATH']}",
    }
    del head_environment["DETLAB_HOME"]
    port = find_free_port()
    with (
        mount_private_disk(disk, 500) as (namespace_prefix, storage),
        tempfile.TemporaryDirectory() as logs,  # a short path, for Ray's Unix sockets
    ):
        options = [f"--port={find_free_port()}", f"--dashboard-port={port}", "--num-cpus=2", f"--temp-dir={logs}"]
        ray_executable = Path(DETLAB_EXECUTABLE).with_name("ray")
        start_command = [*namespace_prefix, ray_executable, "start", "--head", "--block", *options]
        with start_process(start_command, env=head_environment, stdout=subprocess.PIPE, text=True) as process:
            assert any("--block" in line for line in process.stdout)
            # --address must override this stale RAY_ADDRESS.
            overrides = {
                "RAY_AUTH_TOKEN_PATH": str(home / ".ray/auth_token"),
                "RAY_ADDRESS": f"127.0.0.1:{find_free_port()}",
            }
            yield ClusterClient(
                f"http://127.0.0.1:{port}", os.environ | overrides, client_directory, home, storage, Path(logs)
            )


@pytest.fixture(scope="module")
def custom_run(cluster):
    """Train with a detector, config, weights and data that only the client has. Return argv and the process result."""
    shutil.copy(PROJECT_ROOT / "examples/center_cell.py", cluster.client_directory)
    weights = timm.create_model(TINY_CONFIG["backbone"]).state_dict()
    save_file(weights, cluster.client_directory / "weights.safetensors")
    (cluster.client_directory / "my.yaml").write_text(
        yaml.safe_dump(TINY_CONFIG | {"pretrained": "weights.safetensors"})
    )
    argv = ["train", "center_cell:CenterCell", "--data", "my shapes", "--drop", "disc", "--config", "my.yaml"]
    argv = ["submit", "--", *argv, "--name", "custom", "--workers", 2, "--json"]
    return argv, cluster.run(*argv)


@pytest.mark.slow
def test_submit_uploads_local_inputs_once(cluster, custom_run):
    argv, first = custom_run
    result, info = json.loads(first.stdout), get_run_directory(StoragePath(str(cluster.storage)), "custom").read_info()
    assert (result["status"], result["images"], list(result["per_class"])) == ("finished", 11, ["diamond", "triangle"])
    assert "epoch 2/2" in first.stderr
    assert (info.code, info.config["backbone"]) == (get_code_version(), TINY_CONFIG["backbone"])
    assert info.command == shlex.join(["detlab", *map(str, argv)])
    assert (info.dataset.paths, info.dataset.source.drop) == ([str(cluster.client_directory / "my shapes")], ("disc",))
    (weights,) = cluster.storage.glob("uploads/*/weights.safetensors")
    assert weights.read_bytes() == (cluster.client_directory / "weights.safetensors").read_bytes()

    second = cluster.run(*argv)
    assert json.loads(second.stdout) == result
    assert ("Uploading" in first.stderr, "Uploading" in second.stderr) == (True, False)


@pytest.mark.slow
def test_submit_on_a_copy_of_the_data_applies_the_runs_options_and_records_the_copy(cluster, tmp_path):
    data = write_shapes(tmp_path / "data", train=30, val=1, seed=7)
    (data / "annotations/instances_val.json").unlink()
    shutil.rmtree(data / "val")
    storage, copy = tmp_path / "storage", shutil.copytree(data, tmp_path / "copy")
    shards = open_dataset(Source(paths=data, split_seed=1), StoragePath.from_uri(storage))
    run = train_locally(shards, "submitted-holdout", epochs=4, validate_every=4, **{"detector.score_threshold": 0})
    shutil.copytree(run.location.path, storage / "runs/holdout")
    expected = run.read_history().best.metrics
    assert expected["ap50"] > 0

    options = ["--data", copy, "--storage", storage]
    result = cluster.run_json("submit", "--", "evaluate", "holdout", *options)
    assert result["metrics"] == pytest.approx(expected, abs=1e-4)
    cluster.run("submit", "--", "tune", "--run", run.location, "--trials", 1, "--name", "decoding", *options)
    info = get_run_directory(StoragePath.from_uri(storage), "decoding").read_info()
    assert (info.data, info.dataset.paths, info.dataset.source.split_seed) == (str(shards.folder), [str(copy)], 1)


@pytest.mark.slow
def test_submit_uploads_multi_chunk_file_and_propagates_exit_status(cluster):
    (cluster.client_directory / "big.safetensors").write_bytes(content := os.urandom(2**20) * 130)
    completed = cluster.run("submit", "--", "export", "big.safetensors", "--out", "big.onnx", status=2)
    assert "big.safetensors" in completed.stdout.partition("Error: ")[2]
    assert [file.read_bytes() == content for file in cluster.storage.glob("uploads/*/big.safetensors")] == [True]


@pytest.mark.slow
def test_submit_with_shared_storage_downloads_outputs(cluster, trained, tmp_path):
    (cluster.client_directory / "thresholds.json").write_text('{"disc": 0.2}')
    argv = ["predict", trained.location, "my shapes/val", "--threshold", "thresholds.json", "--storage", tmp_path]
    result = cluster.run_json("submit", "--", *argv, "--out", "actual")
    local = run_cli(*argv, "--out", "expected", cwd=cluster.client_directory)
    assert (local.returncode, result["images"]) == (0, 11)
    actual, expected = (
        json.loads((cluster.client_directory / name / "predictions.json").read_text())
        for name in ("actual", "expected")
    )
    assert [detection["image_id"] for detection in actual] == [detection["image_id"] for detection in expected] != []
    assert [detection["score"] for detection in actual] == pytest.approx(
        [detection["score"] for detection in expected], abs=1e-4
    )


@pytest.mark.slow
def test_job_survives_client_sigint_and_checkpoints_on_stop(cluster):
    argv = ["train", "fcos", "--data", "my shapes", "--name", "long", *TINY_ARGUMENTS, "epochs=1000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [DETLAB_EXECUTABLE, *cluster.build_argv("submit", "--", *argv, "validate_every=1000")]
    with start_process(command, env=cluster.environment, cwd=cluster.client_directory, **pipes) as client:
        assert any("8,000 steps" in line for line in client.stdout)
        client.send_signal(signal.SIGINT)
        assert client.wait(60) == 130
        output = client.stderr.read()
    job = cluster.run_json("jobs", "list")[-1]
    assert (job["status"], f"detlab jobs stop {job['id']}" in output) == ("running", True)
    assert job["command"].startswith("train fcos --data 'my shapes' --name long")

    assert cluster.run_json("jobs", "stop", job["id"])["status"] == "stopped"
    run = get_run_directory(StoragePath(str(cluster.storage)), "long")
    assert (run.read_history().ended.status, (run / "last.safetensors").exists()) == ("interrupted", True)
    assert "Saving a checkpoint" in cluster.run("jobs", "logs", job["id"], "--follow", status=130).stdout
    assert "There is no job 'absent'" in cluster.run("jobs", "logs", "absent", status=2).stderr


def test_detached_job_succeeds_and_keeps_its_log(cluster):
    job = cluster.run("submit", "--detach", "--", "detectors", "fcos").stdout.strip()
    assert "detector.box_weight" in (followed := cluster.run("jobs", "logs", job, "--follow").stdout)
    assert cluster.run_json("jobs", "logs", job)["exit_status"] == 0
    assert cluster.run("jobs", "logs", job).stdout == followed


@pytest.mark.slow
def test_live_check_reports_nodes_and_all_reduce(cluster):
    result = cluster.run_json("cluster", "check", "--workers", 2)
    assert [(node["cpus"], node["storage"], node["mlflow"]) for node in result["nodes"]] == [(2, "ok", "not used")]
    assert [result["all_reduce"][key] for key in ("workers", "nodes", "devices")] == [2, 1, ["CPU"]]
    assert [finding["level"] for finding in result["findings"]] == ["warning"]  # for the SQLite store on the head


@pytest.mark.slow
def test_live_check_reports_unreachable_server_and_timeout(cluster):
    server = f"MLFLOW_TRACKING_URI=http://127.0.0.1:{find_free_port()}"
    output = cluster.run("cluster", "check", "--env", server, "--workers", 99, status=2).stdout
    assert ("cannot reach MLflow" in output, "Lower --workers" in output) == (True, True)
    assert "did not finish within 0.1 s" in cluster.run("cluster", "check", "--timeout", 0.1, status=2).stdout


@pytest.mark.slow
def test_submit_without_valid_token_is_rejected(cluster, tmp_path):
    before = cluster.run_json("jobs", "list")
    for variables in ({"RAY_AUTH_TOKEN_PATH": "", "HOME": str(tmp_path)}, {"RAY_AUTH_TOKEN": "0" * 64}):
        assert "the same token" in cluster.run("submit", "--", "detectors", status=2, **variables).stderr
    with pytest.raises(HTTPError, match="401"):
        urlopen(Request(f"{cluster.address}/api/jobs/", b'{"entrypoint": "true"}'))
    assert cluster.run_json("jobs", "list") == before


@pytest.mark.slow
def test_token_is_absent_from_logs_and_runs(cluster, custom_run, detlab_home):
    token = (cluster.home / ".ray/auth_token").read_text()
    completed = cluster.run("submit", "--", "runs", RAY_AUTH_TOKEN=token)
    assert "custom" in completed.stdout
    assert token not in completed.stdout + completed.stderr + custom_run[1].stdout + custom_run[1].stderr
    directories = (cluster.home, cluster.logs, cluster.storage, cluster.client_directory, detlab_home)
    files = [file for directory in directories for file in directory.rglob("*") if file.is_file()]
    assert {"mlflow.db", "detlab.log", "dashboard.log", "run.json"} <= {file.name for file in files}
    assert [file for file in files if token.encode() in file.read_bytes()] == [cluster.home / ".ray/auth_token"]
