"""Checkpoints as models in MLflow's registry."""

import re
import tempfile
import warnings
from importlib import import_module
from importlib.metadata import requires, version
from pathlib import Path
from typing import Any

from detlab.errors import UsageError
from detlab.run_store.directory import BEST_CHECKPOINT_FILE
from detlab.tracking.queries import connect_store
from detlab.tracking.store import is_local_store

MODEL_URI_PREFIX = "models:/"
DETLAB_PACKAGES = ("detlab", "detlab_detectors", "detlab_pipelines")
_MODEL_NAME_PATTERN = r"\w[\w.-]{0,199}"


def check_model_names(name: str, alias: str | None) -> None:
    if not re.fullmatch(_MODEL_NAME_PATTERN, name):
        raise UsageError(f"Invalid model name '{name}'. Use up to 200 letters, digits and . _ -")
    if alias is not None and (
        not re.fullmatch(r"[\w-]{1,255}", alias, re.ASCII) or re.fullmatch(r"(?i)latest|v\d+", alias)
    ):
        raise UsageError(f"Invalid alias '{alias}'. Use letters, digits, _ and -, but not 'latest' or v1, v2, ...")


def add_model_version(
    name: str, alias: str | None, run_id: str | None, checkpoint: Path, options: dict[str, Any], code: list[Path]
) -> int:
    """Register `checkpoint` as a pyfunc model and return its version. `options` are keywords of `detlab.load`.

    The model bundles detlab's source and the paths in `code`, so it is immutable and needs only third-party libraries.
    """
    with (
        connect_store() as store,
        tempfile.TemporaryDirectory() as model_directory,
        warnings.catch_warnings(action="ignore"),
    ):
        import mlflow.pyfunc
        from mlflow.models import ModelSignature
        from mlflow.types import ColSpec, Schema

        mlflow.pyfunc.save_model(
            model_directory,
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={"checkpoint": str(checkpoint)},
            model_config=options,
            signature=ModelSignature(Schema([ColSpec("binary")])),
            code_paths=[*(import_module(package).__path__[0] for package in DETLAB_PACKAGES), *map(str, code)],
            pip_requirements=_list_pip_requirements(),
        )
        client = store.client
        logged_model = client.create_logged_model(store.experiment_id, name.replace(".", "-"), run_id)
        client.log_model_artifacts(logged_model.model_id, model_directory)
        client.finalize_logged_model(logged_model.model_id, "READY")
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        # Given the model's own URI, or its id and no run, MLflow looks for it in its default store instead of ours.
        model_id = None if is_local_store() and not run_id else logged_model.model_id
        model_version = client.create_model_version(name, logged_model.artifact_location, run_id, model_id=model_id)
        if alias:
            client.set_registered_model_alias(name, alias, model_version.version)
        return int(model_version.version)


def fetch_registered_checkpoint(uri: str, output_directory: Path) -> Path:
    """Download the checkpoint of the registered model at `uri`, without its code, and return the local path."""
    if not (uri_match := re.fullmatch(rf"{MODEL_URI_PREFIX}({_MODEL_NAME_PATTERN})(?:@([\w-]+)|/(\d+))", uri)):
        raise UsageError(f"Model URI '{uri}' must be {MODEL_URI_PREFIX}NAME@ALIAS or {MODEL_URI_PREFIX}NAME/VERSION.")
    name, alias, version_number = uri_match.groups()
    with connect_store() as store:
        from mlflow.artifacts import download_artifacts

        client = store.client
        version_number = version_number or client.get_model_version_by_alias(name, alias).version
        artifact_uri = f"{client.get_model_version_download_uri(name, version_number)}/artifacts/{BEST_CHECKPOINT_FILE}"
        return Path(download_artifacts(artifact_uri, dst_path=str(output_directory), tracking_uri=client.tracking_uri))


def _list_pip_requirements() -> list[str]:
    """Return detlab's dependencies, pinned to the installed versions."""
    names = [re.split(r"[^\w.-]", line)[0] for line in requires("detlab") or () if "extra ==" not in line]
    return [f"{name}=={version(name).partition('+')[0]}" for name in names]
