import numpy as np
import pytest

from detlab_pipelines.batching.canvas import CanvasSpec

LANDSCAPE, PORTRAIT = (375, 500), (500, 333)


def build_canvas_spec(counts, image_size=512, resize="letterbox", fixed_size=False):
    sizes = np.repeat(np.array(list(counts)), list(counts.values()), axis=0)
    return CanvasSpec.from_sizes(sizes, image_size, resize, 32, fixed_size)


@pytest.mark.parametrize(
    ("counts", "options", "canvases"),
    [
        ({(480, 640): 200}, {"image_size": 320}, [(256, 320)]),
        ({(480, 640): 200}, {"image_size": 300}, [(256, 320)]),
        ({LANDSCAPE: 2000, PORTRAIT: 500}, {}, [(384, 512), (512, 352)]),
        ({LANDSCAPE: 60, PORTRAIT: 40}, {}, [(512, 512)]),
        ({LANDSCAPE: 2000, PORTRAIT: 10}, {}, [(384, 512)]),
        ({(490, 500): 500, (500, 490): 500}, {}, [(512, 512)]),
        ({LANDSCAPE: 2000, PORTRAIT: 500}, {"image_size": (800, 1333)}, [(800, 1344), (1344, 800)]),
        ({LANDSCAPE: 2000, PORTRAIT: 500}, {"resize": "warp"}, [(512, 512)]),
        ({LANDSCAPE: 2000, PORTRAIT: 500}, {"fixed_size": True}, [(512, 512)]),
    ],
)
def test_from_sizes_fits_canvases_to_data(counts, options, canvases):
    assert list(build_canvas_spec(counts, **options).canvases) == canvases


def test_compute_eval_sizes_any_aspect_keeps_longer_side():
    canvas_spec = build_canvas_spec({LANDSCAPE: 100})
    assert canvas_spec.compute_eval_sizes(np.array(LANDSCAPE)) == ((384, 512), (384, 512))
    assert canvas_spec.compute_eval_sizes(np.array(PORTRAIT)) == ((512, 341), (512, 384))
    assert canvas_spec.compute_eval_sizes(np.array([50, 50])) == ((512, 512), (512, 512))
    assert canvas_spec.compute_eval_sizes(np.array([2, 9000])) == ((1, 512), (384, 512))
    assert canvas_spec.compute_eval_sizes(np.array(LANDSCAPE), scale=0.6) == ((230, 307), (256, 320))
    assert build_canvas_spec({LANDSCAPE: 100}, resize="warp").compute_eval_sizes(np.array(PORTRAIT)) == (
        (512, 512),
        (512, 512),
    )
