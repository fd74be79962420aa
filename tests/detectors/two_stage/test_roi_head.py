import pytest
import torch

from detlab_detectors.two_stage.roi_head import TwoFcHead


def test_two_fc_head_damps_only_mean_over_bins():
    damped, undamped = TwoFcHead(4, 8, norm=True), TwoFcHead(4, 8, norm=False)
    damped.layers = undamped.layers = torch.nn.Identity()
    features = torch.tensor([18.0, 19, 21, 22]).view(1, 2, 2, 1)
    assert damped(features).tolist() == [pytest.approx([1, 2, 4, 5])]
    assert undamped(features).tolist() == [[18, 19, 21, 22]]
