"""Reading the checkpoints that a run resumes from, either of which may be damaged."""

from typing import NamedTuple

from detlab.distributed import DistributedContext
from detlab.errors import UsageError
from detlab.models.checkpoint import Checkpoint, CorruptCheckpointError
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, RunDirectory
from detlab.run_store.events import ValidationEvent
from detlab.training.best_checkpoint import recover_best_checkpoint
from detlab_pipelines.storage import StoragePath


class ResumeState(NamedTuple):
    last_checkpoint: Checkpoint | None  # None to start from step 0
    best_validation: ValidationEvent | None  # of the stored best checkpoint, which only a higher score may replace
    warnings: list[str]


def read_resume_state(run: RunDirectory, detector_name: str, dist_context: DistributedContext) -> ResumeState:
    """Return the same state on every rank. Rank 0 decides which checkpoints are intact."""
    checkpoint, best_validation, warnings = (
        _verify_checkpoints(run, detector_name) if dist_context.is_main_process else ResumeState(None, None, [])
    )
    can_resume, best_validation, warnings = dist_context.broadcast_object(
        (checkpoint is not None, best_validation, warnings)
    )
    if can_resume and checkpoint is None:
        checkpoint = Checkpoint.read(run / LAST_CHECKPOINT_FILE)
    if checkpoint and checkpoint.progress["loop"]["finished"] and best_validation is None:
        raise UsageError(
            f"{run / BEST_CHECKPOINT_FILE} is missing or corrupt, and the run has no step left. Its final weights are "
            f"in {LAST_CHECKPOINT_FILE}. To train again from step 0, move that file away and run the same command."
        )
    return ResumeState(checkpoint, best_validation, warnings)


def _verify_checkpoints(run: RunDirectory, detector_name: str) -> ResumeState:
    checkpoint, best_validation, warnings = None, None, []
    if (run / BEST_CHECKPOINT_FILE).exists():
        try:
            best_validation = recover_best_checkpoint(run, _read_checkpoint(run / BEST_CHECKPOINT_FILE, detector_name))
        except CorruptCheckpointError as error:
            warnings.append(f"{error} The next validation replaces it.")
    if (run / LAST_CHECKPOINT_FILE).exists():
        try:
            checkpoint = _read_checkpoint(run / LAST_CHECKPOINT_FILE, detector_name)
        except CorruptCheckpointError as error:
            kept = f" {BEST_CHECKPOINT_FILE} is kept until a validation reaches its score." if best_validation else ""
            warnings.append(f"{error} Restarting from step 0.{kept}")
    return ResumeState(checkpoint, best_validation, warnings)


def _read_checkpoint(file: StoragePath, detector_name: str) -> Checkpoint:
    checkpoint = Checkpoint.read(file)
    if (stored_name := checkpoint.spec.config.detector_name) != detector_name:  # it must not select a module to import
        raise UsageError(
            f"{file} is a checkpoint of detector {stored_name!r}, not {detector_name!r}. "
            "Remove it, or pass another --name."
        )
    return checkpoint
