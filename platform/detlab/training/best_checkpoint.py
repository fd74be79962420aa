"""Keeping a run's best checkpoint, its predictions and its reported validation consistent.

The checkpoint contains its validation, and replacing it is the commit point. Its predictions are written before that
under a temporary name, and its event is logged after it. `recover_best_checkpoint` completes an interrupted commit.
"""

import pyarrow as pa
import pyarrow.parquet as pq

from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, PREDICTIONS_FILE, RunDirectory
from detlab.run_store.events import ValidationEvent
from detlab_pipelines.storage import StoragePath


def write_best_checkpoint(run: RunDirectory, checkpoint: Checkpoint, predictions: pa.Table) -> None:
    assert checkpoint.validation is not None
    write_table(predictions, _get_pending_predictions_file(run, checkpoint.validation))
    checkpoint.write(run / BEST_CHECKPOINT_FILE)
    _commit_predictions(run, checkpoint.validation)


def recover_best_checkpoint(run: RunDirectory, checkpoint: Checkpoint) -> ValidationEvent | None:
    """Make the predictions and the event log of `run` describe its best `checkpoint`, and return its validation."""
    if checkpoint.validation is None:  # release 0.1.0 stored only the step
        logged = run.read_history().best
        return logged if logged and logged.step == checkpoint.progress["step"] else None
    _commit_predictions(run, checkpoint.validation)
    run.record_stored_validation()
    return checkpoint.validation


def write_table(table: pa.Table, file: StoragePath) -> None:
    with file.open_atomic_writer() as stream:
        pq.write_table(table, stream, write_page_checksum=True)


def _get_pending_predictions_file(run: RunDirectory, validation: ValidationEvent) -> StoragePath:
    return run / f"{PREDICTIONS_FILE}.{round(validation.time * 1e6)}.partial"  # a resumed run may repeat a step


def _commit_predictions(run: RunDirectory, validation: ValidationEvent) -> None:
    if (pending_file := _get_pending_predictions_file(run, validation)).exists():
        pending_file.filesystem.move(pending_file.path, (run / PREDICTIONS_FILE).path)
