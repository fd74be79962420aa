"""Train, tune and compare object detectors on Ray.

Each function is imported lazily, since importing torch alone takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# MLflow puts a registered model's copy of all three packages first on `sys.path`. Importing the other two now keeps a
# process from mixing this release with the model's.
import detlab_detectors  # noqa: F401
import detlab_pipelines  # noqa: F401

if TYPE_CHECKING:
    from detlab import cluster as cluster
    from detlab import data as data
    from detlab import jobs as jobs
    from detlab.api.compare import compare as compare
    from detlab.api.demo import demo as demo
    from detlab.api.detectors import detectors as detectors
    from detlab.api.evaluate import evaluate as evaluate
    from detlab.api.export import export as export
    from detlab.api.inspect import inspect as inspect
    from detlab.api.predict import predict as predict
    from detlab.api.register import register as register
    from detlab.api.runs import runs as runs
    from detlab.api.study import study as study
    from detlab.api.train import train as train
    from detlab.api.tune import tune as tune
    from detlab.api.ui import ui as ui
    from detlab.inference.predictor import load as load
    from detlab.submission.api import submit as submit

_FUNCTION_MODULES = {
    "compare": "api.compare",
    "demo": "api.demo",
    "detectors": "api.detectors",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "inspect": "api.inspect",
    "load": "inference.predictor",
    "predict": "api.predict",
    "register": "api.register",
    "runs": "api.runs",
    "study": "api.study",
    "submit": "submission.api",
    "train": "api.train",
    "tune": "api.tune",
    "ui": "api.ui",
}
_SUBMODULES = ("cluster", "data", "jobs")
__all__ = [*_SUBMODULES, *_FUNCTION_MODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"detlab.{name}")
    if name in _FUNCTION_MODULES:
        return getattr(import_module(f"detlab.{_FUNCTION_MODULES[name]}"), name)
    raise AttributeError(f"module 'detlab' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
