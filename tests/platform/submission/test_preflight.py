"""Validation that happens before a cluster is contacted."""

import re
import socket
import sys
from pathlib import Path

import pytest

import detlab
from detlab.cluster.job_protocol import REPLY_PREFIX, extract_command_output, parse_replies
from detlab.errors import INPUT_ERRORS, UsageError
from detlab.submission.command import Command
from detlab.submission.preflight import check_command


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    (tmp_path / "data").mkdir()
    (tmp_path / "space.yaml").write_text("lr: {low: 1, high: 0.1}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Missing command after --"),
        ("trian fcos", "Did you mean 'train'?"),
        ("ui", "`ui` runs locally"),
        ("data sort x", "Choose from check, prepare, download"),
        ("train fcos", "Missing option '--data'"),
        ("train fcos --data data --worker 2", "No such option: --worker"),
        ("train fcos --data data epoch=3", "Did you mean 'epochs'?"),
        ("train fcos --data data epochs 3", "'epochs' should be KEY=VALUE"),
        ("train fcos --data data --workers 32", "must be at least workers (32)"),
        ("train fcos --data data --name a/b", "cannot name a run"),
        ("train fcos --data data --config absent.yaml", "absent.yaml: cannot be read"),
        ("train fcos --data dta", "dta does not exist locally"),
        ("train fcos --data data --data s3://bucket/more", "--data mixes local and remote paths"),
        ("train fcos --data data --storage runs", "--storage runs: expected a URI, or an absolute path"),
        ("train absent:Net --data data", "Cannot import the detector"),
        ("tune fcos --data data --trials 0", "--trials 0"),
        ("tune fcos --data data --trials 2 --space space.yaml", "space.yaml"),
        ("study fcos --data data", "two or more"),
        ("data check data", "Run it without `submit`"),
        ("data download voc2007 --out here", "--out here: expected a URI"),
        ("train fcos --data data", "Specify --cluster FILE or --address URL"),
    ],
)
def test_submit_rejects_invalid_command(line, message):
    with pytest.raises(INPUT_ERRORS, match=re.escape(message)):
        detlab.submit(*line.split())


def test_cluster_commands_reject_invalid_connection_options():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        with pytest.raises(UsageError, match=r"Cannot connect to the Ray dashboard|same token"):
            detlab.jobs.list(address=address)
        with pytest.raises(UsageError, match="either --cluster or --address"):
            detlab.jobs.list(address=address, cluster="cluster.yaml")
        with pytest.raises(UsageError, match="would put the token in Ray's logs"):
            detlab.submit("runs", address=address, env={"RAY_AUTH_TOKEN": "secret"})
    with pytest.raises(UsageError, match="expected the Ray dashboard URL"):
        detlab.jobs.list(address="head:6379")
    with pytest.raises(UsageError, match=r"absent\.yaml: cannot be read"):
        detlab.runs(cluster="absent.yaml")


@pytest.mark.parametrize(
    "argv",
    [
        ["tune", "fcos", "--data=a b", "--data", "-c", "lr=1", "--no-early-stop", "--trials", "3", "--follow-links"],
        ["detlab", "data", "prepare", "/a", "/b", "--out", "s3://x/y?region=z", "--merge", "cat,dog=$(pet)", "--json"],
        ["predict", "--out", "o", "--", "run", "-odd.jpg", "test.flip=true"],
    ],
)
def test_command_round_trips_through_argv(argv):
    command = Command.parse(argv)
    assert Command.parse(command.to_argv()) == command
    assert {argument.partition("data=")[2] or argument for argument in argv} - {"detlab"} <= set(command.to_argv())


def test_check_command_returns_detector_module_and_imported_siblings(tmp_path, monkeypatch):
    (tmp_path / "my_parts").mkdir()
    (tmp_path / "my_parts/__init__.py").write_text("from detlab_detectors.dense.fcos import Fcos")
    (tmp_path / "my_net.py").write_text("from my_parts import Fcos\nclass Net(Fcos): pass")
    (tmp_path / "unrelated.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    modules = check_command(Command.parse(["study", "fcos", "my_net:Net", "--data", "data"]))
    assert modules == [Path(tmp_path, "my_net.py"), Path(tmp_path, "my_parts")]
    assert check_command(Command.parse(["evaluate", "run", "--data", "data", "detector.name=my_net:Net"])) == modules
    del sys.modules["my_net"], sys.modules["my_parts"]


def test_check_command_returns_transform_module(tmp_path, monkeypatch):
    (tmp_path / "my_blur.py").write_text("def blur(image, boxes, labels, seed): return image, boxes, labels")
    monkeypatch.syspath_prepend(tmp_path)
    argv = ["train", "fcos", "--data", "data", "augment.transform=my_blur:blur"]
    assert check_command(Command.parse(argv)) == [tmp_path / "my_blur.py"]
    del sys.modules["my_blur"]


def test_partial_log_yields_complete_lines_without_replies():
    log = f'Running entrypoint for job a: b\none\n{REPLY_PREFIX}{{"a": 1, "b": 2}}\ntwo\n{REPLY_PREFIX}{{"a": 3}}\n'
    assert (extract_command_output(log), parse_replies(log)) == ("one\ntwo\n", {"a": 3, "b": 2})
    for length in range(len(log)):
        assert extract_command_output(log).startswith(extract_command_output(log[:length]))
        assert parse_replies(log[:length]) in ({}, {"a": 1, "b": 2})
