import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as transforms

import detlab
from detlab.api import export
from detlab.config.resolver import resolve_config
from detlab.errors import UsageError
from detlab.exporting.samples import list_eval_canvases
from detlab.models.checkpoint import Checkpoint
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab_detectors.catalogue import CATALOGUE, get_detector_class
from detlab_detectors.keypoint.centernet import CenterNet
from detlab_detectors.networks.feature_norm import FeatureNorm
from detlab_pipelines.batching.canvas import CanvasSpec
from detlab_pipelines.storage import StoragePath
from tests.platform.inference.cases import assert_same_detections, create_validated_run, make_detection_rows
from tests.platform.runs import TINY_CONFIG, run_cli, train_locally

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
CATEGORY_IDS = {"disc": 1, "diamond": 2, "triangle": 3}
SMALL_SETTINGS = {"image_size": "64x96", "detector.score_threshold": 0}
DETECTOR_SETTINGS = {
    # RoIs that pool the same cells tie exactly, so all candidates are compared, not the choice among them.
    "faster-rcnn-c4": {
        "detector.roi_features": "pool",
        "detector.suppression": "none",
        "detector.max_detections": 1000,
    },
    "extremenet": {"detector.peaks": 12},
    "densebox": {"detector.test_scales": [0.7, 1]},
    "centernet": {"detector.deformable": True},
    "yolov2": {"test.flip": True},
}


class MismatchedNetwork(CenterNet):
    def forward(self, images):
        return super().forward(1 - images if torch.compiler.is_exporting() else images)


class MismatchedBoxes(CenterNet):
    def candidates(self, outputs, sizes):
        candidates = super().candidates(outputs, sizes)
        return candidates._replace(boxes=candidates.boxes + 1) if torch.compiler.is_exporting() else candidates


class FixedBatchSize(CenterNet):
    def forward(self, images):
        return super().forward(images.reshape(len(images), *images.shape[1:]))


def write_untrained_checkpoint(name, shards, directory, **overrides):
    settings = TINY_CONFIG | SMALL_SETTINGS | DETECTOR_SETTINGS.get(name, {}) | overrides
    spec = ModelSpec.from_dataset(resolve_config(name, settings=settings), DatasetStats.from_dataset(shards))
    torch.manual_seed(0)
    Checkpoint(spec, spec.build_detector().state_dict()).write(StoragePath.from_uri(directory / "model.safetensors"))
    return directory / "model.safetensors"


def run_documented_client(session, file):
    page, namespace = (Path(__file__).parents[3] / "docs" / "predicting.md").read_text(), {}
    code_blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(next(code for code in code_blocks if "detect_with_onnx" in code), namespace)
    pillow_resize = Image.Image.resize

    # Pillow and torch round differently, which moves the occasional detection across the confidence or NMS threshold.
    # So the client gets validation's exact pixels, once its own are checked to be within one gray level of them.
    def resize(image, size, resample):
        pixels = transforms.resize(transforms.pil_to_tensor(image), [int(size[1]), int(size[0])], antialias=True)
        pillow_pixels = transforms.pil_to_tensor(pillow_resize(image, size, resample))
        torch.testing.assert_close(pillow_pixels.int(), pixels.int(), rtol=0, atol=1)
        return transforms.to_pil_image(pixels)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image.Image, "resize", resize)
        return namespace["detect_with_onnx"](session, file)


@pytest.mark.slow
def test_export_with_documented_client_matches_validation(trained, tmp_path):
    run, file = create_validated_run(trained.name), tmp_path / "model.onnx"
    process = run_cli("export", run.name, "--out", file, "--json")
    assert (process.returncode, process.stderr) == (0, "")
    result, session = json.loads(process.stdout), onnxruntime.InferenceSession(file)

    assert result["canvases"] == [[96, 128], [128, 96], [128, 128]]
    assert result["agreement"]["matched"] == result["agreement"]["detections"] > 0
    weight_bytes = sum(tensor.nbytes for tensor in detlab.load(run.name).model.detector.state_dict().values())
    assert file.stat().st_size < 2 * weight_bytes  # the three canvases share one copy of the weights
    assert b"detlab_detectors" not in file.read_bytes()
    for image, expected in zip(run.files, run.detections, strict=True):
        boxes, scores, names = run_documented_client(session, image)
        assert_same_detections(make_detection_rows([CATEGORY_IDS[name] for name in names], scores, boxes), expected)
    sizes = np.array([[64, 256]])
    with pytest.raises(Exception, match="Expand"):
        session.run(
            None, {"images": np.zeros((1, 3, 64, 256), "f4"), "sizes": sizes, "original_sizes": sizes.astype("i4")}
        )


def test_export_single_canvas_has_fixed_input_size(trained, tmp_path):
    run = create_validated_run(trained.name)
    result = detlab.export(run.name, out=tmp_path / "model.onnx", canvas="128x96")
    session = onnxruntime.InferenceSession(result.file)

    assert session.get_inputs()[0].shape == ["batch", 3, 128, 96]
    # The default recipe's feature norms fold into the lateral convolutions.
    assert any(isinstance(module, FeatureNorm) for module in detlab.load(run.name).model.detector.modules())
    operators = {node.op_type for node in onnx.load(result.file).graph.node}
    assert ("Conv" in operators, "BatchNormalization" in operators) == (True, False)
    boxes, scores, names = run_documented_client(session, run.files[1])
    assert_same_detections(
        make_detection_rows([CATEGORY_IDS[name] for name in names], scores, boxes), run.detections[1]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *(pytest.param(name, {}, id=name) for name in CATALOGUE),
        pytest.param("foveabox", {"detector.align": True}, id="align"),
    ],
)
def test_export_each_detector_agrees_with_pytorch(name, overrides, shards, tmp_path):
    if get_detector_class(name).family == "keypoint":  # untrained heatmaps are so flat that all peaks tie
        run = train_locally(
            shards,
            f"exported-{name}",
            name,
            **SMALL_SETTINGS,
            **DETECTOR_SETTINGS.get(name, {}),
            epochs=4,
            validate_every=4,
        ).name
    else:
        run = write_untrained_checkpoint(name, shards, tmp_path, **overrides)
    result = detlab.export(run, out=tmp_path / "model.onnx", images=str(shards.folder))
    assert result.agreement.detections > 0
    assert result.agreement.matched_fraction >= 0.98
    assert result.network_error < 1e-4


@pytest.mark.slow
def test_export_folds_rep_convs_and_keeps_diou_suppression(shards, tmp_path, monkeypatch):
    settings = {"variant": "base", "norm": "batch", "width": 64, "neck_depth": 0, "suppression": "diou"}
    monkeypatch.setitem(DETECTOR_SETTINGS, "yolov7", {f"detector.{key}": value for key, value in settings.items()})
    checkpoint = write_untrained_checkpoint("yolov7", shards, tmp_path)
    result = detlab.export(checkpoint, out=tmp_path / "model.onnx", images=str(shards.folder))
    assert result.agreement.matched_fraction >= 0.98
    assert result.network_error < 1e-4
    # Each level ends in two convolutions, with only SiLU between them.
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    producers = {output: node for node in nodes for output in node.output}
    heads = [node for node in nodes if node.op_type == "Conv" and ".heads." in node.input[1]]
    assert [producers[producers[head.input[0]].input[0]].op_type for head in heads] == ["Conv"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("MismatchedNetwork", "outputs differ"),
        ("MismatchedBoxes", r"Only \d+ of"),
        ("FixedBatchSize", r"x\.shape\[0\] instead of len"),
    ],
)
def test_export_incorrect_graph_raises_and_writes_no_file(name, message, shards, tmp_path):
    run = train_locally(shards, name, f"{__name__}:{name}", **SMALL_SETTINGS, validate_every=2)
    with pytest.raises(UsageError, match=message):
        detlab.export(run.name, out=tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.slow
def test_export_tied_scores_succeeds_with_note(shards, tmp_path):
    checkpoint_path = write_untrained_checkpoint("centernet", shards, tmp_path)
    result = detlab.export(checkpoint_path, out=tmp_path / "m.onnx", images=str(shards.folder))
    assert result.agreement.matched < result.agreement.detections
    assert "equal scores" in result.notes[0]


def test_list_eval_canvases_first_fitting_canvas_is_the_one_used():
    rng = np.random.default_rng(0)
    for _ in range(30):
        common_sizes = rng.integers(100, 900, (2, 2))
        canvas_spec = CanvasSpec.from_sizes(common_sizes.repeat(200, axis=0), 256, "letterbox", 32, fixed_size=False)
        canvases = list_eval_canvases(canvas_spec)
        for image_size in rng.integers(20, 900, (30, 2)):
            size, canvas = canvas_spec.compute_eval_sizes(image_size)
            assert canvas == next((h, w) for h, w in canvases if h >= size[0] and w >= size[1])


def test_export_invalid_options_and_missing_extra_are_rejected(trained, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="multiples of 32"):
        detlab.export(trained.name, out=tmp_path / "a.onnx", canvas="100x100")
    with pytest.raises(UsageError, match=r"ends in \.onnx"):
        detlab.export(trained.name, out=tmp_path)
    monkeypatch.setattr(export, "find_spec", lambda name: None if name == "onnxscript" else name)
    with pytest.raises(UsageError, match=r"`onnx` extra: pip install onnxscript$"):
        detlab.export(trained.name, out=tmp_path / "a.onnx")


def test_exporting_disables_telemetry_before_onnxruntime_import():
    script = (
        "import os, sys;"
        "print_and_exit = lambda: print(os.environ.get('ORT_DISABLE_TELEMETRY'), flush=True) or os._exit(0);"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'onnxruntime' and print_and_exit());"
        "import detlab.exporting.verification"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.stdout == "1\n"
