"""Reading a cluster config for `ray up`, such as cluster.yaml, and validating it against Ray's schema."""

import copy
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from detlab.config.files import read_yaml
from detlab.errors import UsageError
from detlab.runtime import ray_compat

DEFAULT_CLUSTER_FILE = "cluster.yaml"
ClusterConfig = dict[str, Any]


def read_cluster_config(file: str | Path) -> ClusterConfig:
    """Return the validated config in `file`, with Ray's defaults filled in."""
    import jsonschema

    raw_config = read_yaml(Path(file))
    schema = ray_compat.read_cluster_schema()
    try:
        jsonschema.validate(raw_config, schema)  # first, because Ray fills in defaults without validating
        with suppress_launcher_output():
            config = ray_compat.fill_cluster_defaults(copy.deepcopy(raw_config))
        ray_compat.validate_cluster_config(config)
    except jsonschema.ValidationError as error:
        key_path = "".join(f"{key}: " for key in error.absolute_path)
        raise UsageError(f"{file} does not match Ray's schema: {key_path}{error.message}.") from error
    except Exception as error:  # Ray's checks raise errors of many types
        raise UsageError(f"Ray rejects {file}: {str(error).strip()}") from error
    return config


@contextmanager
def suppress_launcher_output() -> Iterator[None]:
    """Suppress the progress output of Ray's cluster launcher. Its errors are also raised, so none is lost."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
