import json

import pytest
from PIL import Image

from tests.platform.runs import run_cli


@pytest.mark.ray
@pytest.mark.slow
def test_demo_command_trains_tunes_and_compares():
    result = json.loads(run_cli("demo", "--json").stdout)
    assert [run["metrics"]["ap50"] > 0.5 for run in result["runs"]] == [True, True]
    assert len(result["search"]["trials"]) == 4
    assert len(result["comparison"]["runs"]) == 3
    assert all(Image.open(path).width > 1000 for path in result["pictures"])
