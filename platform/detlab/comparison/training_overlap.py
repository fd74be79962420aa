"""The images of the compared split that a run was trained on.

A run records them in its ground-truth file. Release 0.1.0 did not, so for its runs they are found from the shards.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from detlab.comparison.selection import SourceFinder
from detlab.comparison.sources import RunSource
from detlab.errors import UsageError
from detlab.run_store.directory import TRAINED_ON_COLUMN
from detlab.run_store.events import StartEvent
from detlab_pipelines.errors import DataError
from detlab_pipelines.ground_truth import Split

# The note by which release 0.1.0 reported an image in two splits. It is data: never reword it.
LEGACY_LEAK_NOTE = "Images that are in two splits"


@dataclass
class OverlapFinder:
    split: Split
    source_finder: SourceFinder
    download_directory: Path
    unverified_names: list[str] = field(default_factory=list)  # of the runs whose training images are partly unknown
    _image_hashes: dict[tuple[str, Split], np.ndarray] = field(default_factory=dict)  # by fingerprint and split
    _sources_by_init: dict[str, RunSource] = field(default_factory=dict)

    def find_trained_images(self, source: RunSource, started: StartEvent, ground_truth: pa.Table) -> np.ndarray:
        """Return the (N,) mask of the rows of `ground_truth` that `source`, or its `init` ancestors, trained on."""
        is_recorded = TRAINED_ON_COLUMN in ground_truth.column_names
        mask = ground_truth[TRAINED_ON_COLUMN].to_numpy() if is_recorded else np.zeros(len(ground_truth), bool)
        has_unrecorded_leak = not is_recorded and any(note.startswith(LEGACY_LEAK_NOTE) for note in started.notes)
        try:
            if has_unrecorded_leak:
                mask = mask | self._find_in_training_split(source, source)
            descendant, init = source, started.config.get("init")
            while init:
                descendant = self._find_ancestor(descendant, init)
                info = descendant.read_info(self.download_directory)
                if not is_recorded or info.dataset is None:
                    mask = mask | self._find_in_training_split(source, descendant)
                init = info.config.get("init")
        except UsageError:  # an ancestor is deleted, or is a bare checkpoint
            self.unverified_names += [] if is_recorded else [source.name]
        except DataError, OSError:  # the shards are gone
            self.unverified_names.append(source.name)
        return mask

    def _find_ancestor(self, descendant: RunSource, init: str) -> RunSource:
        if init not in self._sources_by_init:
            self._sources_by_init[init] = self.source_finder.find_source(init)
        if (ancestor := self._sources_by_init[init]).created_ms >= descendant.created_ms:
            raise UsageError(f"The run '{init}' was replaced after '{descendant.name}' started from it.")
        return ancestor

    def _find_in_training_split(self, evaluated: RunSource, trained: RunSource) -> np.ndarray:
        return np.isin(self._read_image_hashes(evaluated, self.split), self._read_image_hashes(trained, "train"))

    def _read_image_hashes(self, source: RunSource, split: Split) -> np.ndarray:
        if (key := (source.fingerprint, split)) not in self._image_hashes:
            self._image_hashes[key] = source.open_shards().read_image_hashes(split)
        return self._image_hashes[key]
