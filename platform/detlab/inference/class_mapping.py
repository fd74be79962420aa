"""Mapping a trained model's classes and a dataset's classes to common labels."""

from dataclasses import dataclass, replace

import numpy as np

from detlab.errors import UsageError
from detlab.inference.loading import TrainedModel
from detlab.metrics.predictions import Predictions
from detlab_pipelines.findings import format_names
from detlab_pipelines.ground_truth import Category, GroundTruth
from detlab_pipelines.name_matching import UNMATCHED, describe_unmatched_classes, match_class_names


@dataclass(frozen=True)
class ClassMapping:
    categories: list[Category]  # the dataset's, merged and dropped as for the model's training
    dataset_labels: np.ndarray  # for each class of the dataset, its index in `categories` or `UNMATCHED`
    model_labels: np.ndarray  # likewise for each class of the model
    notes: list[str]

    @classmethod
    def from_model(cls, model: TrainedModel, dataset_categories: list[Category]) -> ClassMapping:
        """Match the classes by name. Raise UsageError if none matches."""
        model_names = [category.name for category in model.spec.categories]
        trained_names = _list_trained_names(model, [category.name for category in dataset_categories])
        categories_by_name: dict[str, Category] = {}
        for category, name in zip(dataset_categories, trained_names, strict=True):
            if name is not None and (name not in categories_by_name or name == category.name):
                categories_by_name[name] = category.model_copy(update={"name": name})
        names = list(categories_by_name)
        model_labels = np.array(match_class_names(model_names, names))
        if (model_labels == UNMATCHED).all():
            raise UsageError(
                f"The dataset has none of the classes of the model {model.name} ({format_names(model_names, 10)})."
            )
        notes = describe_unmatched_classes(model_names, names, "the model")
        if changes := [
            f"{category.name} is dropped" if name is None else f"{category.name} is {name}"
            for category, name in zip(dataset_categories, trained_names, strict=True)
            if name != category.name
        ]:
            notes.insert(0, f"As in the model's training data, {format_names(changes)}.")
        label_by_name: dict[str | None, int] = {name: label for label, name in enumerate(names)}
        dataset_labels = np.array([label_by_name.get(name, UNMATCHED) for name in trained_names])
        return cls(list(categories_by_name.values()), dataset_labels, model_labels, notes)

    def map_predictions(self, predictions: Predictions) -> Predictions:
        labels = self.model_labels[predictions.labels]
        return replace(predictions, labels=labels).take(labels != UNMATCHED)

    def map_ground_truth(self, ground_truth: GroundTruth) -> GroundTruth:
        labels = self.dataset_labels[ground_truth.labels]
        return replace(ground_truth, labels=labels).take_boxes(labels != UNMATCHED)


def _list_trained_names(model: TrainedModel, names: list[str]) -> list[str | None]:
    """Return `names` after the run's --merge, --keep and --drop, which apply only to classes that the model lacks."""
    mapping = model.record.data.class_mapping if model.record.data else {}
    model_names = [category.name for category in model.spec.categories]
    # A merged class takes the dataset's spelling, if the dataset has that class too.
    spellings = {
        name: names[index]
        for name, index in zip(model_names, match_class_names(model_names, names), strict=True)
        if index != UNMATCHED
    }
    targets = [spellings.get(target or "", target) for target in mapping.values()]
    matched_names = set(spellings.values())
    return [
        name if name in matched_names or index == UNMATCHED else targets[index]
        for name, index in zip(names, match_class_names(names, list(mapping)), strict=True)
    ]
