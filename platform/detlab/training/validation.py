"""Distributed validation: each rank predicts its subset of the val split, and rank 0 computes the metrics."""

import math
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

from detlab.config.schema import Precision
from detlab.distributed import DistributedContext
from detlab.inference.engine import InferenceEngine
from detlab.inference.profiler import count_flops
from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import Scores, compute_scores
from detlab.models.checkpoint import copy_to_cpu
from detlab.models.spec import ModelSpec
from detlab_detectors.contract import AnyDetector
from detlab_pipelines.batching.eval_batcher import EvalBatch
from detlab_pipelines.ground_truth import GroundTruth


class ValidationResult(NamedTuple):
    weights: dict[str, Tensor]  # a copy, because training may continue during scoring
    predictions: Predictions
    scores: Future[Scores]


def get_validation_batch_size(spec: ModelSpec, dist_context: DistributedContext) -> int:
    """Return twice the training microbatch size. Inference at that size still needs less memory than training."""
    return 2 * math.ceil(spec.config.batch_size / (dist_context.rank_info.world_size * spec.config.accumulate))


class Validator:
    def __init__(
        self,
        spec: ModelSpec,
        detector: AnyDetector,
        dist_context: DistributedContext,
        ground_truth: GroundTruth | None,
        precision: Precision,
    ) -> None:
        """Only rank 0 passes `ground_truth`, and only rank 0 stores the `latest` validation."""
        self.spec, self.dist_context, self.ground_truth = spec, dist_context, ground_truth
        self.engine = InferenceEngine(
            spec.with_settings(precision=precision), detector, get_validation_batch_size(spec, dist_context)
        )
        self.gflops: float | None = None  # of one image
        self.latest: ValidationResult | None = None

    def predict(self, batches: Iterable[EvalBatch]) -> None:
        """Predict `batches`, gather the predictions on rank 0, and start scoring them in a background thread."""
        detector, config = self.engine.detector, self.spec.config
        was_training = detector.training
        detector.eval()
        # Ranks have different numbers of batches, so no collective may run until all batches are done.
        local_results = [(batch.indices, self._predict_batch(batch)) for batch in batches]
        detector.train(was_training)
        results = [result for rank_results in self.dist_context.gather(local_results) for result in rank_results]
        if self.ground_truth is not None:
            image_indices = sorted(index for indices, _ in results for index in indices)
            assert image_indices == list(range(len(self.ground_truth))), "each val image must be predicted exactly once"
            all_predictions = Predictions.concatenate([predictions for _, predictions in results])
            max_detections = detector.config.max_detections
            executor = ThreadPoolExecutor(1, "scoring")
            scores = executor.submit(
                compute_scores, self.ground_truth, all_predictions, self.spec.categories, config.metric, max_detections
            )
            executor.shutdown(wait=False)
            self.latest = ValidationResult(copy_to_cpu(detector.state_dict()), all_predictions, scores)

    def _predict_batch(self, batch: EvalBatch) -> Predictions:
        if self.gflops is None:
            self.gflops = count_flops(self.engine.detector, batch) / 1e9
        return self.engine(batch)

    def get_scores(self) -> Scores:
        """Wait for the scores of the latest validation, and return them on every rank."""
        scores = self.dist_context.broadcast_object(self.latest.scores.result() if self.latest else None)
        assert scores is not None
        return scores
