"""How the three packages are imported. `platform/` must never shadow the standard library module of that name."""

import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_standard_platform_module_is_not_shadowed():
    assert Path(platform.__file__).name == "platform.py"
    assert not any((ROOT / name / "__init__.py").exists() for name in ("platform", "detectors", "pipelines"))
    assert (ROOT / "tests/__init__.py").exists()


def test_import_detlab_pins_sibling_packages_before_a_registered_model_extends_the_path(tmp_path):
    for name in ("detlab_detectors", "detlab_pipelines"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise ImportError('another release')")
    script = f"import sys, detlab; sys.path.insert(0, {str(tmp_path)!r}); import detlab.errors"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
