import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import onnxruntime themselves


def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("real_data")
        if "local_ray" in item.fixturenames:
            item.add_marker("ray")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def detlab_home(tmp_path_factory):
    """Share one DETLAB_HOME, since a new MLflow store takes seconds, and isolate tests from the user's services."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETLAB_HOME", str(home := tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS", "DETLAB_STORAGE"):
            patch.delenv(name, raising=False)
        yield home


@pytest.fixture(scope="session")
def real_data():
    if "DETLAB_TEST_DATA" not in os.environ:
        pytest.skip("DETLAB_TEST_DATA is not set")
    return Path(os.environ["DETLAB_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def local_ray():
    from detlab.runtime.session import open_ray_session

    with open_ray_session():
        yield
