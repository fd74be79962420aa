"""`detlab.evaluate`: scoring a checkpoint or a COCO results file against ground truth."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from detlab.arguments import RunReference
from detlab.data import Data
from detlab.errors import UsageError
from detlab.metrics.coco_results import encode_results
from detlab.metrics.results_join import read_results
from detlab.metrics.scores import Metric, compute_scores
from detlab.metrics.thresholds import BestF1, find_best_thresholds
from detlab.outputs import reserve_output_files
from detlab_pipelines.checks.annotations import read_annotations
from detlab_pipelines.ground_truth import Split
from detlab_pipelines.source import Source


@dataclass(frozen=True)
class EvaluationResult:
    name: str
    run_id: str | None
    metric: Metric
    images: int
    metrics: dict[str, float]
    per_class: dict[str, float]
    thresholds: dict[str, BestF1]
    notes: list[str]


def evaluate(
    run: RunReference | None = None,
    *,
    data: Data | None = None,
    predictions: str | Path | None = None,
    split: Split | None = None,
    metric: Metric | None = None,
    out: str | Path | None = None,
    save_thresholds: str | Path | None = None,
    batch_size: int | None = None,
    storage: str | Path | None = None,
    settings: dict[str, Any] | None = None,
) -> EvaluationResult:
    """Evaluate a run's best checkpoint, or a COCO results file, on one split of a dataset.

    Args:
        run: A run's name, MLflow id, checkpoint path or result, or a `models:/` URI.
        data: The dataset: one or more paths, a shard directory or a `Source`. Defaults to the data of `run`, whose
            recorded data options apply unless a `Source` sets them.
        predictions: COCO results file to evaluate instead of `run`.
        split: The split to evaluate on. Defaults to `val`.
        metric: Evaluation protocol. Defaults to the one that `run` was validated with, or `coco` for `predictions`.
        out: Output path for the detections of `run`, as a COCO results file.
        save_thresholds: Output path for each class's best-F1 confidence threshold, as JSON that `predict` accepts.
        batch_size: Images per batch, which affects only speed and memory.
        storage: Root directory or URI of shards and runs. Defaults to `$DETLAB_STORAGE`, then `$DETLAB_HOME`.
        settings: Overrides of test-time augmentation and decoding settings, by dotted key.
            With `predictions`, only `detector.max_detections` is allowed; by default all detections are scored.

    Returns:
        The overall and per-class metrics, and each class's best-F1 operating point.

    Raises:
        UsageError: If `run` was trained on the images of a `val` or `test` split.
    """
    if (run is None) == (predictions is None):
        raise UsageError("Specify either a run or --predictions FILE, but not both.")
    for option, value, choices in (("split", split, get_args(Split)), ("metric", metric, get_args(Metric))):
        if value not in (None, *choices):
            raise UsageError(f"--{option} {value}: choose from {', '.join(choices)}.")
    results_file, thresholds_file = reserve_output_files("evaluate", out=out, save_thresholds=save_thresholds)

    if run is None:
        assert predictions is not None
        name, run_id, metric = str(predictions), None, metric or "coco"
        other_settings = dict(settings or {})
        max_detections = other_settings.pop("detector.max_detections", None)
        is_valid_limit = max_detections is None or (type(max_detections) is int and max_detections >= 1)
        if other_settings or out or not is_valid_limit:
            raise UsageError(
                "--predictions does not support --out, and its only setting is detector.max_detections=N, "
                "an integer of at least 1."
            )
        if data is None:
            raise UsageError("--predictions requires --data PATH.")
        annotations = read_annotations(Source.from_data(data), split)
        categories = annotations.categories
        ground_truth, detections, join_notes = read_results(
            predictions, annotations.ground_truth, categories, annotations.class_mapping
        )
        notes = annotations.notes + join_notes
    else:
        from detlab.inference.dataset import predict_split  # imports torch, which scoring a file does not need

        model, categories, ground_truth, detections, notes = predict_split(
            run, data, split or "val", settings, storage, batch_size
        )
        name, run_id = model.name, model.run_id
        metric, max_detections = metric or model.spec.config.metric, model.detector.config.detection_limit
        if results_file:
            results_file.write_bytes(encode_results(detections, ground_truth.image_ids, categories, ground_truth.files))
    scores = compute_scores(ground_truth, detections, categories, metric, max_detections)
    best_f1 = find_best_thresholds(ground_truth, detections, categories)
    if thresholds_file:
        score_thresholds = {class_name: point.threshold for class_name, point in best_f1.items()}
        content = json.dumps(score_thresholds, indent=2, ensure_ascii=False)
        thresholds_file.write_bytes(content.encode())
    return EvaluationResult(
        name, run_id, metric, len(ground_truth), scores.metrics, scores.per_class, best_f1, notes + scores.notes
    )
