import shutil
import sqlite3
from contextlib import closing

import pytest

from detlab.tracking.store import open_store


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A database with MLflow's schema and default experiment only, since creating one takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETLAB_HOME", str(home := tmp_path_factory.mktemp("empty-store")))
        open_store()
    with closing(sqlite3.connect(home / "mlflow.db")) as connection, connection:
        connection.executescript("DELETE FROM experiment_tags; DELETE FROM experiments WHERE experiment_id != 0")
    return home / "mlflow.db"


@pytest.fixture
def home(empty_store, tmp_path, monkeypatch):
    """A private $DETLAB_HOME with an empty store."""
    (directory := tmp_path / "my project" / ".detlab").mkdir(parents=True)
    shutil.copy(empty_store, directory)
    monkeypatch.setenv("DETLAB_HOME", str(directory))
    return directory
