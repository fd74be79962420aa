"""Failing MLflow servers. Each is a loopback server of the test's own."""

import base64
import socket
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import detlab
from detlab.errors import UsageError
from detlab.logs import log_lines, print_redacted_traceback
from detlab.tracking.tracker import Tracker
from tests.platform.tracking.cases import create_run, read_tree

SECRET = "hunter2hunter2"


class EchoingHandler(BaseHTTPRequestHandler):
    """Rejects each request, and quotes its path and login in the response."""

    def do_GET(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        self.server.logins.append(login)
        self.send_response(401)
        self.end_headers()
        self.wfile.write(f"Rejected {login} at {self.path}".encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def start_echoing_server():
    with HTTPServer(("127.0.0.1", 0), EchoingHandler) as server:
        server.logins = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "template",
    [
        "http://ann@corp.invalid:{secret}@{host}",
        "http://{secret}@{host}",
        "http://ann:{secret}/#?@{host}",
        "http://ann:{secret} x@{host}",
        "http://{host}?api_key={secret}",
        "http://{host}/?user=ann&PWD={secret}",
        "nosuch://ann:{secret}@{host}",
        "postgresql+nosuch://ann:{secret}@{host}/runs",
        "ann:{secret}@{host}",
    ],
)
def test_commands_with_credentials_in_tracking_uri_never_print_or_store_them(home, template, monkeypatch, capsys):
    run = create_run("unsent")
    with start_echoing_server() as server:
        uri = template.format(secret=SECRET, host=f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        with pytest.raises(UsageError) as error_info:
            detlab.runs()
        with Tracker() as tracker:
            tracker.watch(run)
    output = capsys.readouterr().err + "".join(traceback.format_exception(error_info.value))
    assert "MLflow sync is incomplete" in output
    assert SECRET not in output
    assert [file for file, content in read_tree(home).items() if SECRET.encode() in content] == []


def test_runs_with_unescaped_password_sends_it_unchanged(monkeypatch):
    with start_echoing_server() as server, pytest.raises(UsageError):  # noqa: PT012
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann@corp.invalid:a/b#c@127.0.0.1:{server.server_port}")
        detlab.runs()
    assert set(server.logins) == {"ann@corp.invalid:a/b#c"}


def test_runs_with_hung_server_fails_after_one_timeout(home, monkeypatch):
    monkeypatch.setattr("detlab.tracking.health.PING_TIMEOUT_SECONDS", 1.0)
    killed = create_run("killed", status="interrupted")
    killed.open_writer().append(killed.read_history().started)
    with socket.create_server(("127.0.0.1", 0)) as hung_server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{hung_server.getsockname()[1]}")
        start_time = time.monotonic()
        with pytest.raises(UsageError, match="did not respond within 1 s"):
            detlab.runs()
    assert time.monotonic() - start_time < 15  # MLflow's own client waits 40 s
    assert killed.read_history().ended.status == "interrupted"


def test_jobs_with_credentials_in_address_never_prints_them():
    with start_echoing_server() as server:
        for scheme in ("http://", ""):
            with pytest.raises(UsageError) as error_info:
                detlab.jobs.list(address=f"{scheme}ann:{SECRET}@127.0.0.1:{server.server_port}")
            assert SECRET not in "".join(traceback.format_exception(error_info.value))


def test_log_and_traceback_have_no_credentials(home, capsys):
    uri = f"postgresql://ann:{SECRET}@host/runs"
    log_lines("mlflow.server", [f"Cannot open {uri} (100%)\n"])
    assert (home / "detlab.log").read_text().endswith("mlflow.server: Cannot open postgresql://host/runs (100%)\n")
    try:
        raise RuntimeError("failed") from OSError(uri)
    except RuntimeError:
        print_redacted_traceback(*sys.exc_info())
    assert "OSError: postgresql://host/runs" in capsys.readouterr().err
