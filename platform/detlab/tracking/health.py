"""Health checks of an MLflow server. They avoid the MLflow client, which is slow to import and has long timeouts."""

import base64
import os
import time
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import unquote
from urllib.request import Request, urlopen

from detlab.errors import UsageError
from detlab_pipelines.credentials import Uri

PING_TIMEOUT_SECONDS = 10.0

_latest_checks: dict[str, tuple[float, bool]] = {}  # (monotonic time, whether it timed out) by server


def is_server_uri(uri: str) -> bool:
    """Return whether `uri` is an HTTP server, as opposed to a file or a database."""
    return uri.startswith(("http://", "https://"))


def ping_server(server: str) -> None:
    """Raise OSError unless `server` responds. /health is not used, since it also answers a rejected Host header."""
    uri = Uri.parse(server)
    request = Request(f"{uri.scheme}://{uri.location.rstrip('/')}/api/2.0/mlflow/experiments/search?max_results=1")
    if authorization := _get_authorization(uri):  # without it, a proxy would answer for a hung server
        request.add_unredirected_header("Authorization", authorization)
    try:
        urlopen(request, timeout=PING_TIMEOUT_SECONDS).close()
    except (HTTPException, ValueError) as error:
        raise ConnectionError(f"{type(error).__name__}: the URL or the response is not valid HTTP") from None
    except HTTPError as error:
        requires_login = error.code == 401 or (error.code == 403 and b"Host" not in error.read())
        if not requires_login:
            raise


def _get_authorization(uri: Uri) -> str | None:
    """Return the header that MLflow's client sends, if the login or the token is in `uri` or in the environment."""
    if uri.user_info:
        user, _, password = map(unquote, uri.user_info.partition(":"))
    elif "MLFLOW_TRACKING_PASSWORD" in os.environ:
        user, password = os.environ.get("MLFLOW_TRACKING_USERNAME", ""), os.environ["MLFLOW_TRACKING_PASSWORD"]
    else:
        return f"Bearer {token}" if (token := os.environ.get("MLFLOW_TRACKING_TOKEN")) else None
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"


def check_responsive(server: str) -> None:
    """Raise `UsageError` if `server` times out. The result is reused briefly, so a command waits only once."""
    check_time, has_timed_out = _latest_checks.get(server, (None, False))
    if check_time is None or time.monotonic() - check_time > PING_TIMEOUT_SECONDS:
        has_timed_out = is_unresponsive(server)
        _latest_checks[server] = time.monotonic(), has_timed_out
    if has_timed_out:
        public_uri = Uri.parse(server).without_credentials()
        raise UsageError(f"Cannot use MLflow: {public_uri} did not respond within {PING_TIMEOUT_SECONDS:g} s.")


def is_unresponsive(server: str) -> bool:
    """Return whether a request to `server` times out. A refused connection counts as a response."""
    try:
        ping_server(server)
    except OSError as error:
        return isinstance(error.reason if isinstance(error, URLError) else error, TimeoutError)
    return False
