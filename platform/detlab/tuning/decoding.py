"""Searching a trained run's decoding settings. One forward pass per batch serves many trials."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from detlab.arguments import RunReference
from detlab.config.resolver import Settings, parse_flat_config
from detlab.config.schema import flatten_settings
from detlab.data import Data
from detlab.inference.class_mapping import ClassMapping
from detlab.inference.dataset import fit_detection_limit, iter_shard_batches
from detlab.inference.engine import predict_batch
from detlab.inference.loading import TrainedModel, load_model
from detlab.inference.recorded_data import check_held_out, open_model_dataset
from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import compute_scores
from detlab.models.hardware import get_default_device
from detlab.models.spec import ModelSpec
from detlab.run_store.events import EndEvent, StartEvent, ValidationEvent
from detlab.run_store.info import get_run_name_prefix
from detlab.run_store.lease import check_run_name
from detlab.run_store.storage import get_storage_root
from detlab.tuning.preflight import check_scorable
from detlab.tuning.results import TuneResult, write_search_artifacts
from detlab.tuning.search import Search, SearchOptions, open_search
from detlab.tuning.space import ParameterSpace, SpaceSource, get_decoding_parameters, read_search_space
from detlab.tuning.trial_source import TrialRun
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.shards.dataset import Dataset

DEFAULT_NUM_TRIALS = 20
MAX_DETECTIONS_IN_MEMORY = 20_000_000  # about 0.7 GB. Further trials take another pass over the images.
MAX_TRIALS_PER_PASS = 64  # so that a long search can learn from its earlier trials


def tune_decoding(
    run: RunReference,
    data: Data,
    options: SearchOptions,
    space: SpaceSource | None,
    name: str | None,
    storage: str | Path | None,
    settings: Settings,
) -> TuneResult:
    """Search the decoding settings of `run` on the `val` split of `data`, in this process."""
    check_run_name(name)
    model = load_model(run, get_default_device(), settings, storage)
    dataset = open_model_dataset(model, data, root := get_storage_root(storage))
    check_scorable(dataset)
    classes = ClassMapping.from_model(model, dataset.manifest.categories)
    ground_truth = classes.map_ground_truth(GroundTruth.from_table(dataset.read_ground_truth_table("val")))
    model, limit_notes = fit_detection_limit(model, ground_truth, flatten_settings(settings))
    notes = [*classes.notes, *check_held_out(model, dataset, "val"), *limit_notes]
    config = model.spec.config
    if space is None:
        default_space = ParameterSpace.from_widened_parameters(get_decoding_parameters(config), config.to_flat_dict())
        plan = options.plan_search(default_space, DEFAULT_NUM_TRIALS)
    else:
        custom_space = ParameterSpace.from_parameters(read_search_space(space, config), config.to_flat_dict())
        plan = options.plan_search(custom_space, DEFAULT_NUM_TRIALS)
        sample = {key: value for setting in plan.space.iter_boundary_values() for key, value in setting.items()}
        load_model(run, get_default_device(), {**settings, **sample}, storage)  # rejects keys that need training

    name_prefix = f"{get_run_name_prefix(config)}-decoding"
    extra_params = {"search.run": model.run_id or model.name}
    with open_search(root, name, name_prefix, config, dataset, plan, extra_params) as search:
        source = search.iter_trials()
        detections_per_trial = len(ground_truth) * model.detector.config.detection_limit
        trials_per_pass = min(MAX_TRIALS_PER_PASS, max(1, MAX_DETECTIONS_IN_MEMORY // detections_per_trial))
        while trials := [trial for trial in takewhile(bool, islice(source, trials_per_pass)) if trial]:
            _evaluate_trials(search, trials, model, dataset, ground_truth, notes)
        write_search_artifacts(search, {**settings, **search.get_best_trial().params})
        search.group.finish(search.get_best_trial())
    return TuneResult.from_search(search)


def _evaluate_trials(
    search: Search,
    trials: Sequence[TrialRun],
    model: TrainedModel,
    dataset: Dataset,
    ground_truth: GroundTruth,
    notes: list[str],
) -> None:
    """Score `trials` and record each as a finished run, in one pass per combination of TTA views and precision."""
    categories = ClassMapping.from_model(model, dataset.manifest.categories).categories
    specs_by_pass: dict[Any, dict[TrialRun, ModelSpec]] = defaultdict(dict)
    for trial in trials:
        spec = model.spec.model_copy(update={"config": parse_flat_config(trial.config)})
        specs_by_pass[spec.get_test_scales(), spec.config.test.flip, spec.config.precision][trial] = spec
    for specs in specs_by_pass.values():
        trial_predictions = predict_with_specs(model, [*specs.values()], dataset)
        for (trial, spec), predictions in zip(specs.items(), trial_predictions, strict=True):
            max_detections = spec.config.detector_config.detection_limit
            scores = compute_scores(ground_truth, predictions, categories, spec.config.metric, max_detections)
            scores = replace(scores, notes=notes + scores.notes)
            validation = ValidationEvent(step=0, epoch=0, images=len(ground_truth), best=True, **vars(scores))
            writer = trial.run.open_writer()
            writer.append(StartEvent(step=0, steps=0, config=trial.config, facts={}, notes=dataset.manifest.notes))
            writer.append(validation)
            writer.append(EndEvent(status="finished"))
            trial.on_validated(validation)
            search.group.on_ended(trial)


def predict_with_specs(model: TrainedModel, specs: Sequence[ModelSpec], dataset: Dataset) -> list[Predictions]:
    """Return the predictions on `val` for each of `specs`, which must have the same TTA views and precision."""
    detector, configs = model.detector, [spec.config.detector_config for spec in specs]
    batches_by_spec: list[list[Predictions]] = [[] for _ in specs]
    for batch in iter_shard_batches(specs[0].build_eval_batcher(detector.images_seen.device), dataset, "val"):
        # A tensor hashes by identity, so the cache runs the network once per view.
        detector.forward = cache(detector.forward)  # type: ignore[method-assign]
        for spec_batches, config in zip(batches_by_spec, configs, strict=True):
            detector.config = config
            spec_batches.append(predict_batch(detector, batch, specs[0].config.precision))
        del detector.forward
    classes = ClassMapping.from_model(model, dataset.manifest.categories)
    return [classes.map_predictions(Predictions.concatenate(batches)) for batches in batches_by_spec]
