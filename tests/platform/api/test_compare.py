import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import detlab
from detlab.errors import UsageError
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from detlab.tracking.queries import find_run
from tests.platform.comparison.simulated import (
    SPECIAL_CHARACTER_NAMES,
    create_tracked_run,
    simulate_detections,
    simulate_ground_truth,
)

RNG = np.random.default_rng(0)
VAL, TEST = simulate_ground_truth(RNG, 60, classes=4), simulate_ground_truth(RNG, 40, classes=4)
GOOD_DETECTIONS, OTHER_GOOD_DETECTIONS, POOR_DETECTIONS = (
    simulate_detections(RNG, VAL, skill) for skill in (2, 2, 0.7)
)


@pytest.fixture(scope="module", autouse=True)
def good_run():
    other_config = {"detector.name": "ssd", "detector.boxes": 6, "backbone": "vgg16", "epochs": 9, "test.flip": True}
    create_tracked_run(
        "poor", VAL, POOR_DETECTIONS, config=other_config, notes=["Extreme points are approximated by midpoints."]
    )
    return create_tracked_run("good", VAL, GOOD_DETECTIONS)


def test_compare_large_difference_is_significant_and_lists_confounds():
    result = detlab.compare("poor", "good")
    [pair], logged_metrics = result.pairs, {name: find_run(name).metrics for name in ("good", "poor")}
    assert (pair.a, pair.b, pair.significant, pair.covers) == ("good", "poor", True, "images")
    assert 0 < pair.low < pair.delta == logged_metrics["good"]["ap"] - logged_metrics["poor"]["ap"] < pair.high
    assert pair.confounds == [
        "backbone: resnet18 against vgg16",
        "schedule: 2 epochs against 9 epochs",
        "test augmentation: not flipped against flipped",
        "extreme points approximated: ssd learned from boxes, not masks",
    ]
    assert list(result.entries[0].settings) == ["detector.name", "backbone", "epochs", "test.flip"]
    assert result.entries[0].metrics["ap_small"] == logged_metrics["good"]["ap_small"]
    assert result.verdict[0].startswith("good scores best")
    assert "seed variance is not covered" in result.verdict[2]
    assert "optimistically biased" in result.verdict[-1]


def test_compare_confounds_use_note_kind_not_text():
    create_tracked_run(
        "reworded",
        VAL,
        POOR_DETECTIONS,
        config={"epochs": 9},
        notes=["No masks."],
        note_kinds=["approximated_extremes"],
    )
    result = detlab.compare("reworded", "good")
    assert result.pairs[0].confound_kinds == ["schedule", "extreme points approximated"]
    assert "Confounds: schedule, extreme points approximated." in result.verdict[3]


def test_compare_permuted_images_and_classes_gives_zero_difference():
    order = np.random.default_rng(1).permutation(len(VAL))
    ground_truth = VAL.take(order)
    detections = replace(
        GOOD_DETECTIONS, image_index=np.argsort(order)[GOOD_DETECTIONS.image_index], labels=4 - GOOD_DETECTIONS.labels
    )
    create_tracked_run(
        "permuted",
        replace(ground_truth, labels=4 - ground_truth.labels),
        detections,
        ["unseen", *SPECIAL_CHARACTER_NAMES[::-1]],
        fingerprint="e" * 32,
    )
    result = detlab.compare("permuted", "good")
    [pair] = result.pairs
    assert (pair.delta, pair.low, pair.high, pair.significant) == (0, 0, 0, False)
    assert pair.confounds == ["training data: fingerprint eeeeeeee against fingerprint ffffffff"]
    assert result.runs[0].per_class == result.runs[1].per_class
    assert list(result.objects) == SPECIAL_CHARACTER_NAMES


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("other-images", {"files": [f"{index}.jpg" for index in range(2, 62)]}, "contain different images"),
        ("other-boxes", {"boxes": VAL.boxes + 1}, "differ in their boxes"),
        ("other-labels", {"labels": 3 - VAL.labels}, "differ in their boxes or classes"),
    ],
)
def test_compare_different_ground_truth_is_rejected(name, changes, message):
    create_tracked_run(name, replace(VAL, **changes), GOOD_DETECTIONS)
    with pytest.raises(UsageError, match=f"cannot be ranked: their val splits {message}"):
        detlab.compare("good", name)


def test_compare_groups_distinct_seeds_but_not_repeated_seed():
    create_tracked_run("good-1", VAL, OTHER_GOOD_DETECTIONS, config={"seed": 1})
    create_tracked_run("good-rerun", VAL, GOOD_DETECTIONS)
    result = detlab.compare("good", "good-1", "good-rerun", "poor", "good")
    entries = {entry.name: entry for entry in result.entries}
    runs = {name: entry.runs for name, entry in entries.items()}
    assert runs == {"fcos": ["good", "good-1"], "good-rerun": ["good-rerun"], "poor": ["poor"]}
    scores = [find_run(name).metrics["ap"] for name in runs["fcos"]]
    assert (entries["fcos"].metrics["ap"], entries["fcos"].spread) == pytest.approx(
        (np.mean(scores), np.std(scores, ddof=1))
    )
    assert {pair.covers for pair in result.pairs if "fcos" in (pair.a, pair.b)} == {"images and one side's seeds"}
    assert "seed variance is not covered for" in result.verdict[2]

    same_config = detlab.compare("good", "good-1")
    assert (len(same_config.pairs), same_config.notes) == (
        1,
        ["These runs share one config, so their differences are training variance."],
    )


def test_compare_study_ranks_entries_on_test_split():
    rng = np.random.default_rng(2)
    create_tracked_run("entry-study", VAL, None, kind="study")
    for entry, skill, val_detections in (("strong", 2, POOR_DETECTIONS), ("weak", 0.7, GOOD_DETECTIONS)):
        for seed in (1, 2):
            test = TEST, simulate_detections(rng, TEST, skill)
            create_tracked_run(
                f"entry-study-{entry}{seed}",
                VAL,
                val_detections,
                config={"seed": seed},
                test=test,
                parent="entry-study",
                entry=entry,
            )
    create_tracked_run("entry-study-weak3", VAL, None, status="diverged", parent="entry-study", entry="weak")
    create_tracked_run("entry-study-trial", VAL, GOOD_DETECTIONS, parent="entry-study")
    result = detlab.compare("entry-study")
    assert (result.split, result.images, len(result.runs)) == ("test", 40, 4)
    assert [(pair.a, pair.b, pair.covers) for pair in result.pairs] == [("strong", "weak", "images and seeds")]
    assert result.verdict[-1] == "Excluded from entry-study: entry-study-weak3 (diverged)."
    assert "test split" in result.verdict[-2]

    mixed = detlab.compare("entry-study", "poor")
    assert (mixed.split, mixed.entries[0].name) == ("val", "weak")
    with pytest.raises(UsageError, match=r"'entry-study-weak3' \(diverged\) has no finished training"):
        detlab.compare("entry-study-weak3", "good")


def test_compare_unconfirmed_search_ranks_finished_trials():
    create_tracked_run("unconfirmed", VAL, None, kind="search")
    for index, (detections, status) in enumerate(
        [(POOR_DETECTIONS, "finished"), (GOOD_DETECTIONS, "finished"), (OTHER_GOOD_DETECTIONS, "stopped early")]
    ):
        create_tracked_run(
            f"unconfirmed-t{index}",
            VAL,
            detections,
            config={"lr": index, "metric": "voc07"},
            status=status,
            parent="unconfirmed",
        )
    result = detlab.compare("unconfirmed")
    assert [(entry.name, entry.settings) for entry in result.entries] == [
        ("unconfirmed-t1", {"lr": 1}),
        ("unconfirmed-t0", {"lr": 0}),
    ]
    assert (result.headline, result.entries[1].metrics["ap50"]) == ("ap50", find_run("unconfirmed-t0").metrics["ap50"])
    assert detlab.compare("unconfirmed-t0", "good").metric == "coco"


def test_compare_accepts_run_id_or_checkpoint_path(good_run, tmp_path):
    result = detlab.compare(str(good_run / BEST_CHECKPOINT_FILE), find_run("poor").run_id)
    assert [run.name for run in result.runs] == ["good", "poor"]
    assert detlab.compare(str(good_run.location)).pairs == []
    for reference, message in [
        (good_run / LAST_CHECKPOINT_FILE, "detections of best"),
        (tmp_path / BEST_CHECKPOINT_FILE, "neither"),
        ("goood", "mean 'good'"),
    ]:
        with pytest.raises(UsageError, match=message):
            detlab.compare(str(reference))
    with pytest.raises(UsageError, match="is a directory"):
        detlab.compare("good", html=tmp_path)


def test_compare_accepts_result_objects(good_run):
    result = detlab.compare("good", "poor")
    assert detlab.compare(*result.runs).pairs == result.pairs
    with pytest.raises(UsageError, match="not a list"):
        detlab.compare(["good", "poor"])


@pytest.mark.slow
def test_compare_command_without_torch_prints_json(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from detlab.cli.main import main; main()"
    arguments = ["compare", "good", "poor", "--json", "--html", tmp_path / "a.html", "--csv", tmp_path / "a.csv"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    document = json.loads(process.stdout)
    assert [run["name"] for run in document["runs"]] == ["good", "poor"]
    assert document["pairs"][0].keys() >= {"a", "b", "delta", "low", "high", "significant", "confounds"}
    assert sorted(file.name for file in tmp_path.iterdir()) == [".detlab-outputs", "a.csv", "a.html"]
