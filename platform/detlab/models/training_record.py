"""What a checkpoint records about its training: the data, the command and the confidence thresholds."""

from dataclasses import dataclass, field

import numpy as np

from detlab.run_store.data_record import DataRecord


@dataclass(frozen=True)
class TrainingRecord:
    """The defaults describe a checkpoint of release 0.1.0, which records nothing."""

    data: DataRecord | None = None
    command: str | None = None
    thresholds: dict[str, float] = field(default_factory=dict)  # best F1 on val, for the classes with a true positive
    overall_threshold: float | None = None  # best F1 on val with one threshold for all classes
    # The sorted uint64 content hashes of the training images, including those of an `init` checkpoint.
    image_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64), repr=False, compare=False)

    def find_training_images(self, image_hashes: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the `image_hashes` that the weights were trained on."""
        return np.isin(image_hashes, self.image_hashes)
