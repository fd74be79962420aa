"""Validating a command before anything is uploaded, and finding the user code that it needs."""

import sys
from pathlib import Path

from detlab.cli.data_options import parse_source
from detlab.errors import UsageError
from detlab.submission.command import Command
from detlab_pipelines.source import Source

DATA_OPTIONS = [name for name in Source.model_fields if name != "paths"]


def is_local_path(path: str) -> bool:
    """Whether `path` refers to this machine. A URI does not, nor does an absolute path that is missing locally."""
    if "://" in path:
        return False
    if Path(path).expanduser().exists():
        return True
    if is_relative_path(path):
        raise UsageError(f"{path} does not exist locally. A path on the cluster must be absolute, or a URI.")
    return False


def get_local_source(command: Command) -> Source | None:
    if "data" not in command.options:
        return None
    source = parse_source(command.options["data"], {name: command.options.get(name) for name in DATA_OPTIONS})
    is_local = [is_local_path(path) for path in (*source.paths, *source.images)]
    if any(is_local) != all(is_local):
        raise UsageError("--data mixes local and remote paths. They must be all local or all remote.")
    return source if all(is_local) else None


def check_command(command: Command) -> list[Path]:
    """Validate `command`, and return the modules and packages of its user-defined detectors and transforms."""
    options, verb = command.options, command.verb
    has_local_predictions = "predictions" in options and is_local_path(str(options["predictions"]))
    if (get_local_source(command) and verb == "data") or has_local_predictions:
        raise UsageError(f"This `{' '.join(command.verbs)}` only reads local files. Run it without `submit`.")
    for name in ("storage", "out") if verb == "data" else ("storage",):
        if name in options and is_relative_path(str(options[name])):
            raise UsageError(f"--{name} {options[name]}: expected a URI, or an absolute path on the cluster.")

    if verb in ("train", "inspect", "study") or (verb == "tune" and "run" not in options):
        names = _check_training_command(command)
    else:
        names = command.targets if verb == "detectors" else [command.settings.get("detector.name", "")]
        _import_detectors([name for name in names if ":" in str(name)])
    return sorted({file for name in names if ":" in str(name) for file in _find_user_modules(name)})


def is_relative_path(path: str) -> bool:
    return "://" not in path and not path.startswith(("/", "~"))


def _check_training_command(command: Command) -> list[str]:
    """Validate a command that trains or inspects, and import its detectors and transforms. Return their names."""
    from detlab.api.tune import NO_SEARCH_TARGET_MESSAGE
    from detlab.run_store.lease import check_run_name
    from detlab.training.preflight import check_batch, resolve_train_config
    from detlab.tuning.search import SearchOptions
    from detlab.tuning.space import read_search_space
    from detlab.tuning.study_config import read_shared_settings, resolve_entries
    from detlab_pipelines.batching.custom_transform import import_transform

    options, targets = command.options, command.targets
    recipe, file = options.get("recipe", "default"), options.get("config")
    check_run_name(options.get("name"))
    if command.verb == "study":
        configs = list(resolve_entries(targets, recipe, read_shared_settings(file, command.settings)).values())
    elif len(targets) > 1:
        raise UsageError(f"'{targets[1]}' should be KEY=VALUE with no spaces, such as epochs=12.")
    elif not (targets or file):
        raise UsageError(NO_SEARCH_TARGET_MESSAGE)
    else:
        configs = [resolve_train_config(next(iter(targets), None), recipe, file, command.settings)]
    for config in configs:
        check_batch(config, options.get("workers", 1))
    if command.verb == "tune":
        SearchOptions(options.get("trials"), options.get("minutes"))
        if "space" in options:
            read_search_space(options["space"], configs[0])
    transforms = [config.augment.transform for config in configs if config.augment.transform]
    for name in transforms:
        import_transform(name)
    return [config.detector_name for config in configs] + transforms


def _import_detectors(names: list[str]) -> None:
    for name in names:
        from detlab_detectors.catalogue import get_detector_class  # imports torch

        get_detector_class(name)


def _find_user_modules(reference: str) -> list[Path]:
    """Return the imported module or package of `reference`, `module:name`, and those in the same directory.

    Packages installed by pip are excluded: every node must install them.
    """
    module_paths = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and name != "__main__" and (spec := getattr(module, "__spec__", None)):
            module_paths[name] = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    module_path = module_paths.get(reference.partition(":")[0].partition(".")[0])
    if module_path is None:
        raise UsageError(f"{reference} cannot be uploaded. Define it in an importable module, and name that module.")
    if module_path.parent.name in ("site-packages", "dist-packages"):
        return []
    return [path for path in module_paths.values() if path.parent == module_path.parent]
