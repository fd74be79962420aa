from importlib.metadata import version

from detlab.environment import get_code_version


def test_get_code_version_without_git_returns_package_version(monkeypatch, tmp_path):
    (tmp_path / ".git").mkdir()
    monkeypatch.setattr("detlab.environment.__file__", str(tmp_path / "platform/detlab/environment.py"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert get_code_version.__wrapped__() == version("detlab")
