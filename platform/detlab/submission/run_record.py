"""Fetching the training record of a command's RUN, because local data is sharded before the job can read it."""

import base64
from pathlib import Path

import numpy as np

from detlab.cluster.job_launcher import JobLauncher
from detlab.cluster.job_protocol import send_reply
from detlab.inference.loading import find_checkpoint
from detlab.models.training_record import TrainingRecord
from detlab.run_store.data_record import DataRecord


def fetch_training_record(run: str | Path, launcher: JobLauncher, storage: str | None) -> TrainingRecord:
    """Return the data record and the image hashes of `run`: a local checkpoint if a `Path`, else on the cluster."""
    if isinstance(run, Path):
        return find_checkpoint(run.absolute(), None).checkpoint.record
    replies = launcher.run_control_job("describe_run", run=run, storage=storage)
    return TrainingRecord(
        data=replies["data"] and DataRecord.model_validate(replies["data"]),
        image_hashes=np.frombuffer(base64.b64decode(replies["image_hashes"]), "<u8"),
    )


def send_training_record(run: str, storage: str | None) -> None:
    """Reply to `fetch_training_record`, on the cluster's head."""
    record = find_checkpoint(run, storage).checkpoint.record
    send_reply(
        data=record.data and record.data.model_dump(mode="json"),
        image_hashes=base64.b64encode(record.image_hashes.astype("<u8").tobytes()).decode(),
    )
