"""The event log of a run. Object stores cannot append, so the log is a sequence of numbered segment files."""

import re
import time
from itertools import chain

from pydantic import TypeAdapter

from detlab.errors import DamagedRunError, LeaseLostError
from detlab.run_store.damage import convert_parse_errors
from detlab.run_store.events import Event, ProgressEvent
from detlab_pipelines.storage import StoragePath

_SEGMENT_ADAPTER: TypeAdapter[list[Event]] = TypeAdapter(list[Event])


def _get_segment_path(directory: StoragePath, index: int) -> StoragePath:
    return directory / f"{index:06}.json"


def _get_run_name(directory: StoragePath) -> str:
    return directory.path.split("/")[-2]


def count_segments(directory: StoragePath) -> int:
    """Return the number of segments in `directory`. Raise `DamagedRunError` if one is missing before the last."""
    names = {file.name for file in directory.list_children() if re.fullmatch(r"\d{6,}\.json", file.name)}
    segment_count = max((int(name.removesuffix(".json")) + 1 for name in names), default=0)
    for index in range(segment_count):
        # A listing may omit a segment that is written concurrently.
        if (segment := _get_segment_path(directory, index)).name not in names and not segment.exists():
            raise DamagedRunError(f"The run '{_get_run_name(directory)}' is damaged: {segment} is missing.")
    return segment_count


class EventLogWriter:
    """Appends events to a log. A log has one writer at a time: rank 0, or the driver after the workers exit."""

    def __init__(self, directory: StoragePath) -> None:
        self.directory = directory
        self.num_segments = count_segments(directory)
        self.pending_events: list[Event] = []
        self.open_time = self.last_flush_time = time.monotonic()

    def append(self, event: Event) -> None:
        """Buffer a `ProgressEvent` until the flush interval elapses. Flush any other event immediately."""
        self.pending_events.append(event)
        now = time.monotonic()
        # The interval grows with the age of the run, so that a week of training does not write a million files.
        flush_interval = min(30, 1 + (now - self.open_time) / 200)
        if not isinstance(event, ProgressEvent) or now - self.last_flush_time >= flush_interval:
            self.flush()

    def flush(self) -> None:
        if self.pending_events:
            if (segment := _get_segment_path(self.directory, self.num_segments)).exists():
                raise LeaseLostError(f"Lease lost: another process wrote event segment {segment}.")
            segment.write_bytes(_SEGMENT_ADAPTER.dump_json(self.pending_events))
            self.num_segments += 1
            self.pending_events = []
            self.last_flush_time = time.monotonic()


class EventLogReader:
    def __init__(self, directory: StoragePath) -> None:
        self.directory = directory
        self.num_segments = 0  # read so far
        self.latest_progress_step = -1

    def has_segment(self, index: int) -> bool:
        return _get_segment_path(self.directory, index).exists()

    def read(self) -> list[Event]:
        """Return the events written since the last call, omitting the progress that a resumed run repeated."""
        if self.num_segments == 0:
            count_segments(self.directory)  # or the log would appear to end at a missing segment
        segments: list[list[Event]] = []
        while (file := _get_segment_path(self.directory, self.num_segments + len(segments))).exists():
            with convert_parse_errors(_get_run_name(self.directory), file):
                segments.append(_SEGMENT_ADAPTER.validate_json(file.read_bytes()))
        self.num_segments += len(segments)  # only now, so that a call that raises loses no event
        events = []
        for event in chain.from_iterable(segments):
            if event.kind == "progress":
                if event.step <= self.latest_progress_step:
                    continue
                self.latest_progress_step = event.step
            events.append(event)
        return events
