import pytest

from detlab_detectors.catalogue import get_detector_class
from detlab_detectors.errors import SettingError


@pytest.mark.parametrize("name", ["./mine.py:Mine", "../mine:Mine", "models/mine.py:Mine", "mine.py:Mine", ":Mine"])
def test_get_detector_class_file_path_raises_with_hint(name):
    with pytest.raises(SettingError, match=r"does not name a module.*give mine:Mine"):
        get_detector_class(name)
