"""Building the `RunInfo` of a new run."""

from typing import Any

import numpy as np
import xxhash

from detlab.config.schema import TrainConfig
from detlab.environment import get_code_version
from detlab.run_store.command_line import get_command_line
from detlab.run_store.data_record import SUBMITTED_SOURCE, DataRecord
from detlab.run_store.directory import RunInfo
from detlab_pipelines.shards.dataset import Dataset


def get_run_name_prefix(config: TrainConfig) -> str:
    return config.detector_name.rpartition(":")[2].lower()


def build_run_info(name: str, config: TrainConfig, dataset: Dataset, **extra_fields: Any) -> RunInfo:
    return RunInfo(
        name=name,
        config=config.to_flat_dict(),
        data=str(dataset.folder),
        fingerprint=dataset.manifest.fingerprint,
        code=get_code_version(),
        dataset=build_data_record(dataset),
        command=get_command_line(),
        **extra_fields,
    )


def build_data_record(dataset: Dataset) -> DataRecord:
    manifest, source = dataset.manifest, SUBMITTED_SOURCE.get() or dataset.manifest.source
    # A decoding search needs no train split.
    image_hashes = dataset.read_image_hashes("train") if "train" in manifest.splits else np.empty(0, np.uint64)
    return DataRecord(
        paths=list(source.paths) if source else [],
        options=source.model_dump(mode="json", exclude={"paths"}) if source else None,
        class_mapping=manifest.class_mapping,
        notes=manifest.notes,
        train_image_count=len(image_hashes),
        train_digest=xxhash.xxh3_128_hexdigest(np.sort(image_hashes).astype("<u8").tobytes()),
    )
