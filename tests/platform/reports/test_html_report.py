import base64
import io
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from lxml import html
from PIL import Image

import detlab
from detlab.cli.compare import print_comparison
from detlab.cli.output import console
from detlab.metrics.predictions import Predictions
from detlab.reports.html_report import _build_confusion_matrix
from detlab.tracking.queries import fetch_artifact, find_run, list_artifact_names
from detlab_pipelines.images import decode_upright_rgb
from tests.platform.comparison.simulated import SPECIAL_CHARACTER_NAMES, create_tracked_run, simulate_ground_truth
from tests.platform.runs import train_locally

SECTIONS = "verdict accuracy differences compute learning cost classes precision errors confusion worst settings"
# Runs in a parent page, because the report's Content-Security-Policy blocks scripts.
PROBE_PAGE = """<meta charset="utf-8"><iframe src="report.html" width="%d" height="900" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    verdictEnd: page.querySelector('h1').getBoundingClientRect().bottom,
    heights: all('figure svg').map(plot => plot.getBoundingClientRect().height),
    labels: all('#compute text').filter(text => text.getBBox().width).map(text => text.textContent),
    classes: all('#classes tbody th').map(cell => cell.innerText),
    active: all('img, script, [onerror]').length,
    fetched: this.contentWindow.performance.getEntriesByType('resource').length,
  })"></iframe>"""


def get_texts(page, path):
    return [element.text_content().strip() for element in page.xpath(path)]


def test_report_has_all_sections_and_escapes_names(report):
    result, file, _ = report
    page = html.parse(file).getroot()
    assert page.xpath("//section/@id")[:12] == SECTIONS.split()
    assert get_texts(page, "//h1") == result.verdict[:1]
    assert not page.xpath("//img | //script | //link | //*[@onerror] | //*[@src]")
    assert all(link.startswith(("#", "data:")) for link in page.xpath("//@*[contains(name(), 'href')]"))
    paths = {"classes": "tbody//th", "compute": "text", "precision": "figcaption", "confusion": "th", "notes": "li"}
    for section, path in paths.items():
        assert set(get_texts(page, f"//*[@id='{section}']//{path}")) >= set(SPECIAL_CHARACTER_NAMES), section
    expected_aps = [f"{entry.metrics['ap']:.3f}" for entry in result.entries]
    assert get_texts(page, "//*[@id='accuracy']//tbody/tr/td[2]") == expected_aps


def test_report_worst_images_match_their_file_names(report, special_name_shards):
    rows = special_name_shards.read("val", np.arange(special_name_shards.manifest.splits["val"].images)).to_pylist()
    examples = html.parse(report[1]).xpath("//*[@class='example']")
    assert len(examples) == 4
    for example in examples:
        [row] = (row for row in rows if row["file"] == get_texts(example, ".//b")[0])
        thumbnail = Image.open(io.BytesIO(base64.b64decode(example.xpath(".//image/@href")[0].partition(",")[2])))
        assert np.abs(np.asarray(thumbnail, float) - decode_upright_rgb(row["image"])).mean() < 5
        for panel in example[1:]:
            assert len(panel.xpath(".//g[@class='tp' or @class='fn']")) == len(row["boxes"])


def test_report_is_logged_to_mlflow(report, tmp_path):
    study = find_run("special")
    [name] = (name for name in list_artifact_names(study) if name.endswith(".html"))
    assert fetch_artifact(study, name, tmp_path).read_bytes() == report[1].read_bytes()


def test_print_comparison_prints_special_characters_verbatim(report):
    with console.capture() as capture:
        print_comparison(report[0])
    classes = capture.get().partition("AP by class")[2].partition("Accuracy")[0].splitlines()
    assert all(any(line.startswith(name) for line in classes) for name in SPECIAL_CHARACTER_NAMES)
    assert report[0].verdict[0] in capture.get()


def test_report_without_detections_or_shards_draws_false_negatives(tmp_path):
    create_tracked_run(
        "no-detections", simulate_ground_truth(np.random.default_rng(0), 3, classes=1), Predictions.concatenate([])
    )
    assert detlab.compare("no-detections", html=tmp_path / "page.html").entries[0].metrics["ap"] == 0
    page = html.parse(tmp_path / "page.html")
    assert "are not accessible" in get_texts(page, "//*[@id='worst']/p")[0]
    assert len(page.xpath("//g[@class='fn']")) == len(page.xpath("//g[@class='gt']")) > 0


def test_confusion_matrix_merges_rare_classes():
    classes = [f"class {index}" for index in range(23)]
    confusion = _build_confusion_matrix(np.diag(np.arange(24)), classes, classes[::-1])
    assert confusion.names[19:] == ["class 3", "(others)", "(background)"]
    assert np.diag(confusion.counts).tolist() == [*range(22, 2, -1), 2 + 1 + 0, 23]


@pytest.mark.slow
def test_report_of_trained_runs_has_metrics_confounds_and_images(special_name_shards, tmp_path):
    train_locally(special_name_shards, "real-a", track=True, epochs=6, validate_every=3)
    settings = {"epochs": 1, "image_size": 64, "test.flip": True}
    extremenet = train_locally(special_name_shards, "real-b", "extremenet", track=True, **settings)
    result = detlab.compare("real-a", "real-b", html=tmp_path / "page.html")
    for run in result.runs:
        logged = find_run(run.name).metrics
        assert (run.metrics["ap"], run.cost["gflops"]) == (logged["ap"], logged["gflops"])
        assert run.cost.keys() == {"parameters", "gflops", "train_seconds"}
        assert set(run.per_class) == set(SPECIAL_CHARACTER_NAMES)
    assert extremenet.read_history().started.note_kinds == ["approximated_extremes"]
    kinds = set(result.pairs[0].confound_kinds)
    assert kinds >= {"input size", "schedule", "test augmentation", "extreme points approximated"}
    assert html.parse(tmp_path / "page.html").xpath("//image")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("width", [1280, 420])
def test_report_in_browser_fits_viewport_and_fetches_nothing(report, tmp_path, width):
    shutil.copy(report[1], tmp_path)
    (probe := tmp_path / "probe.html").write_text(PROBE_PAGE % width)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", "--dump-dom", probe.as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    layout = json.loads(html.fromstring(output).body.text)
    assert (layout["overflow"], layout["active"], layout["fetched"]) == (0, 0, 0)
    assert layout["verdictEnd"] < 450
    assert len(layout["heights"]) == 2 + 5 + 4 * 4
    assert min(layout["heights"]) > 120
    assert set(layout["labels"]) >= set(layout["classes"]) == set(SPECIAL_CHARACTER_NAMES)
