import torch

from detlab_detectors.contract import Detector, Setup
from detlab_detectors.settings import DetectorConfig
from detlab_detectors.tensors import Detections, View
from detlab_detectors.tta import predict_with_tta


class BrightPixelDetector(Detector):
    """Detects the bounding box of an image's nonzero pixels, with their maximum as its score."""

    def forward(self, images):
        return images[0, 0]

    def losses(self, outputs, targets, noise):
        return {}

    def candidates(self, outputs, sizes):
        coordinates = outputs.nonzero().flip(-1).float()
        box = torch.cat([coordinates.amin(dim=0), coordinates.amax(dim=0) + 1])
        return Detections(box.view(1, 1, 4), outputs.max().view(1, 1), torch.zeros(1, 1, dtype=torch.int64))


def make_view(box, size, score, flipped=False):
    images = torch.zeros(1, 3, 64, 64)
    images[..., box[1] : box[3], box[0] : box[2]] = score
    return View(images, torch.tensor([size]), flipped)


VIEWS = [
    make_view((4, 8, 20, 16), (32, 48), 0.7),
    make_view((28, 8, 44, 16), (32, 48), 0.9, True),
    make_view((2, 4, 10, 8), (16, 24), 0.8),
]


def predict_views(views, **settings):
    return predict_with_tta(
        BrightPixelDetector(DetectorConfig(**settings), Setup(num_classes=1)), views, torch.tensor([[96, 96]])
    )


def test_tta_each_view_maps_to_same_original_box():
    for view in VIEWS:
        assert predict_views([view]).boxes.tolist() == [[[8, 24, 40, 48]]]


def test_tta_multiple_views_are_suppressed_even_without_nms():
    torch.testing.assert_close(predict_views(VIEWS).scores, torch.tensor([[0.9, 0, 0]]))
    decay = torch.tensor(-2.0).exp()
    torch.testing.assert_close(
        predict_views(VIEWS, suppression="none").scores[0], torch.tensor([0.9, 0.8 * decay, 0.7 * decay**2])
    )
