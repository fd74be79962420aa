"""Initializing a detector from the checkpoint of another run."""

from dataclasses import replace

from detlab.errors import UsageError
from detlab.models.checkpoint import Checkpoint
from detlab.models.spec import ModelSpec
from detlab_detectors.contract import AnyDetector
from detlab_pipelines.findings import format_names
from detlab_pipelines.name_matching import match_class_names

# These keys can change what a network computes even if all of its tensors are in the checkpoint.
NETWORK_KEYS = ("backbone", "feature_norm")


def load_initial_weights(source: Checkpoint, spec: ModelSpec, detector: AnyDetector) -> str:
    """Load the weights of `source` that keep their meaning in `detector`, and return a note on what was loaded."""
    source_config, config = source.spec.config.to_flat_dict(), spec.config.to_flat_dict()
    state = {name: tensor for name, tensor in detector.state_dict().items() if name != "images_seen"}
    mismatched_layers = {
        _get_layer_name(name)
        for name, tensor in state.items()
        if name not in source.weights or source.weights[name].shape != tensor.shape
    }
    has_unused_layers = any(name not in state for name in source.weights if name != "images_seen")
    source_classes, classes = ([category.name for category in each.categories] for each in (source.spec, spec))
    source_labels = match_class_names(classes, source_classes)
    same_classes = source_labels == list(range(len(source_classes)))
    class_layers = _find_class_dependent_layers(spec, detector) if mismatched_layers or not same_classes else set()
    same_network = all(source_config[key] == config[key] for key in ("detector.name", *NETWORK_KEYS))
    if mismatched_layers - class_layers or has_unused_layers or not same_network:
        raise UsageError(
            f"init={config['init']} has a different architecture. "
            f"It was trained with {_describe_architecture_differences(source.spec, spec)}."
        )

    # A different number of anchors changes the shapes of the same output layers as a different number of classes.
    skipped_layers = mismatched_layers if same_classes else class_layers
    loaded = {name: source.weights[name] for name in state if _get_layer_name(name) not in skipped_layers}
    detector.load_state_dict(loaded, strict=False)
    note = f"Started from {config['init']}: {len(loaded):,} of {len(state):,} tensors were loaded."
    if not skipped_layers:
        return note
    reason = "The shapes differ" if same_classes else "The classes differ"
    return f"{note} {reason}, so these layers are reinitialized: {format_names(sorted(skipped_layers))}."


def _find_class_dependent_layers(spec: ModelSpec, detector: AnyDetector) -> set[str]:
    """Return the layers whose shapes change with one more class, so that no detector has to declare them."""
    setup = replace(spec.setup, pretrained=False, num_classes=spec.setup.num_classes + 1)
    extended_state = type(detector)(detector.config, setup).state_dict()
    return {
        _get_layer_name(name)
        for name, tensor in detector.state_dict().items()
        if tensor.shape != extended_state[name].shape
    }


def _describe_architecture_differences(source: ModelSpec, spec: ModelSpec) -> str:
    """Format the values in `source` of the architecture settings that differ from `spec`."""
    source_config, config = source.config.to_flat_dict(), spec.config.to_flat_dict()
    config_class = spec.config.detector_class.Config
    if source_config["detector.name"] != config["detector.name"]:
        return f"the detector {source_config['detector.name']}"
    shape_keys = [f"detector.{name}" for name in config_class.model_fields if config_class.get_kind(name) == "shape"]
    keys = [*NETWORK_KEYS, *shape_keys]
    if spec.needs.fixed_size:
        keys.append("image_size")
    differences = [f"{key}={source_config.get(key)}" for key in keys if source_config.get(key) != config[key]]
    return " ".join(differences) or "a different implementation of the detector"


def _get_layer_name(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0] or tensor_name
