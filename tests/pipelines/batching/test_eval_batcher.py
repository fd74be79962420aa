import torch

from detlab_pipelines.batching.eval_batcher import EvalBatcher
from tests.pipelines.batching.batches import CPU, LETTERBOX, build_row, build_table, measure_red_box


def test_eval_batcher_groups_by_canvas_and_aligns_views_top_left():
    rows = [
        build_row(7, [(50, 25, 100, 75)], (100, 200)),
        build_row(8, [(9, 9, 50, 50)], (200, 100)),
        build_row(9, [], (150, 200)),
    ]
    batcher = EvalBatcher(canvas_spec=LETTERBOX, batch_size=4, device=CPU, scales=(1.0, 0.5), flip=True)
    landscape, portrait = batcher(build_table(rows))
    assert (landscape.indices, portrait.indices) == ([7, 9], [8])
    assert landscape.original_sizes.tolist() == [[100, 200], [150, 200]]
    expected = [(48, 24, 96, 72), (96, 24, 144, 72), (24, 12, 48, 36), (48, 12, 72, 36)]
    for view, box in zip(landscape.views, expected, strict=True):
        torch.testing.assert_close(measure_red_box(view.images[0]), torch.tensor(box).float(), rtol=0, atol=0.2)
    assert [view.sizes[0].tolist() for view in landscape.views] == [[96, 192], [96, 192], [48, 96], [48, 96]]
