"""Leases held by a subprocess. A subprocess with a different $DETLAB_HOME simulates another machine."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from detlab.errors import LeaseLostError
from detlab.run_store import lease
from detlab.run_store.directory import HEARTBEAT_FILE
from detlab.run_store.events import WarningEvent
from detlab.run_store.lease import hold_lease, is_lease_held
from detlab.run_store.storage import get_run_directory
from detlab_pipelines.storage import StoragePath
from tests.platform.services import start_process

CONTENDER_SCRIPT = """
import sys
from detlab.run_store import lease
from detlab.run_store.storage import get_run_directory, get_storage_root

lease.HEARTBEAT_INTERVAL_SECONDS = 0.1
print(flush=True)
input()
with lease.hold_lease(get_run_directory(get_storage_root(sys.argv[1]), "run")) as held:
    print(held, flush=True)
    input()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
    return get_run_directory(StoragePath.from_uri(tmp_path / "storage"), "run")


@contextmanager
def start_contender(run, home):
    """Start a process that tries to acquire the lease of `run` when it reads a line from stdin."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with start_process(
        [sys.executable, "-c", CONTENDER_SCRIPT, run.root], env=os.environ | {"DETLAB_HOME": str(home)}, **options
    ) as process:
        process.stdout.readline()
        yield process


def trigger_acquisition(*contenders):
    for process in contenders:
        process.stdin.write("\n")
    return [process.stdout.readline().strip() == "True" for process in contenders]


def can_acquire_lease(run):
    with hold_lease(run) as held:
        return held


def test_lease_of_killed_holder_in_same_home_is_released_immediately(run, detlab_home, capsys):
    with start_contender(run, detlab_home) as holder:
        assert trigger_acquisition(holder) == [True]
        assert (is_lease_held(run), can_acquire_lease(run)) == (True, False)
    assert (run / HEARTBEAT_FILE).exists()
    assert (is_lease_held(run), can_acquire_lease(run)) == (False, True)
    assert "Waiting" not in capsys.readouterr().err
    assert not (run / HEARTBEAT_FILE).exists()


def test_lease_of_killed_holder_in_other_home_expires_after_timeout(run, tmp_path, monkeypatch):
    with start_contender(run, tmp_path / "other") as holder:
        assert trigger_acquisition(holder) == [True]
        assert (is_lease_held(run), can_acquire_lease(run)) == (True, False)
    assert is_lease_held(run)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.5)
    assert can_acquire_lease(run)
    assert not is_lease_held(run)


def test_hold_lease_future_heartbeat_expires_after_timeout(run, monkeypatch):
    (run / HEARTBEAT_FILE).write_bytes(
        lease.Heartbeat(holder="dead", time=time.time() + 3600).model_dump_json().encode()
    )
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.2)
    assert can_acquire_lease(run)


def test_hold_lease_concurrent_attempts_have_one_winner(run, tmp_path):
    with start_contender(run, tmp_path / "one") as first, start_contender(run, tmp_path / "other") as second:
        assert sorted(trigger_acquisition(first, second)) == [False, True]


def test_event_log_writer_after_lost_lease_writes_nothing(run):
    stale_writer = run.open_writer()
    run.open_writer().append(WarningEvent(message="from the new holder"))
    with pytest.raises(LeaseLostError), run.record_failure():
        stale_writer.append(WarningEvent(message="from the stale holder"))
    assert [event.message for event in run.read_history().events] == ["from the new holder"]
