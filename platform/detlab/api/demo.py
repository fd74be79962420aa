"""`detlab.demo`: an end-to-end example on synthetic data."""

from dataclasses import dataclass

from detlab.api.compare import Comparison, compare
from detlab.api.train import TrainResult, train
from detlab.api.tune import TuneResult, tune
from detlab.console import print_status
from detlab.environment import get_home_directory
from detlab.run_store.directory import VISUALIZATION_FILE
from detlab.runtime.session import open_ray_session
from detlab_pipelines.synthetic import WIDTH, write_shapes

# A small, randomly initialized network, so that nothing is downloaded.
DEMO_SETTINGS = {
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": WIDTH,
    "batch_size": 8,
    "epochs": 3,
    "lr": 0.004,
}


@dataclass(frozen=True)
class DemoResult:
    runs: list[TrainResult]
    search: TuneResult
    comparison: Comparison
    pictures: list[str]  # paths of the detection visualizations, one per run


def demo() -> DemoResult:
    """Train two detectors, run a small hyperparameter search and compare them, offline on synthetic images.

    Returns:
        The results of the training runs, the search and the comparison, and the paths of the visualizations.
    """
    data = write_shapes(get_home_directory() / "demo-data")
    with open_ray_session():
        print_status("Training two detectors", "bold")
        runs = [train(name, data, workers=1, settings=DEMO_SETTINGS) for name in ("fcos", "centernet")]
        print_status("Tuning CenterNet's Gaussian radius, loss weights and learning rate", "bold")
        search = tune("centernet", data, trials=4, confirm=0, settings=DEMO_SETTINGS)
    comparison = compare(*runs, search.best)
    return DemoResult(runs, search, comparison, [f"{run.folder}/{VISUALIZATION_FILE}" for run in runs])
