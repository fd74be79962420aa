import base64
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests

import detlab
from detlab.errors import UsageError
from detlab.tracking.store import get_tracking_uri, open_store
from tests.platform.inference.cases import assert_same_detections, create_validated_run, make_detection_rows


@pytest.fixture
def run(trained):
    return create_validated_run(trained.name)


def get_detection_rows(prediction):
    return make_detection_rows(prediction["category_ids"], prediction["scores"], prediction["boxes"])


def test_register_alias_loads_model_that_matches_validation(run, monkeypatch):
    first = detlab.register(run.name, "shapes.v", alias="champion", threshold=0.2)
    second = detlab.register(run.name, "shapes.v", alias="champion")
    assert (first.version, second.version, second.uri) == (1, 2, "models:/shapes.v@champion")
    assert open_store().client.get_model_version("shapes.v", "2").run_id == second.run_id is not None

    import mlflow.pyfunc

    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri())
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's code to it
    images = [file.read_bytes() for file in run.files]
    for uri, threshold in ((second.uri, 0), ("models:/shapes.v/1", 0.2)):
        for prediction, expected in zip(mlflow.pyfunc.load_model(uri).predict(images), run.detections, strict=True):
            assert_same_detections(get_detection_rows(prediction), [row for row in expected if row[1] >= threshold])
    assert_same_detections(get_detection_rows(vars(detlab.load(second.uri)(images[0]))), run.detections[0])
    with pytest.raises(UsageError, match="alias missing not found"):
        detlab.load("models:/shapes.v@missing")


def test_register_checkpoint_path_has_no_run_id(trained, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint_file = shutil.copy(str(trained / "best.safetensors"), tmp_path_factory.mktemp("copy"))
    result = detlab.register(checkpoint_file, "by-path", settings={"test.flip": True})
    assert (result.uri, result.run_id) == ("models:/by-path/1", None)
    assert detlab.load(result.uri).model.spec.config.test.flip
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "alias"), [("a/b", None), ("it's", None), ("valid", "latest"), ("valid", "a b")])
def test_register_invalid_name_or_alias_is_rejected_before_loading(name, alias):
    with pytest.raises(UsageError, match=f"Invalid alias '{alias}'" if alias else f"Invalid model name '{name}'"):
        detlab.register("any", name, alias=alias)


@pytest.mark.slow
def test_register_model_served_by_mlflow_matches_validation(run, tmp_path):
    uri, bin_directory = detlab.register(run.name, "served", alias="live").uri, Path(sys.executable).parent
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": get_tracking_uri(),
        "PATH": f"{bin_directory}:{os.environ['PATH']}",
    }
    arguments = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "--port", str(port)]
    server = subprocess.Popen(arguments, env=environment, cwd=tmp_path, start_new_session=True)

    def post_images(*images):
        inputs = [base64.b64encode(image).decode() for image in images]
        return requests.post(f"http://127.0.0.1:{port}/invocations", json={"inputs": inputs}, timeout=60)

    try:
        response = None
        while response is None:
            assert server.poll() is None
            time.sleep(0.5)
            with suppress(requests.ConnectionError):
                response = post_images(*(file.read_bytes() for file in run.files))
        assert response.ok, response.text
        for prediction, expected in zip(response.json()["predictions"], run.detections, strict=True):
            assert_same_detections(get_detection_rows(prediction), expected)
        rejected = post_images(bytes(run.files[0]))  # a path is not an image
        assert (rejected.status_code, "Image 0 is not an image" in rejected.text) == (400, True)

        # Bytes after the end of a JPEG are ignored. They make it too large for a command-line argument.
        (tmp_path / "photo.jpg").write_bytes(run.files[0].read_bytes() + bytes(3 * 2**20))
        manual = (Path(__file__).parents[3] / "docs/predicting.md").read_text("utf-8")
        command = re.search(r"^printf .*\n +curl .*", manual, re.MULTILINE)[0].replace(
            "localhost:5000", f"127.0.0.1:{port}"
        )
        (prediction,) = json.loads(subprocess.check_output(command, shell=True, cwd=tmp_path))["predictions"]
        assert_same_detections(get_detection_rows(prediction), run.detections[0])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
