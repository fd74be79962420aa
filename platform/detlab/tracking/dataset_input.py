"""A run's data record as an MLflow dataset input."""

import json
from typing import TYPE_CHECKING

from detlab.run_store.directory import RunInfo

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput

MAX_NAME_LENGTH = 500  # MLflow's limit


def build_dataset_input(info: RunInfo) -> DatasetInput:
    """Describe the data of `info`. Its source is the first path, or the shards if the paths were not recorded."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    source = info.dataset.source if info.dataset else None
    paths = source.paths if source else (info.data,)
    options = source.model_dump(mode="json", exclude={"paths"}, exclude_defaults=True) if source else {}
    # MLflow keeps one record per name and digest, so the name must distinguish sources with the same content.
    name = " ".join([*paths, *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in options.items())])
    dataset = Dataset(
        name=name[:MAX_NAME_LENGTH],
        digest=info.fingerprint,
        source_type=paths[0].partition("://")[0] if "://" in paths[0] else "local",
        source=json.dumps({"uri": paths[0]}),
        profile=info.dataset.model_dump_json() if info.dataset else None,
    )
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
