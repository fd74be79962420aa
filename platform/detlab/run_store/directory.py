"""The run directory: the authoritative record of a run, which MLflow mirrors."""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from detlab.errors import DamagedRunError, LeaseLostError, TrainingError
from detlab.run_store.checkpoint_header import read_stored_validation
from detlab.run_store.damage import convert_parse_errors
from detlab.run_store.data_record import DataRecord
from detlab.run_store.event_log import EventLogReader, EventLogWriter
from detlab.run_store.events import EndEvent, RunHistory, RunStatus
from detlab_pipelines.credentials import strip_credentials
from detlab_pipelines.errors import DataError
from detlab_pipelines.storage import StoragePath

FORMAT_VERSION = 1
BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE = "best.safetensors", "last.safetensors"
GROUND_TRUTH_FILE, PREDICTIONS_FILE = "truth.parquet", "predictions.parquet"
COCO_RESULTS_FILE, VISUALIZATION_FILE = "predictions.json", "detections.jpg"
FIRST_BATCH_FILE = "first-batch.jpg"
TEST_GROUND_TRUTH_FILE, TEST_PREDICTIONS_FILE = "test-truth.parquet", "test-predictions.parquet"  # of a study's runs
TRAINED_ON_COLUMN = "trained_on"  # in a ground-truth file: whether the weights were trained on the image
SYNC_STATE_FILE, STOP_FILE, HEARTBEAT_FILE = "mlflow.json", "stop.json", "heartbeat.json"
# Everything else in the directory is logged as an MLflow artifact when the run completes.
NON_ARTIFACT_NAMES = (LAST_CHECKPOINT_FILE, SYNC_STATE_FILE, STOP_FILE, HEARTBEAT_FILE, "events", "ray")


class RunInfo(BaseModel, frozen=True):
    """The immutable description of a requested run, stored as run.json."""

    version: int = FORMAT_VERSION
    name: str
    kind: Literal["train", "trial", "search", "study"] = "train"
    parent: str | None = None
    entry: str | None = None  # shared by the runs that repeat one config over seeds, in a study or a confirmation
    varied: dict[str, Any] = {}  # the hyperparameters that a search sampled
    config: dict[str, Any]  # by dotted key, before any value is fitted to the dataset
    data: str  # URI of the shard directory
    fingerprint: str
    code: str
    created: float = Field(default_factory=time.time)
    dataset: DataRecord | None = None  # None in release 0.1.0, like `command`
    command: str | None = None  # the command line that created the run

    @property
    def key(self) -> str:
        """The run's identity, which unlike its name is unique. MLflow has it as the tag `detlab.key`."""
        content = self.model_dump_json(exclude={"dataset", "command"})  # which the keys of release 0.1.0 did not cover
        return hashlib.sha256(content.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class RunDirectory:
    location: StoragePath

    def __truediv__(self, name: str) -> StoragePath:
        return self.location / name

    @property
    def name(self) -> str:
        return self.location.name

    def request_stop(self, status: Literal["interrupted", "stopped early"], message: str = "") -> None:
        """Ask the workers to checkpoint and end with `status`. They poll for the request after each report."""
        (self / STOP_FILE).write_bytes(
            EndEvent(status=status, message=message).model_dump_json(exclude={"time"}).encode()
        )

    def read_stop_request(self) -> EndEvent | None:
        """Return the pending request, or None if there is none or its file is damaged."""
        with suppress(FileNotFoundError, ValidationError):
            return EndEvent.model_validate_json((self / STOP_FILE).read_bytes())
        return None

    def clear_stop_request(self) -> None:
        (self / STOP_FILE).remove()

    @property
    def root(self) -> StoragePath:
        """The storage root."""
        return StoragePath(self.location.root)

    def get_sibling(self, name: str) -> RunDirectory:
        return RunDirectory(StoragePath(self.location.root, (*self.location.parts[:-1], name)))

    def exists(self) -> bool:
        """Return whether a run was created here, even if its run.json has since been lost."""
        return (self / "run.json").exists() or self.open_reader().has_segment(0)

    def create(self, info: RunInfo) -> None:
        (self / "run.json").write_bytes(info.model_dump_json(indent=2).encode())

    def read_info(self) -> RunInfo:
        with convert_parse_errors(self.name, file := self / "run.json"):
            return RunInfo.model_validate_json(file.read_bytes())

    def locate_shards(self, uri: str) -> str:
        """Return the current URI of the shards that the run recorded as `uri`: its storage may have moved since."""
        if match := re.search(r"/shards/([0-9a-f]+)(\?|$)", uri):  # a cache entry, named by the hash of its content
            cached = self.location.parent.parent / "shards" / match[1]
            with suppress(DataError):  # the run directory may be at the top of a bucket
                return str(cached) if cached.exists() else uri
        return uri

    def open_writer(self) -> EventLogWriter:
        return EventLogWriter(self / "events")

    def open_reader(self) -> EventLogReader:
        return EventLogReader(self / "events")

    def read_history(self) -> RunHistory:
        return RunHistory(self.open_reader().read())

    def record_stored_validation(self) -> None:
        """Append the validation of the best checkpoint, if its worker was killed between the file and the event."""
        if stored := read_stored_validation(self / BEST_CHECKPOINT_FILE):
            logged = self.read_history().best
            if logged is None or logged.time != stored.time:
                self.open_writer().append(stored)

    def record_end(self, status: RunStatus, message: str = "") -> None:
        """Append an `EndEvent` on behalf of workers that could not write one."""
        self.record_stored_validation()
        self.open_writer().append(EndEvent(status=status, message=strip_credentials(message)))

    @contextmanager
    def record_failure(self, ignored_errors: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Record an exception in the block as the end of the run, except for a lost lease and `ignored_errors`."""
        try:
            yield
        except KeyboardInterrupt, SystemExit:  # in a script, Ray turns SIGTERM into SystemExit
            if not self.read_history().ended:
                self.record_end("interrupted")
            raise
        except Exception as error:
            if isinstance(error, (LeaseLostError, *ignored_errors)):
                raise
            with suppress(OSError, DamagedRunError):  # the storage itself may have failed; keep the original error
                self.record_end(error.status if isinstance(error, TrainingError) else "failed", str(error))
            raise
