import json
import shutil

import numpy as np
import pytest

import detlab
from detlab_pipelines.ground_truth import GroundTruth
from tests.platform.comparison.simulated import SPECIAL_CHARACTER_NAMES, create_tracked_run, simulate_detections
from tests.platform.runs import prepare_shards


@pytest.fixture(scope="package")
def special_name_shards(shapes, tmp_path_factory):
    directory = shutil.copytree(shapes, tmp_path_factory.mktemp("special-names") / "source")
    for file in directory.glob("annotations/*.json"):
        content = json.loads(file.read_text())
        content["categories"] = [{"id": id, "name": name} for id, name in enumerate(SPECIAL_CHARACTER_NAMES, 1)]
        for index, annotation in enumerate(content["annotations"]):
            annotation["category_id"] = 1 + index % len(SPECIAL_CHARACTER_NAMES)
            del annotation["segmentation"]  # so that extreme points have to be approximated
        file.write_text(json.dumps(content))
    return prepare_shards(directory, directory.with_name("shards"))


@pytest.fixture(scope="package")
def report(special_name_shards, tmp_path_factory):
    """A comparison with special characters in class, entry and setting names: (result, HTML path, CSV path)."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("report")
    manifest = special_name_shards.manifest
    ground_truth = GroundTruth.from_table(special_name_shards.read_ground_truth_table("val"))
    run_info = {"data": str(special_name_shards.folder), "fingerprint": manifest.fingerprint}
    classes = [category.name for category in manifest.categories]
    create_tracked_run("special", ground_truth, None, kind="study")
    for index, name in enumerate(SPECIAL_CHARACTER_NAMES):
        predictions = simulate_detections(rng, ground_truth, 0.8 - index / 8)
        config = {"backbone": name, "frozen_stages": index - 1}
        create_tracked_run(
            f"special-{index}",
            ground_truth,
            predictions,
            classes,
            config,
            notes=[name],
            parent="special",
            entry=name,
            **run_info,
        )
    html_path, csv_path = directory / "report.html", directory / "table.csv"
    return detlab.compare("special", html=html_path, csv=csv_path), html_path, csv_path
